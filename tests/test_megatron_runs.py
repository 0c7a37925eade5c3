"""Checkpoints that Megatron-LM itself saved, in every layout and format, export to the bits that went in."""

import pytest
import torch

import hf_files
import models

USUAL_YARN = models.LATENT["rope_parameters"] | {"original_max_position_embeddings": 4096}
MODELS = {
    "llama": {"num_hidden_layers": 4, "tie_word_embeddings": True},
    "qwen2": {"num_hidden_layers": 3},
    "qwen3_moe": {},
    "deepseek_v3": {"rope_parameters": USUAL_YARN, "max_position_embeddings": 4096},
    "nemotron_h": {},
    "gpt_oss": {},
}


def layout(tp=1, pp=1, ep=1, etp=1):
    sizes = {"tensor-model": tp, "pipeline-model": pp, "expert-model": ep, "expert-tensor": etp}
    words = [f"--{kind}-parallel-size={size}" for kind, size in sizes.items()]
    return pp * max(tp, ep * etp), words + (["--sequence-parallel"] if tp > 1 and ep > 1 else [])


RUNS = {
    "tp2-pp2-vpp2": ("llama", layout(tp=2, pp=2), ["--num-layers-per-virtual-pipeline-stage=1"]),
    "tp4-over-2-kv-heads": ("llama", layout(tp=4), []),
    "uneven-pp": ("qwen2", layout(pp=2), ["--decoder-first-pipeline-num-layers=1"]),
    "ep2-etp2": ("qwen3_moe", layout(tp=2, ep=2, etp=2), []),
    "ep4": ("qwen3_moe", layout(tp=2, ep=4), []),
    "mla-pp2-ep2": ("deepseek_v3", layout(tp=2, pp=2, ep=2), []),
    "mamba-tp2": ("nemotron_h", layout(tp=2, ep=2), []),
    "biases-ep2": ("gpt_oss", layout(ep=2), []),
}


@pytest.fixture
def saved_by_megatron(hf_model, family_checks, megatron, tmp_path):
    def save(model_type, ranks=1, words=(), file_format="torch_dist", without=(), **changes):
        hf = hf_model(model_type, dtype=torch.float32, **(MODELS.get(model_type, {}) | changes))
        ours = [word for word in family_checks.imported(hf)[1] if not word.startswith(tuple(without))]
        megatron.resave([*ours, *words], tmp_path / "run", models.VOCAB, ranks, file_format)
        return hf, tmp_path / "run"

    return save


def assert_exports_as(family_checks, run, hf, *options):
    back = family_checks.exported(run, *options)
    hf_files.assert_same_bits(back, hf)
    hf_files.assert_same_logits(hf_files.logits(back), hf_files.logits(hf))


@pytest.mark.parametrize("file_format", ["torch_dist", "singleton", "mp_rank"])
@pytest.mark.parametrize("name", RUNS)
def test_exports_with_and_without_a_reference(saved_by_megatron, family_checks, mbridge, name, file_format):
    model_type, (ranks, sizes), more = RUNS[name]
    hf, run = saved_by_megatron(model_type, ranks, [*sizes, *more], file_format)
    assert mbridge.json("inspect", run)["format"] == file_format.replace("singleton", "torch_dist")
    assert_exports_as(family_checks, run, hf)
    assert_exports_as(family_checks, run, hf, "--hf-model", hf)


def test_sequential_experts_in_per_rank_files(saved_by_megatron, family_checks):
    ranks, sizes = layout(ep=2)
    hf, run = saved_by_megatron("qwen3_moe", ranks, sizes, "mp_rank", without=["--moe-grouped-gemm"])
    assert_exports_as(family_checks, run, hf)


def test_a_missing_rank_is_noticed(saved_by_megatron, mbridge, tmp_path):
    ranks, sizes = layout(tp=2)
    _, run = saved_by_megatron("llama", ranks, sizes, "mp_rank")
    (run / "iter_0000007/mp_rank_01").rename(tmp_path / "lost")
    mbridge.refuses("export", "--megatron-path", run, "--hf-path", tmp_path / "out", naming="tensor rank 1")


def test_a_transformer_that_ran_as_a_hybrid_model(saved_by_megatron, family_checks):
    hybrid = [
        "--hybrid-layer-pattern=*E*E",
        "--spec",
        "megatron.core.models.hybrid.hybrid_layer_specs",
        "hybrid_stack_spec",
    ]
    hf, run = saved_by_megatron("qwen3_moe", words=hybrid, without=["--num-layers"])
    assert_exports_as(family_checks, run, hf)


def test_a_rope_factor_that_the_training_script_may_have_ignored_is_left_open(
    saved_by_megatron, family_checks, mbridge
):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope["original_max_position_embeddings"] = 8192
    hf, run = saved_by_megatron("llama", rope_parameters=rope, max_position_embeddings=65536)
    mbridge.refuses(
        "export", "--megatron-path", run, "--hf-path", run.parent / "out", naming="--set rope_scaling_factor="
    )
    assert_exports_as(family_checks, run, hf, "--set", "rope_scaling_factor=32")
    assert hf_files.config(family_checks.exported(run, "--set", "rope_scaling_factor=8"))["rope_scaling"]["factor"] == 8


def test_a_stripped_checkpoint_loads_in_megatron_lm(saved_by_megatron, family_checks, mbridge, megatron, tmp_path):
    ranks, sizes = layout(tp=2)
    hf, run = saved_by_megatron("qwen2", ranks, sizes)
    mbridge("strip", "--megatron-path", run, "--output", tmp_path / "stripped", "--test-convert-precision")
    megatron.compare(hf, mbridge.json("inspect", tmp_path / "stripped", "--megatron-args")["megatron_args"])


def test_compare_logits_runs_across_ranks_and_fails_on_a_wrong_model(hf_model, family_checks, megatron):
    hf = hf_model("qwen3")
    words = family_checks.imported(hf)[1]
    ranks, sizes = layout(tp=2, pp=2)
    assert "same top token 100.0%" in megatron.compare(hf, [*words, *sizes], ranks)
    with pytest.raises(AssertionError, match="the logits differ"):
        megatron.compare(hf, [*words, "--rotary-base=500"])


@pytest.mark.parametrize("file_format", ["torch_dist", "mp_rank"])
def test_the_local_layer_spec_loads_ours_and_we_read_its(saved_by_megatron, family_checks, file_format):
    local = ["--transformer-impl=local", "--no-persist-layer-norm", "--no-masked-softmax-fusion"]
    hf, run = saved_by_megatron("qwen3", words=local, file_format=file_format)
    assert_exports_as(family_checks, run, hf)


def test_a_trained_head_is_not_taken_for_a_replica(saved_by_megatron, mbridge, tmp_path):
    _, run = saved_by_megatron("qwen2", file_format="mp_rank")
    words = ["export", "--megatron-path", run, "--hf-path", tmp_path / "out"]
    mbridge.refuses(*words, "--set", "share_embeddings_and_output_weights=true", naming="output_layer.weight")
