"""`mbridge plugins check` passes right plugins, and names the fault of wrong ones."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hf_files

ROOT = Path(__file__).parents[2]
CHECKS = ["abi", "coverage", "round_trip", "gradients", "layouts"]


@pytest.fixture
def library(mbridge):
    def find(name):
        build = mbridge.path.parents[1]
        shipped = build / f"lib/mbridge/plugins/{name}.so"
        return shipped if shipped.exists() else build / f"test-plugins/{name}/{name}.so"

    return find


@pytest.fixture
def check(mbridge, library, tmp_path):
    """Gives the findings by name, with those of single layouts among them."""

    def run(plugin, model, fault="", *options):
        scratch = tmp_path / "scratch"
        scratch.mkdir(exist_ok=True)
        environment = os.environ | {"FAULT": fault, "TMPDIR": str(scratch)}
        words = ["plugins", "check", library(plugin), "--hf-model", model, "--json", *options]
        result = mbridge.attempt(*words, env=environment)
        report = json.loads(result.stdout)
        assert [each["name"] for each in report["checks"]] == CHECKS
        assert report["passed"] == all(each["status"] != "failed" for each in report["checks"])
        assert result.returncode == (0 if report["passed"] else 1)
        assert not list(scratch.iterdir())
        return {each["name"]: each for each in report["checks"] + report["checks"][-1].get("parts", [])}

    return run


@pytest.fixture
def config(tmp_path):
    """A folder with nothing but a config."""

    def write(**changes):
        values = json.loads((ROOT / "sdk/template/tiny/config.json").read_text())
        values |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "rms_norm_eps": 1e-4} | changes
        (tmp_path / "tiny").mkdir(exist_ok=True)
        (tmp_path / "tiny/config.json").write_text(json.dumps(values))
        return tmp_path / "tiny"

    return write


def having(status, findings):
    return [name for name, finding in findings.items() if finding["status"] == status]


def test_a_model_with_weights_and_experts_passes_every_check(check, hf_model):
    findings = check("qwen3", hf_model("qwen3_moe"))
    assert having("passed", findings) == [*CHECKS, "TP=2", "PP=2", "EP=2", "CP=2"]
    assert "stored tensors" in findings["round_trip"]["detail"]
    assert "too near zero" not in findings["gradients"]["detail"]


def test_the_report_has_a_line_for_each_check_and_says_what_is_not_proven(mbridge, library, config):
    result = mbridge("plugins", "check", library("wrong"), "--hf-model", config())
    assert [line.split()[:2] for line in result.stdout.splitlines()[:5]] == [[name, "passed"] for name in CHECKS]
    assert "random tensors" in result.stdout
    assert "transformers" in result.stdout
    assert "compare_plugin.py" in result.stdout
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("fault", "failing", "naming"),
    [
        ("overlap", ["coverage"], "linear_fc1.weight twice"),
        ("rare-form", ["coverage"], "with the form scaled"),
        ("crash", ["coverage"], "Segmentation fault"),
        ("exit", ["coverage"], "ended the process"),
        ("one-way", ["round_trip"], "rotary_base is 5000"),
        ("own-setting", ["round_trip"], "'rms_norm' at 'model.layers.0.' changes"),
        ("only-one-layer", ["round_trip"], "extra.weight"),
        ("unused", ["gradients", "layouts", "TP=2", "PP=2", "EP=2", "CP=2"], "does not use"),
        ("split", ["layouts", "TP=2"], "Split"),
    ],
)
def test_a_wrong_plugin_fails_the_check_that_is_for_its_fault(check, config, fault, failing, naming):
    findings = check("wrong", config(mlp_norm_eps=0.01), fault)
    assert having("failed", findings) == failing
    assert any(naming in findings[name]["detail"] for name in failing), findings


def test_a_right_op_of_a_plugins_own_passes(check, config):
    assert having("passed", check("wrong_op", config())) == [*CHECKS, "TP=2", "PP=2", "CP=2"]


@pytest.mark.parametrize(
    ("fault", "naming"),
    [
        ("five-percent", "model: decoder.layers.1.in.weight by 5%"),
        ("late-token", "model: decoder.layers.1.in.weight"),
        ("no-gradient", "model: decoder.layers.1.gain by 100%"),
        ("one-head", "model: decoder.layers.1.gain"),
        ("overwrites", "model: decoder.layers.1.gain"),
        ("nan", "not finite"),
        ("throws", "no backward pass yet"),
    ],
)
def test_a_wrong_gradient_is_found_and_the_parameter_nearest_to_it_is_named_first(check, config, fault, naming):
    gradients = check("wrong_op", config(), fault)["gradients"]
    assert gradients["status"] == "failed"
    assert naming in gradients["detail"]


def test_an_op_that_depends_on_which_heads_a_rank_has_fails_the_layouts_that_share_heads(check, config):
    assert having("failed", check("wrong_op", config(), "head-number")) == ["layouts", "TP=2", "CP=2"]


def test_weights_show_a_tensor_that_the_plugin_misnames_or_forgets(check, hf_model):
    hf = hf_model("llama")
    assert "upper.weight" in check("wrong", hf, "misnamed")["coverage"]["detail"]
    hf_files.write_tensors(hf, hf_files.tensors(hf) | {"model.forgotten.weight": torch.ones(3)})
    findings = check("wrong", hf)
    assert having("failed", findings) == ["coverage"]
    assert "model.forgotten.weight" in findings["coverage"]["detail"]


@pytest.mark.parametrize(("fault", "naming"), [("abi", "ABI 2"), ("declines", "declines"), ("no-callback", "callback")])
def test_nothing_else_is_checked_of_a_plugin_that_does_not_load(check, config, fault, naming):
    findings = check("faulty", config(), fault)
    assert naming in findings["abi"]["detail"]
    assert having("skipped", findings) == CHECKS[1:]


def test_an_installed_plugin_is_not_checked_in_the_place_of_the_one_named(check, config):
    findings = check("example", config())
    assert having("failed", findings) == ["coverage"]
    assert "this plugin handles arcee" in findings["coverage"]["detail"]


def test_a_conversion_only_plugin_skips_the_last_two_checks(check, config):
    findings = check("wrong", config(), "conversion-only")
    assert having("passed", findings) == CHECKS[:3]
    assert all("conversion-only" in findings[name]["detail"] for name in CHECKS[3:])


def test_layouts_that_the_model_does_not_divide_into_are_skipped_with_the_reason(check, config):
    findings = check("wrong", config(num_attention_heads=3, num_key_value_heads=3))
    assert having("skipped", findings) == ["TP=2", "EP=2", "CP=2"]
    assert findings["PP=2"]["status"] == "passed"
    assert "experts" in findings["EP=2"]["detail"]
    assert "3 heads" in findings["CP=2"]["detail"]


def test_weights_are_not_drawn_for_a_large_config(check, config):
    findings = check("wrong", config(vocab_size=10_000_000))
    assert having("skipped", findings) == CHECKS[2:]
    assert "960 million" in findings["round_trip"]["detail"]


def test_damaged_weights_are_not_replaced_by_random_ones(check, config):
    (config() / "model.safetensors").write_bytes(b"half a file")
    assert "model.safetensors" in check("wrong", config())["coverage"]["detail"]


def test_what_a_plugin_prints_stays_out_of_the_report(check, config):
    assert having("failed", check("wrong", config(), "prints")) == []


def test_wrong_arguments_are_named(mbridge, library, config, tmp_path):
    mbridge.refuses("plugins", "check", library("wrong"), "--hf-model", tmp_path, naming="config.json")
    mbridge.refuses("plugins", "check", library("wrong"), naming="--hf-model", status=2)
    for path, naming in [(tmp_path / "absent.so", "does not exist"), (library("wrong").parent, "is a folder")]:
        assert naming in mbridge.refuses("plugins", "check", path, "--hf-model", config(), naming="abi").stdout


def test_swapped_tensors_pass_the_checks_and_fail_the_comparison_with_transformers(mbridge, library, check, config):
    def compare(plugin, fault=""):
        script = mbridge.path.parents[1] / "share/mbridge/compare_plugin.py"
        words = [sys.executable, script, library(plugin), "--hf-model", config()]
        result = subprocess.run(words, capture_output=True, text=True, env=os.environ | {"FAULT": fault})
        return result.returncode, result.stdout + result.stderr

    assert having("failed", check("wrong", config(), "swapped")) == []
    status, text = compare("wrong", "swapped")
    assert (status, "DIFFER" in text) == (1, True), text
    status, text = compare("wrong")
    assert (status, "match" in text) == (0, True), text
