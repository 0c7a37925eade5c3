import pytest

import hf_files
import models

MODELS = {
    "dense": ("qwen3", {}),
    "yarn": ("qwen3", {"rope_parameters": models.YARN | {"attention_factor": 1.3}, "tie_word_embeddings": True}),
    "moe": ("qwen3_moe", {}),
    "fused": ("qwen3_moe", {"fused": True, "norm_topk_prob": False}),
    "window": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 7, "layer_types": ["full_attention"] * 2}),
    "partly-dense": ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
}


@pytest.mark.parametrize("name", MODELS)
def test_round_trip(hf_model, family_checks, name):
    model_type, changes = MODELS[name]
    hf = hf_model(model_type, **changes)
    family_checks.round_trip(hf)
    assert family_checks.config_is_inferred(hf)["model_type"] == model_type


@pytest.mark.parametrize("name", MODELS)
def test_runs_and_trains_natively(hf_model, family_checks, name):
    family_checks.runs_natively(hf_model(MODELS[name][0], **MODELS[name][1]))


@pytest.mark.parametrize("name", MODELS)
def test_runs_in_megatron_lm(hf_model, family_checks, name):
    family_checks.runs_in_megatron_lm(hf_model(MODELS[name][0], **MODELS[name][1]))


def test_runs_in_core(hf_model, family_checks):
    family_checks.runs_in_core(hf_model("qwen3_moe"), tp=2, ep=2, etp=2)


@pytest.mark.parametrize("layout", ["fused", "per-expert"])
def test_experts_take_the_layout_that_transformers_gives_them(hf_model, family_checks, layout):
    source = hf_model("qwen3_moe", fused=layout != "fused")
    expected = hf_model("qwen3_moe", name="expected", fused=layout == "fused")
    for checkpoint in (family_checks.imported(source)[0], source):
        hf_files.assert_same_bits(family_checks.exported(checkpoint, "--expert-layout", layout), expected)


def test_refuses_a_bias_on_attention_alone(hf_model, family_checks):
    family_checks.refuses(hf_model("qwen3"), "attention_bias", attention_bias=True)
