import pytest
import torch

import hf_files
import models

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
MODELS = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "max_position_embeddings": 65536}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 8}),
    "linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {"rope_parameters": models.YARN}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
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


def test_runs_in_core_with_a_rope_factor_of_32(hf_model, family_checks):
    hf = hf_model(rope_parameters=LLAMA3 | {"factor": 32.0}, max_position_embeddings=65536, tie_word_embeddings=True)
    family_checks.runs_in_core(hf, tp=2, pp=2)


@pytest.mark.parametrize("stored", ["both", "head"])
def test_a_tied_head_is_kept_as_it_was_stored(hf_model, family_checks, stored):
    hf = hf_model(tie_word_embeddings=True)
    weights = hf_files.tensors(hf)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    if stored == "head":
        del weights["model.embed_tokens.weight"]
    hf_files.write_tensors(hf, weights)
    family_checks.round_trip(hf)


def test_a_tied_head_that_differs_is_not_lost(hf_model, family_checks):
    family_checks.refuses(hf_model(), "lm_head.weight differs", tie_word_embeddings=True)


def test_stored_rope_frequencies_are_left_out_and_said_to_be(hf_model, mbridge, tmp_path):
    hf = hf_model()
    name = "model.layers.0.self_attn.rotary_emb.inv_freq"
    hf_files.write_tensors(hf, hf_files.tensors(hf) | {name: torch.ones(3)})
    assert name in mbridge("import", "--hf-model", hf, "--megatron-path", tmp_path / "out").stderr


def test_both_spellings_of_the_config_mean_the_same(hf_model, family_checks):
    hf = hf_model(rope_parameters=LLAMA3, max_position_embeddings=65536)
    version5 = family_checks.imported(hf)[1]
    scaling = {key: value for key, value in LLAMA3.items() if key != "rope_theta"}
    hf_files.edit_config(hf, drop=["rope_parameters", "dtype", "head_dim"], rope_theta=5e5, rope_scaling=scaling)
    assert family_checks.imported(hf)[1] == version5
    assert "--rotary-base=500000" in version5


@pytest.mark.parametrize(
    ("changes", "naming"),
    [
        ({"rope_parameters": LLAMA3 | {"high_freq_factor": 2.0}}, "high_freq_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": LLAMA3, "original_max_position_embeddings": 64}, "original_max_position_embeddings"),
        ({"rope_parameters": LLAMA3 | {"original_max_position_embeddings": None}}, "original_max_position_embeddings"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"0": {"hidden_act": "gelu"}}}, "per_layer_config"),
        ({"architectures": ["LlamaBidirectional"], "auto_map": {"AutoModel": "a.B"}}, "LlamaBidirectional"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
    ],
)
def test_refuses_what_megatron_cannot_compute(hf_model, family_checks, changes, naming):
    family_checks.refuses(hf_model(), naming, **changes)
