"""Adapters that PEFT made keep their logits and weights when they are merged, imported and exported."""

import pytest
import torch

import hf_files
import peft_files
from peft_files import ATTENTION, EXPERTS, LATENT, LINEAR, Jobs

TIED = {"tie_word_embeddings": True}
PATTERNS = {"rank_pattern": {"k_proj": 2, r"layers\.1\..*down_proj": 7}, "alpha_pattern": {"^model.*(v|up)_proj": 11}}
CASES = {
    "linear": ("qwen3", {}, {"target_modules": LINEAR}),
    "q-and-v": ("qwen2", {}, {"target_modules": ["q_proj", "v_proj"]}),
    "one-layer": ("llama", {}, {"target_modules": LINEAR, "layers_to_transform": [1]}),
    "patterns": ("llama", {}, {"target_modules": LINEAR, "use_rslora": True} | PATTERNS),
    "dora": ("qwen3", {}, {"target_modules": LINEAR, "use_dora": True}),
    "dora-in-part": (
        "llama",
        {},
        {"target_modules": ["v_proj", "up_proj"], "use_dora": True, "layers_to_transform": 1},
    ),
    "latent": ("deepseek_v3", {}, {"target_modules": [*LATENT, *LINEAR], "target_parameters": ["gate.weight"]}),
    "mamba": ("nemotron_h", {}, {"target_modules": ["in_proj", "out_proj", "q_proj", "up_proj", "embeddings"]}),
    "experts": ("qwen3_moe", {}, {"target_modules": ATTENTION, "target_parameters": EXPERTS}),
    "one-of-experts": ("deepseek_v2", {}, {"target_modules": [], "target_parameters": EXPERTS[:1]}),
    "square-experts": ("qwen3_moe", {"moe_intermediate_size": 48}, {"target_parameters": EXPERTS[1:]}),
    "plain-experts": (
        "nemotron_h",
        {},
        {"target_modules": ["in_proj"], "target_parameters": ["experts.up_proj", "experts.down_proj"]},
    ),
    "transposed-experts": (
        "gpt_oss",
        {},
        {
            "target_modules": ATTENTION,
            "target_parameters": [*EXPERTS, "router.weight"],
            "rank_pattern": {EXPERTS[1]: 3},
        },
    ),
    "embedding-and-head": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied-embedding": ("llama", TIED, {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied-head": ("llama", TIED, {"target_modules": ["lm_head"], "use_dora": True}),
    "saved-modules": ("qwen3", {}, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm", "k_proj"]}),
    "saved-mixer": ("nemotron_h", {}, {"target_modules": ["q_proj"], "modules_to_save": ["conv1d", "experts"]}),
    "saved-tied-embedding": ("llama", TIED, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
    "biases": ("qwen2", {}, {"target_modules": ["q_proj"], "bias": "all"}),
}


@pytest.mark.parametrize("case", CASES)
def test_every_route_gives_the_logits_of_peft(mbridge, hf_model, tmp_path, case):
    family, changes, options = CASES[case]
    hf, adapter = hf_model(family, dtype=torch.float32, **changes), tmp_path / "adapter"
    expected = hf_files.logits(peft_files.make(hf, adapter, **options))
    assert (expected - hf_files.logits(hf)).abs().max() > 0.01
    run = Jobs(mbridge, hf)
    hf_files.assert_same_logits(hf_files.logits(run("merge-lora", adapter)), expected)
    megatron = run("import", adapter, "--test-convert-precision")
    exported = run("export", megatron, "--test-convert-precision")
    hf_files.assert_same_logits(hf_files.logits(peft_files.load(hf, exported)), expected)
    hf_files.assert_same_logits(hf_files.logits(run("export", megatron, "--merge-lora")), expected)


@pytest.mark.parametrize("layout", ["fused", "canonical", "swift"])
@pytest.mark.parametrize("case", ["linear", "q-and-v", "one-layer", "experts"])
def test_a_round_trip_returns_the_same_tensors(mbridge, hf_model, tmp_path, case, layout):
    family, _, options = CASES[case]
    hf, adapter = hf_model(family), tmp_path / "adapter"
    peft_files.make(hf, adapter, **options | {"lora_alpha": 8})
    run = Jobs(mbridge, hf)
    megatron = run("import", adapter, "--adapter-layout", layout, "--tp", 2)
    mbridge("export", "--megatron-path", megatron, "--hf-path", tmp_path / "back")
    hf_files.assert_same_bits(tmp_path / "back", adapter)
    assert [peft_files.config(tmp_path / "back")[key] for key in ("r", "lora_alpha")] == [4, 8]


@pytest.mark.parametrize(
    "options",
    [{"target_modules": LINEAR}, {"target_modules": [*LINEAR, "embed_tokens"], "use_dora": True, "r": 600}],
    ids=["lora", "dora-of-high-rank"],
)
def test_a_merge_rounds_once(mbridge, hf_model, tmp_path, options):
    hf = hf_model("llama", hidden_size=528, intermediate_size=700, num_hidden_layers=1)
    model = peft_files.make(hf, tmp_path / "adapter", **options)
    exact = model.double().merge_and_unload().state_dict()
    merged = hf_files.tensors(Jobs(mbridge, hf)("merge-lora", tmp_path / "adapter"))
    for name, tensor in merged.items():
        assert tensor.dtype == torch.bfloat16
        torch.testing.assert_close(tensor.double(), exact[name], rtol=2**-8, atol=1e-6)
        # Rounding the product first would change a tenth of the weights.
        assert (tensor != exact[name].bfloat16()).float().mean() < 1e-3, name


def expert_factors(shapes, experts=4, rank=4):
    torch.manual_seed(2)
    return {
        name: (0.1 * torch.randn(experts, rank, inputs), 0.1 * torch.randn(experts, outputs, rank))
        for name, (outputs, inputs) in shapes.items()
    }


def fused_model_with(hf, deltas):
    model = hf_files.load(hf)
    with torch.no_grad():
        for name, delta in deltas.items():
            model.get_parameter(f"model.layers.1.mlp.experts.{name}").add_(delta)
    return model


def test_an_adapter_for_each_expert_stacks_into_the_fused_form(mbridge, hf_model, tmp_path):
    hf = hf_model("qwen3_moe", dtype=torch.float32)
    factors = expert_factors({"gate_proj": (20, 48), "up_proj": (20, 48), "down_proj": (48, 20)})
    weights = {
        f"model.layers.1.mlp.experts.{expert}.{name}.lora_{side}.weight": factor[expert]
        for name, pair in factors.items()
        for side, factor in zip("AB", pair, strict=True)
        for expert in range(4)
    }
    adapter = peft_files.write(tmp_path / "adapter", weights)
    gate, up, down = (1.5 * b @ a for a, b in factors.values())
    expected = hf_files.logits(fused_model_with(hf, {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}))
    run = Jobs(mbridge, hf)
    hf_files.assert_same_logits(hf_files.logits(run("merge-lora", adapter)), expected)
    megatron = run("import", adapter)
    hf_files.assert_same_bits(run("export", megatron), adapter)
    fused = run("export", megatron, "--expert-layout", "fused", "--peft-version", "0.18")
    assert "vLLM" in run.log
    hf_files.assert_same_logits(hf_files.logits(peft_files.load(hf, fused)), expected)


@pytest.mark.parametrize("width", [20, 48], ids=["oblong", "square"])
def test_fused_experts_as_peft_stores_them_from_0_19(mbridge, hf_model, tmp_path, width):
    hf = hf_model("qwen3_moe", dtype=torch.float32, moe_intermediate_size=width, fused=True)
    factors = expert_factors({"gate_up_proj": (2 * width, 48), "down_proj": (48, width)})
    weights = {}
    for wrapper, (a, b) in zip(("experts.base_layer", "experts"), factors.values(), strict=True):
        weights[f"model.layers.1.mlp.{wrapper}.lora_A.weight"] = a.flatten(0, 1)
        weights[f"model.layers.1.mlp.{wrapper}.lora_B.weight"] = b.permute(1, 2, 0).flatten(1)
    adapter = peft_files.write(tmp_path / "adapter", weights, target_parameters=EXPERTS, peft_version="0.19.1")
    expected = hf_files.logits(fused_model_with(hf, {name: 1.5 * b @ a for name, (a, b) in factors.items()}))
    run = Jobs(mbridge, hf)
    hf_files.assert_same_logits(hf_files.logits(run("merge-lora", adapter)), expected)
    hf_files.assert_same_bits(run("export", run("import", adapter)), adapter)
    if width == 48:
        square = {key: t for key, t in weights.items() if "base_layer" not in key}
        alone = peft_files.write(tmp_path / "square", square, target_parameters=EXPERTS[1:], peft_version="0.18.2.dev0")
        run.refuses("merge-lora", alone, naming=["square", "peft_version"])


def test_the_first_pattern_in_the_file_wins(mbridge, hf_model, tmp_path):
    hf, adapter = hf_model(dtype=torch.float32), tmp_path / "adapter"
    peft_files.make(hf, adapter, target_modules=LINEAR)
    peft_files.edit_config(adapter, alpha_pattern={"v_proj": 20, ".*_proj": 3, "q_proj": 9})
    expected = hf_files.logits(peft_files.load(hf, adapter))
    hf_files.assert_same_logits(hf_files.logits(Jobs(mbridge, hf)("merge-lora", adapter)), expected)


def test_a_model_stays_tied_if_its_ends_were_trained_as_one(mbridge, hf_model, tmp_path):
    hf, adapter = hf_model(dtype=torch.float32, **TIED), tmp_path / "adapter"
    options = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    expected = hf_files.logits(peft_files.make(hf, adapter, **options))
    merged = Jobs(mbridge, hf)("merge-lora", adapter)
    assert hf_files.config(merged)["tie_word_embeddings"] and "lm_head.weight" not in hf_files.tensors(merged)
    hf_files.assert_same_logits(hf_files.logits(merged), expected)


def test_equal_factors_are_not_stacked_again(mbridge, hf_model, tmp_path):
    hf, adapter = hf_model(), tmp_path / "adapter"
    peft_files.make(hf, adapter, target_modules=ATTENTION)
    run = Jobs(mbridge, hf)
    assert mbridge.json("inspect", run("import", adapter))["adapter"]["rank"] == 12
    weights = peft_files.tensors(adapter)
    shared = {name: weights[name.replace("k_proj", "q_proj").replace("v_proj", "q_proj")] for name in weights}
    peft_files.write_tensors(adapter, {name: (shared if "lora_A" in name else weights)[name] for name in weights})
    megatron = run("import", adapter)
    assert mbridge.json("inspect", megatron)["adapter"]["rank"] == 4
    hf_files.assert_same_bits(run("export", megatron), adapter)


def test_an_untrained_adapter_keeps_its_first_factors(mbridge, hf_model, tmp_path):
    hf, adapter = hf_model(), tmp_path / "adapter"
    peft_files.make(hf, adapter, target_modules=["o_proj"])
    weights = peft_files.tensors(adapter)
    peft_files.write_tensors(adapter, {k: torch.zeros_like(v) if "lora_B" in k else v for k, v in weights.items()})
    run = Jobs(mbridge, hf)
    hf_files.assert_same_bits(run("export", run("import", adapter)), adapter)
    hf_files.assert_same_bits(run("merge-lora", adapter), hf)


@pytest.mark.parametrize(
    ("case", "warning"),
    [("dora", "vLLM refuses an adapter with DoRA"), ("saved-modules", "trained in full"), ("latent", "kv_b_proj")],
)
def test_an_export_says_what_vllm_refuses(mbridge, hf_model, tmp_path, case, warning):
    hf = hf_model(CASES[case][0])
    peft_files.make(hf, tmp_path / "adapter", **CASES[case][2])
    run = Jobs(mbridge, hf)
    run("export", run("import", tmp_path / "adapter"))
    assert warning in run.log


def test_an_export_has_one_rank_and_one_alpha(mbridge, hf_model, tmp_path):
    """Older vLLM drops patterns in silence."""
    hf = hf_model()
    peft_files.make(hf, tmp_path / "adapter", **CASES["patterns"][2])
    run = Jobs(mbridge, hf)
    exported = run("export", run("import", tmp_path / "adapter"))
    assert "vLLM" not in run.log
    assert not {"rank_pattern", "alpha_pattern", "use_rslora"} & set(peft_files.config(exported))
    assert {len(tensor) for name, tensor in peft_files.tensors(exported).items() if "lora_A" in name} == {7}
