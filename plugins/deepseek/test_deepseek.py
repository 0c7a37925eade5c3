import pytest

import hf_files
import models
import mtp_models

# Megatron-LM has no argument for YaRN's original length.
USUAL_YARN = {"rope_parameters": models.LATENT["rope_parameters"] | {"original_max_position_embeddings": 4096}}
MODELS = {
    "v3": ("deepseek_v3", USUAL_YARN),
    "fused": ("deepseek_v3", USUAL_YARN | {"fused": True, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}),
    "plain-rope": ("deepseek_v3", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
    "no-shared-expert": ("deepseek_v3", USUAL_YARN | {"n_shared_experts": 0}),
    "dense": ("deepseek_v3", USUAL_YARN | {"first_k_dense_replace": 2}),
    "v2": ("deepseek_v2", USUAL_YARN),
    "v2-grouped": ("deepseek_v2", USUAL_YARN | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}),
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
    family_checks.runs_in_core(hf_model("deepseek_v3"), tp=2, pp=2, ep=2)


def test_kimi_k2_is_v3_under_another_name(hf_model, family_checks):
    hf = hf_model("deepseek_v3")
    as_v3 = family_checks.imported(hf)[1]
    hf_files.edit_config(hf, model_type="kimi_k2")
    family_checks.round_trip(hf)
    assert family_checks.imported(hf)[1] == as_v3


def test_no_norm_is_invented_for_a_query_without_a_rank(hf_model, family_checks, mbridge):
    hf = hf_model("deepseek_v2", q_lora_rank=None)
    family_checks.round_trip(hf)
    assert family_checks.config_is_inferred(hf)["q_lora_rank"] is None
    family_checks.runs_natively(hf)
    stored = mbridge.json("inspect", family_checks.imported(hf)[0], "--tensors")["tensor_list"]
    query = {tensor["name"] for tensor in stored if "layers.0.self_attention.linear_q" in tensor["name"]}
    assert query == {"decoder.layers.0.self_attention.linear_q_proj.weight"}


def with_mtp(hf_model, copies):
    return mtp_models.deepseek(hf_model, copies, **USUAL_YARN)


@pytest.mark.parametrize("copies", [False, True])
def test_mtp_layers_survive(hf_model, family_checks, copies):
    family_checks.round_trip(with_mtp(hf_model, copies))


def test_mtp_layers_load_in_core(hf_model, family_checks):
    family_checks.runs_in_core(with_mtp(hf_model, copies=True), pp=2)


def test_mtp_layers_are_dropped_on_request_with_the_config_to_match(hf_model, family_checks, mbridge, tmp_path):
    hf = with_mtp(hf_model, copies=True)
    expected = {name: tensor for name, tensor in hf_files.tensors(hf).items() if "layers.2." not in name}
    mbridge("import", "--hf-model", hf, "--megatron-path", tmp_path / "dropped", "--drop-mtp")
    for arguments in ([family_checks.imported(hf)[0], "--drop-mtp"], [tmp_path / "dropped"]):
        back = family_checks.exported(*arguments)
        hf_files.assert_same_bits(back, expected)
        assert hf_files.config(back) == hf_files.config(hf) | {"num_nextn_predict_layers": 0}
    mbridge("verify", "--hf-model", hf, "--megatron-path", tmp_path / "dropped", "--drop-mtp")


def test_an_mtp_copy_that_differs_is_not_lost(hf_model, family_checks):
    hf = with_mtp(hf_model, copies=True)
    weights = hf_files.tensors(hf)
    weights["model.layers.2.embed_tokens.weight"][5, 5] += 1
    hf_files.write_tensors(hf, weights)
    family_checks.refuses(hf, "model.layers.2.embed_tokens.weight differs")


@pytest.mark.parametrize(
    ("model_type", "changes", "naming"),
    [
        ("deepseek_v3", {"num_experts_per_tok": 2}, "topk_group"),
        ("deepseek_v3", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("deepseek_v3", {"num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}, "norm_topk_prob"),
        ("deepseek_v3", {"norm_topk_prob": None}, "norm_topk_prob"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"rope_interleave": None}, "rope_interleave"),
        ("deepseek_v3", {"num_nextn_predict_layers": 1}, "--drop-mtp"),
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 1}, "topk_group"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
    ],
)
def test_refuses_what_megatron_cannot_compute(hf_model, family_checks, model_type, changes, naming):
    family_checks.refuses(hf_model(model_type), naming, **changes)
