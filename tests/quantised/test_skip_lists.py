import hf_files


def test_plain_modules_are_listed_under_the_names_of_the_loaded_model(mbridge, hf_model, tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 40}
    mbridge(
        "quantize", "--hf-model", hf_model("nemotron_h", **sizes), "--format", "mxfp4", "--output", tmp_path / "out"
    )
    ignored = hf_files.config(tmp_path / "out")["quantization_config"]["ignore"]
    assert {f"{prefix}.layers.2.mixer.shared_experts.down_proj" for prefix in ("backbone", "model")} <= set(ignored)
