import pytest

MODELS = {
    "usual": {},
    "square": {"intermediate_size": 48},  # shapes cannot show a missed transpose here
    "square-when-fused": {"intermediate_size": 24},
    "other-windows": {"num_hidden_layers": 3, "layer_types": ["full_attention", *["sliding_attention"] * 2]},
    "plain-rope": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
}


@pytest.mark.parametrize("name", MODELS)
def test_round_trip(hf_model, family_checks, name):
    hf = hf_model("gpt_oss", **MODELS[name])
    family_checks.round_trip(hf)
    assert family_checks.config_is_inferred(hf)["model_type"] == "gpt_oss"


@pytest.mark.parametrize("name", MODELS)
def test_runs_and_trains_natively(hf_model, family_checks, name):
    family_checks.runs_natively(hf_model("gpt_oss", **MODELS[name]))


@pytest.mark.parametrize("name", MODELS)
def test_runs_in_megatron_lm(hf_model, family_checks, name):
    family_checks.runs_in_megatron_lm(hf_model("gpt_oss", **MODELS[name]))


def test_runs_in_core(hf_model, family_checks):
    family_checks.runs_in_core(hf_model("gpt_oss"), pp=2, ep=2)


def test_refuses_a_limit_that_transformers_would_ignore(hf_model, family_checks):
    family_checks.refuses(hf_model("gpt_oss"), "swiglu_limit", swiglu_limit=5.0)


def test_has_no_per_expert_layout(hf_model, mbridge, tmp_path):
    words = ["export", "--megatron-path", hf_model("gpt_oss"), "--hf-path", tmp_path / "out"]
    mbridge.refuses(*words, "--expert-layout", "per-expert", naming="only one layout")
