"""Cases in which a merge could succeed with other weights than PEFT's."""

import shutil

import torch

import hf_files
import peft_files
from peft_files import Jobs

PREFIX = "base_model.model."


def test_a_missing_tensor_of_modules_to_save(mbridge, hf_model, tmp_path):
    hf, adapter = hf_model(), tmp_path / "adapter"
    peft_files.make(hf, adapter, target_modules=["q_proj"], modules_to_save=["lm_head"])
    peft_files.write_tensors(adapter, {k: v for k, v in peft_files.tensors(adapter).items() if "lm_head" not in k})
    Jobs(mbridge, hf).refuses("merge-lora", adapter, naming="missing: lm_head.weight")


def test_on_another_base_a_saved_embedding_is_loaded_as_peft_loads_it(mbridge, hf_model, tmp_path):
    hf, adapter = hf_model(dtype=torch.float32), tmp_path / "adapter"
    peft_files.make(hf, adapter, target_modules=["embed_tokens", "q_proj"])
    weights = peft_files.tensors(adapter)
    weights[PREFIX + "model.embed_tokens.base_layer.weight"][150:] = 0.3
    peft_files.write_tensors(adapter, weights)
    merged = Jobs(mbridge, hf)("merge-lora", adapter, "--other-base")
    hf_files.assert_same_logits(hf_files.logits(merged), hf_files.logits(peft_files.load(hf, adapter)))


def test_oblong_experts_show_the_orientation_of_the_square_ones(mbridge, hf_model, tmp_path):
    hf, adapter = hf_model("qwen3_moe", dtype=torch.float32, moe_intermediate_size=24), tmp_path / "adapter"
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    model = peft_files.make(hf, adapter, target_modules=["q_proj"], target_parameters=targets)
    peft_files.edit_config(adapter, peft_version="0.19.0")  # as if something else had written the config again
    hf_files.assert_same_logits(hf_files.logits(Jobs(mbridge, hf)("merge-lora", adapter)), hf_files.logits(model))


def test_a_bfloat16_dora_leaves_the_rows_that_it_did_not_adapt(mbridge, hf_model, tmp_path):
    hf, adapter = hf_model(), tmp_path / "adapter"
    peft_files.make(hf, adapter, target_modules=["q_proj", "v_proj"], use_dora=True)
    peft_files.write_tensors(adapter, {name: t.bfloat16() for name, t in peft_files.tensors(adapter).items()})
    run = Jobs(mbridge, hf)
    merged, name = hf_files.tensors(run("merge-lora", run("import", adapter))), "model.layers.0.self_attn.k_proj.weight"
    assert torch.equal(merged[name], hf_files.tensors(hf)[name])


def test_the_iteration_of_a_base_is_never_guessed(mbridge, adapter, run, tmp_path):
    base = tmp_path / "pretrained"
    mbridge("import", "--hf-model", run.hf, "--megatron-path", base)
    shutil.copytree(base / "iter_0000001", base / "iter_0000002")
    trained = run("import", adapter) / "iter_0000001"
    (trained / "mbridge.json").unlink()
    config = trained / "run_config.yaml"
    config.write_text(config.read_text().replace("checkpoint:\n", f"checkpoint:\n  pretrained_checkpoint: {base}\n", 1))
    words = ["export", "--megatron-path", trained, "--merge-lora", "--hf-path", tmp_path / "merged"]
    mbridge.refuses(*words, naming="which of its iterations")
    mbridge(*words, "--hf-model", base / "iter_0000001")
    hf_files.assert_same_logits(hf_files.logits(tmp_path / "merged"), hf_files.logits(run("merge-lora", adapter)))


def test_a_tied_quantised_base_keeps_its_format_when_the_adapter_unties_it(mbridge, hf_model, tmp_path):
    hf, adapter, fp8 = hf_model(tie_word_embeddings=True), tmp_path / "adapter", tmp_path / "fp8"
    mbridge("quantize", "--hf-model", hf, "--format", "fp8", "--output", fp8)
    peft_files.make(hf, adapter, target_modules=["q_proj"], modules_to_save=["lm_head"])
    run = Jobs(mbridge, fp8)
    merged = run("merge-lora", adapter, "--quantize", "source")
    assert "rounded away" in run.log
    assert hf_files.config(merged)["tie_word_embeddings"] is False
    assert torch.equal(
        hf_files.tensors(merged)["lm_head.weight"], peft_files.tensors(adapter)[PREFIX + "lm_head.weight"].bfloat16()
    )
