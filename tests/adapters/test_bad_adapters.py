"""What is not plain LoRA of this very base is refused by name, and leaves no output."""

import shutil

import pytest
import torch

import hf_files
import peft_files
from peft_files import ATTENTION, Jobs

Q = "base_model.model.model.layers.1.self_attn.q_proj"


def test_options_that_are_not_plain_lora(run, adapter):
    original = peft_files.config(adapter)
    for key, value in [
        ("peft_type", "IA3"),
        *(("init_lora_weights", kind) for kind in ("pissa", "pissa_niter_4", "olora", "corda", "loftq", "lora_ga")),
        ("lora_bias", True),
        ("fan_in_fan_out", True),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("alora_invocation_tokens", [5]),
        ("trainable_token_indices", [0]),
        ("use_qalora", True),
        ("arrow_config", {"top_k": 3}),
        ("an_option_of_the_future", 1),
        ("r", 0),
        ("r", "4"),
        ("lora_alpha", None),
        ("use_rslora", "false"),
        ("rank_pattern", {"(": 2}),
        ("alpha_pattern", {r"\Aq_proj": 2}),
        ("alpha_pattern", ["q_proj"]),
    ]:
        peft_files.edit_config(adapter, **original | {"an_option_of_the_future": None, key: value})
        for command in ("merge-lora", "import"):
            run.refuses(command, adapter, naming=["adapter_config.json", key])


def test_tensors_that_do_not_fit(run, adapter):
    weights = peft_files.tensors(adapter)
    a, b = weights[f"{Q}.lora_A.weight"], weights[f"{Q}.lora_B.weight"]
    stray = Q.replace("layers.1", "layers.2")
    for changes, naming in [
        ({f"{stray}.lora_A.weight": a, f"{stray}.lora_B.weight": b}, stray),
        ({"base_model.model.score.weight": a}, "score.weight"),
        ({f"{Q}.lora_magnitude_vector": b[:, 0]}, "lora_magnitude_vector"),
        ({f"{Q}.lora_B.weight": None}, f"missing: {Q}.lora_B.weight"),
        ({f"{Q}.lora_A.weight": None}, f"{Q}.lora_B.weight"),
        ({f"{Q}.lora_A.weight": a[:3], f"{Q}.lora_B.weight": b[:, :3]}, "[3, 48]"),
        ({f"{Q}.lora_A.weight": a.to(torch.int8)}, "int8"),
        ({f"{Q}.lora_B.weight": b / 0}, "not finite"),
        ({"base_model.model.lm_head.weight": torch.zeros(210, 48)}, "resized vocabulary"),
    ]:
        peft_files.write_tensors(adapter, {k: v for k, v in (weights | changes).items() if v is not None})
        for command in ("merge-lora", "import"):
            run.refuses(command, adapter, naming=naming)


@pytest.mark.parametrize(
    ("family", "changes", "naming"),
    [
        ("llama", {"intermediate_size": 96}, "misshapen"),
        ("llama", {"num_hidden_layers": 3}, "missing: model.layers.2.self_attn.q_proj"),
        ("mistral", {}, "LlamaForCausalLM"),
        ("llama", {"seed": 1}, "weights differ"),
    ],
)
def test_another_base(mbridge, run, adapter, hf_model, family, changes, naming):
    other = Jobs(mbridge, hf_model(family, name="other", **changes))
    other.refuses("merge-lora", adapter, naming=naming)
    other.refuses("import", adapter, naming=naming)


def test_an_import_remembers_its_base(mbridge, run, adapter, hf_model, tmp_path):
    megatron = run("import", adapter)
    other = Jobs(mbridge, hf_model(name="other", seed=1))
    mbridge("export", "--megatron-path", megatron, "--hf-path", tmp_path / "merged", "--merge-lora")
    hf_files.assert_same_bits(tmp_path / "merged", run("merge-lora", adapter))
    shutil.rmtree(run.hf)
    other.refuses("merge-lora", megatron, naming=["another base", "--other-base"])
    assert hf_files.tensors(other("merge-lora", megatron, "--other-base"))
    Jobs(mbridge, hf_model(name="rope", rope_theta=77.0)).refuses("export", megatron, naming="rotary_base")
    mbridge.refuses(
        "export", "--megatron-path", megatron, "--hf-path", tmp_path / "no", "--merge-lora", naming="--hf-model"
    )


def test_a_saved_embedding_gives_another_base_away(mbridge, hf_model, tmp_path):
    peft_files.make(hf_model(), tmp_path / "adapter", target_modules=["embed_tokens"])
    peft_files.edit_config(tmp_path / "adapter", base_model_name_or_path=None)
    Jobs(mbridge, hf_model(name="other", seed=1)).refuses("merge-lora", tmp_path / "adapter", naming="word_embeddings")


def test_a_model_and_an_adapter_are_not_taken_for_each_other(mbridge, run, adapter, tmp_path):
    mbridge("import", "--hf-model", run.hf, "--megatron-path", tmp_path / "whole")
    run.refuses("merge-lora", run.hf, naming="not an adapter")
    run.refuses("merge-lora", tmp_path / "whole", naming="not an adapter")
    run.refuses("export", tmp_path / "whole", "--merge-lora", naming="no adapter")
    Jobs(mbridge, adapter).refuses("merge-lora", adapter, naming="not a model")
    Jobs(mbridge, run("import", adapter)).refuses("merge-lora", adapter, naming="is an adapter")


def test_what_a_layout_cannot_hold(mbridge, hf_model, tmp_path):
    run = Jobs(mbridge, hf_model("nemotron_h", moe_latent_size=24))
    for number, (options, layout, naming) in enumerate(
        [
            ({"target_modules": ["fc1_latent_proj"]}, "fused", "not a LoRA target"),
            ({"target_modules": ATTENTION, "use_dora": True}, "canonical", "DoRA"),
            ({"target_modules": ["lm_head"]}, "swift", "ms-swift"),
        ]
    ):
        peft_files.make(run.hf, tmp_path / str(number), **options)
        run.refuses("import", tmp_path / str(number), "--adapter-layout", layout, naming=naming)


def test_damaged_files(run, adapter):
    megatron = run("import", adapter)
    shard = next(megatron.glob("iter_*/*.distcp"))
    data = bytearray(shard.read_bytes())
    data[data.index(peft_files.tensors(adapter)[f"{Q}.lora_A.weight"].numpy().tobytes())] ^= 1
    shard.write_bytes(data)
    run.refuses("merge-lora", megatron, naming="damaged")
    weights = adapter / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    run.refuses("merge-lora", adapter, naming=weights.name)
    weights.unlink()
    run.refuses("merge-lora", adapter, naming=weights.name)


def test_an_import_that_lost_its_run_config_keeps_its_row_order(run, adapter):
    megatron = run("import", adapter, "--adapter-layout", "canonical", "--tp", 2)
    next(megatron.glob("iter_*/run_config.yaml")).unlink()
    hf_files.assert_same_bits(run("export", megatron, "--lora-alpha", 6), adapter)
    run.refuses("merge-lora", adapter, "--lora-alpha", 6, naming="--lora-alpha", status=2)


def test_an_output_never_replaces_the_adapter(mbridge, run, adapter):
    before = peft_files.tensors(adapter)
    words = ["merge-lora", "--hf-model", run.hf, "--lora-checkpoint", adapter, "--output", adapter, "--overwrite"]
    mbridge.refuses(*words, naming="holds the input")
    hf_files.assert_same_bits(adapter, before)
