"""Sequence classifiers and their adapters convert exactly, and score as in transformers."""

import json
import shutil
from argparse import Namespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from safetensors.torch import save_file

import classifiers
import hf_files
import models
import peft_files
from peft_files import Jobs

PADDED = hf_files.TOKENS.clone()
PADDED[1, 25:] = 0


def imported(mbridge, hf):
    mbridge("import", "--hf-model", hf, "--megatron-path", hf.parent / "megatron")
    return hf.parent / "megatron"


def exported(mbridge, run, *flags):
    mbridge("export", "--megatron-path", run, "--hf-path", run.parent / "back", "--overwrite", *flags)
    return run.parent / "back"


@pytest.mark.parametrize("family", [family for family in models.CONFIGS if family != "nemotron_h"])
def test_every_family_comes_back_exactly_and_scores_as_in_transformers(mbridge, hf_model, tmp_path, family):
    hf = classifiers.save(hf_model(family, tie_word_embeddings=family == "qwen3"), dtype=torch.bfloat16)
    run = imported(mbridge, hf)
    back = exported(mbridge, run)
    hf_files.assert_same_bits(back, hf)
    assert hf_files.config(back) == hf_files.config(hf)
    assert mbridge.json("verify", "--hf-model", hf, "--megatron-path", run)["logits"]["same"]
    found = hf_files.native_logits(mbridge, run, tmp_path, tokens=PADDED)
    hf_files.assert_same_logits(found, classifiers.scores(classifiers.load(hf), PADDED))


def test_a_head_under_the_language_models_class_as_ms_swift_saves_it(mbridge, hf_model, tmp_path):
    hf = hf_model("nemotron_h")
    body, weights = hf_files.load(hf).model, hf_files.tensors(hf)
    weights["score.weight"] = weights.pop("lm_head.weight")[:2]
    hf_files.write_tensors(hf, weights)
    run = imported(mbridge, hf)
    hf_files.assert_same_bits(exported(mbridge, run), hf)
    expected = body(input_ids=hf_files.TOKENS).last_hidden_state[:, -1] @ weights["score.weight"].float().T
    hf_files.assert_same_logits(hf_files.native_logits(mbridge, run, tmp_path), expected.detach())


def test_megatron_gets_ms_swifts_names_and_settings(mbridge, hf_model):
    hf = classifiers.save(hf_model(tie_word_embeddings=True))
    folder = imported(mbridge, hf) / "iter_0000001"
    head = {"output_layer.weight": torch.empty(3, 48)}
    dcp.load(head, checkpoint_id=folder, no_dist=True)
    assert torch.equal(head["output_layer.weight"], hf_files.tensors(hf)["score.weight"])
    settings = yaml.safe_load((folder / "run_config.yaml").read_text())["model"]
    assert (settings["task_type"], settings["num_labels"]) == ("seq_cls", 3)
    assert not settings["share_embeddings_and_output_weights"]


@pytest.mark.parametrize("recorded_in", ["run_config", "swift_arguments"])
def test_a_run_without_a_config_exports_as_a_classifier(mbridge, hf_model, recorded_in):
    base = hf_model(tie_word_embeddings=True, pad_token_id=0)
    hf = classifiers.save(base)
    folder = imported(mbridge, hf) / "iter_0000001"
    shutil.rmtree(folder / "huggingface")
    (folder / "mbridge.json").unlink()
    flags = []
    if recorded_in == "swift_arguments":
        (folder / "run_config.yaml").unlink()
        arguments = Namespace(task_type="seq_cls", num_labels=3, problem_type="regression", torch_dtype="float32")
        torch.save({"args": arguments}, folder / "common.pt")
        flags = ["--hf-model", base]
    back = exported(mbridge, folder.parent, *flags)
    hf_files.assert_same_bits(back, hf)
    assert hf_files.config(back)["architectures"] == ["LlamaForSequenceClassification"]
    assert hf_files.config(back).get("problem_type") == ("regression" if flags else None)
    row = hf_files.TOKENS[:1]
    hf_files.assert_same_logits(*(classifiers.scores(classifiers.load(each), row) for each in (back, hf)))


@pytest.mark.parametrize("layout", ["fused", "swift"])
@pytest.mark.parametrize("base_has_head", [False, True])
def test_an_adapter_brings_its_head(mbridge, hf_model, tmp_path, base_has_head, layout):
    base = hf_model(dtype=torch.float32, tie_word_embeddings=True, pad_token_id=0)
    base = classifiers.save(base) if base_has_head else base
    adapter = tmp_path / "adapter"
    expected = classifiers.scores(classifiers.save_adapter(classifiers.with_new_head(base, 3), adapter))
    run = Jobs(mbridge, base)
    megatron = run("import", adapter, "--adapter-layout", layout)
    back = run("export", megatron)
    assert peft_files.config(back)["task_type"] == "SEQ_CLS"
    hf_files.assert_same_bits(back, adapter)
    loaded = peft_files.attach(classifiers.with_new_head(base, 3), back)
    hf_files.assert_same_logits(classifiers.scores(loaded), expected)
    for each in (adapter, megatron):
        hf_files.assert_same_logits(classifiers.scores(classifiers.load(run("merge-lora", each))), expected)
    hf_files.assert_same_logits(hf_files.native_logits(mbridge, base, tmp_path, "--adapter", adapter), expected)
    if layout == "swift":
        arguments = json.loads((megatron / "args.json").read_text())
        assert (arguments["task_type"], arguments["modules_to_save"]) == ("seq_cls", ["output_layer"])


def test_a_quantised_base_keeps_its_format_and_its_new_head_stays_plain(mbridge, hf_model, tmp_path):
    hf, adapter, fp8 = hf_model(), tmp_path / "adapter", tmp_path / "fp8"
    mbridge("quantize", "--hf-model", hf, "--format", "fp8", "--output", fp8)
    classifiers.save_adapter(classifiers.with_new_head(hf, 3), adapter)
    merged = Jobs(mbridge, fp8)("merge-lora", adapter, "--quantize", "source")
    head = peft_files.tensors(adapter)["base_model.model.score.weight"]
    assert torch.equal(hf_files.tensors(merged)["score.weight"], head.bfloat16())
    assert hf_files.tensors(merged).keys() ^ hf_files.tensors(fp8).keys() == {"score.weight", "lm_head.weight"}
    assert "score" in hf_files.config(merged)["quantization_config"]["modules_to_not_convert"]


def test_what_is_refused(mbridge, hf_model, tmp_path):
    base = hf_model()
    hf = classifiers.save(base)
    mbridge.refuses("generate", "--model", hf, "--prompt", "w1", naming="sequence classifier")
    words = ["import", "--hf-model", hf, "--megatron-path", tmp_path / "out"]
    mbridge.refuses(*words, "--megatron-args", naming="sequence classifier")

    classifiers.save_adapter(classifiers.with_new_head(base, 2), tmp_path / "adapter")
    Jobs(mbridge, hf).refuses("merge-lora", tmp_path / "adapter", naming=["score.weight", "[2, 48]"])

    tokens = tmp_path / "tokens.safetensors"
    save_file({"input_ids": torch.tensor([[5, 6, 7]]), "attention_mask": torch.tensor([[1, 1, 0]])}, tokens)
    mbridge.refuses("logits", "--model", hf, "--tokens", tokens, "--output", tmp_path / "out", naming="pad_token_id")

    hf_files.edit_config(hf, id2label={"0": "only"})
    mbridge.refuses(*words, naming=["score.weight", "[3, 48]"])
