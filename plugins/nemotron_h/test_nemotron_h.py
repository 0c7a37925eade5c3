import pytest
import torch

import hf_files
import mtp_models

MODELS = {
    "nano": {},
    "dense": {"hybrid_override_pattern": "-M*M"},
    "latent": {"moe_latent_size": 24},
    "fused": {"fused": True},
}


@pytest.mark.parametrize("name", MODELS)
def test_round_trip(hf_model, family_checks, name):
    hf = hf_model("nemotron_h", **MODELS[name])
    family_checks.round_trip(hf)
    for layout in ("per-expert", "fused"):
        assert family_checks.config_is_inferred(hf, "--expert-layout", layout)["time_step_min"] <= 1e-9


@pytest.mark.parametrize("name", MODELS)
def test_runs_and_trains_natively(hf_model, family_checks, name):
    family_checks.runs_natively(hf_model("nemotron_h", **MODELS[name]))


@pytest.mark.parametrize("name", MODELS)
def test_runs_in_megatron_lm(hf_model, family_checks, name):
    family_checks.runs_in_megatron_lm(hf_model("nemotron_h", **MODELS[name]))


def test_runs_in_core(hf_model, family_checks):
    family_checks.runs_in_core(hf_model("nemotron_h"), tp=2, ep=2)


def test_the_published_spelling_is_read_with_its_infinity_and_time_step_floor(hf_model, family_checks):
    hf = hf_model("nemotron_h")
    version5 = family_checks.imported(hf)[1]
    published = {"hybrid_override_pattern": "M*E-", "attention_head_dim": 10, "time_step_limit": [0.0, float("inf")]}
    hf_files.edit_config(hf, drop=["layers_block_type", "head_dim"], time_step_min=0.001, **published)
    family_checks.round_trip(hf)
    assert family_checks.imported(hf)[1] == version5
    cast = family_checks.exported(family_checks.imported(hf)[0], "--torch-dtype", "float16")
    assert hf_files.config(cast) == hf_files.config(hf) | {"dtype": "float16"}


def test_mtp_blocks_survive_or_are_dropped_on_request(hf_model, family_checks):
    hf = mtp_models.nemotron(hf_model)
    family_checks.round_trip(hf)
    assert family_checks.config_is_inferred(hf)["mtp_hybrid_override_pattern"] == "*E"
    back = family_checks.exported(family_checks.imported(hf)[0], "--drop-mtp")
    hf_files.assert_same_bits(
        back, {name: t for name, t in hf_files.tensors(hf).items() if not name.startswith("mtp.")}
    )
    assert hf_files.config(back)["num_nextn_predict_layers"] == 0


def test_mtp_blocks_come_back_through_megatron_lm(hf_model, family_checks, megatron, tmp_path):
    hf = mtp_models.nemotron(hf_model)
    megatron.resave(family_checks.imported(hf)[1], tmp_path / "run", vocab=203)
    widened = {name: tensor.float() for name, tensor in hf_files.tensors(hf).items()}
    hf_files.assert_same_bits(family_checks.exported(tmp_path / "run", "--torch-dtype", "float32"), widened)


def test_a_cast_does_not_narrow_the_tensors_that_need_precision(hf_model, family_checks):
    hf = hf_model("nemotron_h", dtype=torch.float32)
    delicate = ("A_log", ".D", "dt_bias", "e_score_correction_bias")
    expected = {name: t if name.endswith(delicate) else t.bfloat16() for name, t in hf_files.tensors(hf).items()}
    hf_files.assert_same_bits(
        family_checks.exported(family_checks.imported(hf)[0], "--torch-dtype", "bfloat16"), expected
    )


@pytest.mark.parametrize(
    ("changes", "naming"),
    [
        ({"conv_kernel": 3}, "conv_kernel"),
        ({"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ({"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ({"layers_block_type": ["mamba", "rwkv"]}, "layers_block_type"),
    ],
)
def test_refuses_what_megatron_cannot_compute(hf_model, family_checks, changes, naming):
    family_checks.refuses(hf_model("nemotron_h"), naming, **changes)
