"""An export's config says what the run computed, or the export is refused."""

import argparse
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import yaml

import hf_files
import models

# What Megatron-LM 0.12 saves for models.BASE as a Llama.
ARGUMENTS = {
    "num_layers": 2,
    "hidden_size": 48,
    "ffn_hidden_size": 80,
    "num_attention_heads": 8,
    "group_query_attention": True,
    "num_query_groups": 2,
    "kv_channels": 6,
    "max_position_embeddings": 128,
    "seq_length": 64,
    "position_embedding_type": "rope",
    "rotary_base": 10000,
    "normalization": "RMSNorm",
    "norm_epsilon": 1e-6,
    "swiglu": True,
    "add_bias_linear": False,
    "untie_embeddings_and_output_weights": True,
    "make_vocab_size_divisible_by": 29,  # 203 rows are 7 x 29
    "tensor_model_parallel_size": 1,
    "tokenizer_type": "HuggingFaceTokenizer",
    "vocab_size": None,
}
SWIFT = {"torch_dtype": "bfloat16", "model_type": "llama", "model": "team/base", "tensor_model_parallel_size": 1}


@pytest.fixture
def bare_run(hf_model, family_checks):
    """A run with nothing of ours in it. It is described by `arguments`, or else by its run_config.yaml."""

    def make(arguments=None, model_type="llama", **changes):
        run = family_checks.imported(hf_model(model_type, **changes))[0]
        shutil.rmtree(run / "iter_0000001/huggingface")
        (run / "iter_0000001/mbridge.json").unlink()
        if arguments is not None:
            (run / "iter_0000001/run_config.yaml").unlink()
            torch.save({"args": argparse.Namespace(**arguments)}, run / "iter_0000001/common.pt")
        return run

    return make


@pytest.fixture
def refuses(mbridge, tmp_path):
    def check(run, naming, *options):
        mbridge.refuses("export", "--megatron-path", run, "--hf-path", tmp_path / "out", *options, naming=naming)

    return check


@pytest.mark.parametrize(
    ("changes", "naming"),
    [
        ({"apply_layernorm_1p": True}, "layernorm_zero_centered_gamma"),
        ({"rotary_interleaved": True}, "rotary_interleaved"),
        ({"rotary_percent": 0.5}, "rotary_percent"),
        ({"qk_l2_norm": True}, "qk_l2_norm"),
        ({"softmax_scale": 0.1}, "softmax_scale"),
        ({"no_rope_freq": 2}, "no_rope_freq"),
        ({"swiglu": False, "quick_geglu": True}, "activation_func"),
        ({"apply_residual_connection_post_layernorm": True}, "apply_residual_connection_post_layernorm"),
        ({"rotary_base": None}, "--set rotary_base="),
        ({"rotary_seq_len_interpolation_factor": 2}, "--set seq_len_interpolation_factor="),
        ({"spec": ["my.layers", "spec"]}, "--set custom_code="),
        ({"use_legacy_models": True, "rotary_base": 500000}, "--set rotary_base="),
        ({"use_legacy_models": True, "use_rope_scaling": True}, "--set rope_scaling="),
        ({"hybrid_attention_ratio": 0.1}, "--set hybrid_layer_pattern="),
        ({"mup_output_mult": 0.5}, "mup_output_mult"),
        ({"ffn_hidden_size": 96}, "linear_fc1.weight"),
        ({"untie_embeddings_and_output_weights": False}, "output_layer.weight"),
    ],
)
def test_settings_that_transformers_would_not_follow_or_that_are_open(bare_run, refuses, changes, naming):
    refuses(bare_run(ARGUMENTS | changes), naming)


def test_a_reference_that_contradicts_the_run_is_refused_until_the_run_is_overruled(
    bare_run, refuses, family_checks, tmp_path
):
    run = bare_run(ARGUMENTS | {"rotary_base": 500000})
    refuses(run, ["rotary_base is 500000", "--set rotary_base=10000"], "--hf-model", tmp_path / "hf")
    back = family_checks.exported(run, "--hf-model", tmp_path / "hf", "--set", "rotary_base=10000")
    hf_files.assert_same_bits(back, tmp_path / "hf")


@pytest.mark.parametrize(
    ("changes", "rows"),
    [
        ({}, 203),
        ({"vocab_size": 100}, 203),  # this tokenizer ignores the argument
        ({"tokenizer_type": "NullTokenizer", "vocab_size": 189}, 190),
        ({"tokenizer_type": "NullTokenizer", "vocab_size": 190, "null_tokenizer_eod_id": None}, 190),
    ],
)
def test_only_rows_known_to_be_padding_are_cut(bare_run, family_checks, tmp_path, changes, rows):
    back = family_checks.exported(bare_run(ARGUMENTS | changes))
    assert hf_files.config(back)["vocab_size"] == rows
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        assert torch.equal(hf_files.tensors(back)[name], hf_files.tensors(tmp_path / "hf")[name][:rows])


@pytest.mark.parametrize(("tokens", "rows"), [(190, 190), (100, 203)])
def test_an_attached_tokenizer_gives_the_ids_and_explains_padding(bare_run, family_checks, tmp_path, tokens, rows):
    import transformers

    models.write_tokenizer(tmp_path / "tokenizer", tokens)
    back = family_checks.exported(bare_run(ARGUMENTS), "--tokenizer", tmp_path / "tokenizer")
    expected = {"vocab_size": rows, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    assert expected.items() <= hf_files.config(back).items()
    assert transformers.AutoTokenizer.from_pretrained(back)("w0 w5").input_ids == [3, 8]


def test_a_missing_tokenizer_is_reported_and_no_ids_are_invented(bare_run, mbridge, tmp_path):
    result = mbridge("export", "--megatron-path", bare_run(ARGUMENTS), "--hf-path", tmp_path / "out")
    assert "no tokenizer" in result.stderr
    assert "eos_token_id" in result.stderr
    assert hf_files.load(tmp_path / "out").config.eos_token_id is None


@pytest.mark.parametrize(
    ("changes", "naming"),
    [
        ({"use_rope_scaling": True, "rope_scaling_factor": 32}, "rope_scaling_factor"),
        ({"spec": ["my.layers", "spec"]}, "--set custom_code="),
        (SWIFT | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
    ],
)
def test_a_reference_settles_nothing_with_a_value_that_the_run_cannot_have_used(
    bare_run, refuses, tmp_path, changes, naming
):
    refuses(bare_run(ARGUMENTS | changes), naming, "--hf-model", tmp_path / "hf")


def test_a_reference_settles_an_open_setting_with_a_value_that_the_run_can_have_used(bare_run, family_checks, tmp_path):
    run = bare_run(ARGUMENTS | {"rotary_seq_len_interpolation_factor": 2})
    hf_files.assert_same_bits(family_checks.exported(run, "--hf-model", tmp_path / "hf"), tmp_path / "hf")


@pytest.mark.parametrize("arguments", [SWIFT, ARGUMENTS | {"vocab_size": 203}], ids=["not-a-multiple", "claimed"])
def test_tokens_added_to_a_base_model_are_not_taken_for_padding(bare_run, refuses, tmp_path, arguments):
    run = bare_run(arguments)
    hf_files.edit_config(tmp_path / "hf", vocab_size=200)
    refuses(run, "may be real", "--hf-model", tmp_path / "hf")


def test_a_mistyped_statement_is_not_taken_for_true(bare_run, mbridge, tmp_path):
    words = ["export", "--megatron-path", bare_run(), "--hf-path", tmp_path / "out", "--set", "rope_scaling=flase"]
    mbridge.refuses(*words, naming="wrong type", status=2)


def test_real_rows_are_never_cut(bare_run, refuses, tmp_path):
    run, reference = bare_run(ARGUMENTS), tmp_path / "hf"
    models.write_tokenizer(tmp_path / "large", 300)
    refuses(run, "300 tokens", "--tokenizer", tmp_path / "large")
    hf_files.edit_config(reference, vocab_size=100)
    refuses(run, "--set vocab_size=100", "--hf-model", reference)
    hf_files.edit_config(reference, vocab_size=190)
    models.write_tokenizer(reference, 195)
    refuses(run, "real rows would be cut", "--hf-model", reference)
    hf_files.edit_config(reference, vocab_size=300)
    refuses(run, "word_embeddings", "--hf-model", reference)


def test_ms_swift_3_saves_the_architecture_with_hugging_faces_rope(bare_run, family_checks, tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    run = bare_run(ARGUMENTS | SWIFT | {"rope_scaling": rope}, rope_parameters=rope | {"rope_theta": 1e4})
    hf_files.assert_same_logits(hf_files.logits(family_checks.exported(run)), hf_files.logits(tmp_path / "hf"))


def test_ms_swift_4_saves_none_and_needs_its_base_model(bare_run, refuses, family_checks, tmp_path):
    run = bare_run(SWIFT | {"rope_scaling": None, "mtp_num_layers": None})
    refuses(run, ["--hf-model", "team/base"])
    hf_files.assert_same_bits(family_checks.exported(run, "--hf-model", tmp_path / "hf"), tmp_path / "hf")


def edit_run_config(run, edit):
    path = run / "iter_0000001/run_config.yaml"
    path.write_text(yaml.safe_dump({"model": edit(yaml.safe_load(path.read_text())["model"])}))


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model | {"_target_": "megatron.bridge.models.llama.llama_provider.LlamaModelProvider"},
        lambda model: {"_builder_": "a.GPTModelBuilder", "transformer": model},
    ],
    ids=["bridge-0.2", "builder"],
)
def test_other_schemas_of_run_config(bare_run, family_checks, tmp_path, edit):
    run = bare_run()
    edit_run_config(run, edit)
    hf_files.assert_same_logits(hf_files.logits(family_checks.exported(run)), hf_files.logits(tmp_path / "hf"))


@pytest.mark.parametrize(
    "custom",
    [
        {"_target_": "megatron.bridge.models.gemma.GemmaModelProvider"},
        {"_target_": "lab.GPTModelProviderWithSoftcap"},
        {"_target_": "lab.LlamaSoftcapProvider"},
        {"transformer_layer_spec": {"_target_": "lab.softcapped_spec"}},
    ],
)
def test_custom_code_is_not_taken_on_trust(bare_run, refuses, family_checks, tmp_path, custom):
    run = bare_run()
    edit_run_config(run, lambda model: model | custom)
    refuses(run, "--set custom_code=")
    refuses(run, "--set custom_code=", "--hf-model", tmp_path / "hf")
    assert hf_files.config(family_checks.exported(run, "--set", "custom_code=false"))["model_type"] == "llama"


def test_the_architecture_can_be_named_where_two_fit(bare_run, family_checks, refuses):
    run = bare_run()
    config = hf_files.config(family_checks.exported(run, "--model-type", "mistral"))
    assert (config["model_type"], config["sliding_window"]) == ("mistral", None)
    refuses(run, "qk_layernorm", "--model-type", "qwen3")


VERSION_4 = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.")
tokens = torch.load(sys.argv[1])
for folder in sys.argv[2:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    torch.save(model(tokens).logits.detach(), folder + "/logits.pt")
"""


def test_transformers_4_reads_an_inferred_config_as_5_does(bare_run, mbridge, tmp_path):
    site = os.environ.get("MBRIDGE_TRANSFORMERS_4")
    if not site:
        pytest.skip("MBRIDGE_TRANSFORMERS_4 does not name a folder with transformers 4")
    llama3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    llama3["original_max_position_embeddings"] = 8192
    variants = {
        "llama": {"rope_parameters": llama3, "max_position_embeddings": 65536, "tie_word_embeddings": True},
        "mistral": {},
        "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
        "qwen3": {"rope_parameters": models.YARN},
        "qwen3_moe": {"mlp_only_layers": [0]},
        "deepseek_v3": {},
        "gpt_oss": {},
    }
    expected = {}
    for model_type, changes in variants.items():
        mbridge("export", "--megatron-path", bare_run(None, model_type, **changes), "--hf-path", tmp_path / model_type)
        expected[model_type] = hf_files.logits(tmp_path / "hf")
    torch.save(hf_files.TOKENS, tmp_path / "tokens.pt")
    command = [sys.executable, "-c", VERSION_4, "tokens.pt", *variants]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": site}, check=True)
    for model_type, logits in expected.items():
        hf_files.assert_same_logits(torch.load(tmp_path / model_type / "logits.pt"), logits)


def test_the_provenance_names_source_version_plugin_and_options(hf_model, mbridge, tmp_path):
    mbridge("import", "--hf-model", hf_model("qwen2"), "--megatron-path", tmp_path / "run")
    mbridge("export", "--megatron-path", tmp_path / "run", "--hf-path", tmp_path / "out", "--torch-dtype", "fp16")
    record = json.loads((tmp_path / "out/mbridge.json").read_text())
    assert record["mbridge_version"] in mbridge("--version").stdout
    assert record["source"]["name"] == str(tmp_path / "run")
    assert record["source"]["origin"]["name"] == str(tmp_path / "hf")
    assert (record["plugin"]["name"], record["options"]["torch_dtype"]) == ("llama", "float16")
