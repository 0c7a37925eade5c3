"""Each format is written as one named reference would write it, and its loader reads the files."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import references
import torch
import transformers
from references import E2M1, E4M3, FAMILIES, MXFP4_BLOCKS, WHOLE_BLOCKS, is_expert_matrix, is_projection

import hf_files
import synthetic

FUSED_BY_SERVERS = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q_a_proj", "kv_a_proj_with_mqa")]
WEIGHT = "model.layers.1.mlp.down_proj.weight"


def nvfp4(name, weights):
    module, projection, _ = name.rsplit(".", 2)
    group = next((group for group in FUSED_BY_SERVERS if projection in group), [projection])
    members = [weights[key] for each in group if (key := f"{module}.{each}.weight") in weights]
    peak = max(member.abs().max() for member in members)
    return references.ct_encode(weights[name], "NVFP4A16", "nvfp4-pack-quantized", peak=peak)


def mx(element, codes_suffix, scales_suffix):
    def encode(name, weights):
        codes, scales, exact = references.ao_mx(weights[name], element)
        return {codes_suffix: codes, scales_suffix: scales}, exact

    return encode


ENCODERS = {
    "fp8": lambda name, weights: references.block_fp8(weights[name]),
    "mxfp8": mx(E4M3, "", "_scale_inv"),
    "mxfp8-ct": mx(E4M3, "", "_scale"),
    "mxfp4": mx(E2M1, "_packed", "_scale"),
    "nvfp4": nvfp4,
}


def encoded(folder, format, chosen=is_projection):
    """The tensors that the reference stores, and the values that they stand for."""
    weights, stored, exact = hf_files.tensors(folder), {}, {}
    for name, weight in weights.items():
        parts, exact[name] = ENCODERS[format](name, weights) if chosen(name) else ({"": weight}, weight)
        stored |= {name + suffix: part for suffix, part in parts.items()}
    return stored, exact


@pytest.fixture
def quantize(mbridge, tmp_path):
    def run(source, format, *flags, name="out"):
        run.result = mbridge("quantize", "--hf-model", source, "--format", format, "--output", tmp_path / name, *flags)
        return tmp_path / name

    return run


@pytest.mark.parametrize("format", ENCODERS)
@pytest.mark.parametrize("family", FAMILIES)
def test_codes_and_scales_are_the_references(family, format, hf_model, quantize):
    source = hf_model(family, **FAMILIES[family])
    hf_files.assert_same_bits(quantize(source, format, "--test-convert-precision"), encoded(source, format)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_other_dtypes_are_not_rounded_to_bf16_first(dtype, hf_model, quantize):
    source = hf_model(dtype=dtype, **FAMILIES["llama"])
    hf_files.assert_same_bits(quantize(source, "fp8"), encoded(source, "fp8")[0])


@pytest.mark.parametrize("format", ENCODERS)
def test_export_quantises_in_the_same_pass(format, mbridge, hf_model, tmp_path):
    source = hf_model("qwen3_moe", **FAMILIES["qwen3_moe"])
    mbridge("import", "--hf-model", source, "--megatron-path", tmp_path / "megatron")
    mbridge("export", "--megatron-path", tmp_path / "megatron", "--hf-path", tmp_path / "out", "--quantize", format)
    hf_files.assert_same_bits(tmp_path / "out", encoded(source, format)[0])


def test_fused_experts_stay_fused_only_where_the_format_has_that_form(hf_model, quantize):
    fused = hf_model("qwen3_moe", name="fused", fused=True, **FAMILIES["qwen3_moe"])
    apart = hf_model("qwen3_moe", **FAMILIES["qwen3_moe"])
    hf_files.assert_same_bits(quantize(fused, "fp8"), encoded(fused, "fp8")[0])
    hf_files.assert_same_bits(quantize(fused, "nvfp4", name="nvfp4"), encoded(apart, "nvfp4")[0])


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not (report["missing_keys"] or report["mismatched_keys"] or report["unexpected_keys"]), report
    return model


def assert_loads_as(folder, exact, source):
    hf_files.write_tensors(source, {name: tensor.bfloat16() for name, tensor in exact.items()})
    model = loaded(folder)
    for module in model.modules():
        module.quantization_enabled = False  # compressed-tensors would also round the activations
    assert torch.equal(hf_files.logits(model), hf_files.logits(loaded(source)))


@pytest.mark.parametrize(
    ("family", "format"),
    [*(("llama", format) for format in ENCODERS), *(("qwen3_moe", format) for format in ("fp8", "mxfp8", "mxfp4"))],
)
def test_transformers_loads_the_files(family, format, hf_model, quantize):
    experts = {"moe_intermediate_size": 128} if family == "qwen3_moe" else {}
    source = hf_model(family, tie_word_embeddings=family == "llama", **WHOLE_BLOCKS, **experts)
    assert_loads_as(quantize(source, format), encoded(source, format)[1], source)


def test_transposed_experts_get_their_own_mxfp4_layout(mbridge, hf_model, quantize, tmp_path):
    source = hf_model("gpt_oss", **MXFP4_BLOCKS.sizes)
    direct = quantize(source, "mxfp4")
    mbridge("import", "--hf-model", source, "--megatron-path", tmp_path / "megatron")
    expected = shutil.copytree(source, tmp_path / "expected")
    exact = MXFP4_BLOCKS.apply(expected, is_expert_matrix)
    hf_files.assert_same_bits(direct, expected)
    hf_files.assert_same_bits(quantize(tmp_path / "megatron", "mxfp4", name="exported"), expected)
    assert_loads_as(direct, exact, source)


def test_transposed_experts_stay_plain_in_other_formats(hf_model, quantize):
    source = hf_model("gpt_oss", **MXFP4_BLOCKS.sizes)
    output = quantize(source, "fp8")
    hf_files.assert_same_bits(output, encoded(source, "fp8", lambda name: name.endswith("_proj.weight"))[0])
    assert "model.layers.0.mlp.experts" in hf_files.config(output)["quantization_config"]["modules_to_not_convert"]
    assert "only as mxfp4" in quantize.result.stderr


def test_tensors_that_do_not_divide_stay_plain_and_the_config_says_so(hf_model, quantize):
    source = hf_model(**FAMILIES["llama"] | {"intermediate_size": 72})
    output = quantize(source, "mxfp4")
    stored, exact = encoded(source, "mxfp4", lambda name: is_projection(name) and "down_proj" not in name)
    hf_files.assert_same_bits(output, stored)
    assert "down_proj" in quantize.result.stderr
    assert_loads_as(output, exact, source)


def test_experts_are_quantised_all_or_none(hf_model, quantize):
    source = hf_model("qwen3_moe", **FAMILIES["qwen3_moe"] | {"moe_intermediate_size": 40})
    expected, _ = encoded(source, "mxfp8", lambda name: is_projection(name) and "experts" not in name)
    hf_files.assert_same_bits(quantize(source, "mxfp8"), expected)


@pytest.mark.parametrize("format", ENCODERS)
def test_zeros_and_tiny_weights_decode_to_finite_values(format, hf_model, quantize):
    source = hf_model(**FAMILIES["llama"])
    weights = hf_files.tensors(source)
    tiny = WEIGHT.replace("1", "0")
    weights[WEIGHT].zero_()
    weights[tiny] *= 1e-38
    hf_files.write_tensors(source, weights)
    back = hf_files.tensors(quantize(quantize(source, format), "bf16", name="back"))
    assert not back[WEIGHT].any()
    assert back[tiny].abs().max() <= 2 * weights[tiny].abs().max()


def test_the_reported_error_is_the_real_one(hf_model, quantize):
    source = hf_model(**FAMILIES["llama"])
    weights, (_, exact) = hf_files.tensors(source), encoded(source, "nvfp4")
    names = list(filter(is_projection, weights))

    def error(*chosen):
        values, decoded = (torch.cat([each[name].double().flatten() for name in chosen]) for each in (weights, exact))
        return float((values - decoded).norm() / values.norm())

    quantize(source, "nvfp4", "--json")
    report = json.loads(quantize.result.stdout)["quantisation"]
    assert (report["tensors"], report["share_measured"]) == (len(names), 1)
    assert report["relative_error"] == pytest.approx(error(*names), rel=1e-3)
    worst = [each["relative_error"] for each in report["worst"]]
    assert worst == pytest.approx(sorted(map(error, names), reverse=True)[:5], rel=5e-3)  # the reference ends in BF16
    assert worst == pytest.approx([error(each["name"]) for each in report["worst"]], rel=5e-3)
    quantize(source, "nvfp4", name="text")
    assert report["worst"][0]["name"] in quantize.result.stdout


@pytest.fixture
def larger_than_a_window(hf_model):
    return hf_model(hidden_size=736, intermediate_size=2144, head_dim=32)


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "nvfp4"])
def test_threads_and_shards_do_not_change_the_tensors(format, larger_than_a_window, quantize):
    expected, _ = encoded(larger_than_a_window, format)
    hf_files.assert_same_bits(quantize(larger_than_a_window, format, "--threads", 1), expected)
    sharded = quantize(larger_than_a_window, format, "--threads", 64, "--max-shard-size", "1MB", name="sharded")
    hf_files.assert_same_bits(sharded, expected)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_ranks_write_the_same_bytes(mbridge, larger_than_a_window, quantize, tmp_path):
    command = mbridge.command("quantize", "--hf-model", larger_than_a_window, "--format", "nvfp4", "--output")
    launch = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", "3"]
    launch += ["--mca", "btl", "self,vader", *command, tmp_path / "ranks"]
    result = subprocess.run(launch, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "that this process wrote" in result.stdout
    hf_files.assert_same_bits(tmp_path / "ranks", quantize(larger_than_a_window, "nvfp4"))


def test_a_killed_job_resumes_to_the_same_bytes(mbridge, quantize, tmp_path):
    source = synthetic.write_model(tmp_path / "hf", synthetic.DENSE | {"vocab_size": 256, "num_hidden_layers": 6})
    words = ("quantize", "--hf-model", source, "--format", "nvfp4", "--output", tmp_path / "resumed")
    with subprocess.Popen(mbridge.command(*words, "--threads", 1), stderr=subprocess.DEVNULL) as process:
        while not list(tmp_path.glob(".resumed.partial/*/finished/*")):
            assert process.poll() is None
        process.kill()
    report = mbridge.json(*words)
    assert report["resumed_bytes"] > 0 and report["quantisation"]["share_measured"] < 1
    hf_files.assert_same_bits(tmp_path / "resumed", quantize(source, "nvfp4"))


def test_prediction_layers_are_quantised_but_for_their_joining_projection(quantize):
    source = Path(__file__).parents[1] / "golden/deepseek_v3_mtp/hf"
    assert any("eh_proj" in name for name in hf_files.tensors(source))
    expected, _ = encoded(source, "fp8", lambda name: is_projection(name) and "eh_proj" not in name)
    hf_files.assert_same_bits(quantize(source, "fp8"), expected)


def test_files_that_transformers_would_misread_come_with_a_warning(hf_model, quantize):
    source = hf_model("qwen3_moe", **FAMILIES["qwen3_moe"])
    for format, warned in {"fp8": True, "nvfp4": True, "mxfp4": False}.items():
        quantize(source, format, name=format)
        assert ("misreads" in quantize.result.stderr) == warned


@pytest.mark.parametrize(("format", "value"), [("fp8", "nan"), ("mxfp4", "inf"), ("nvfp4", "-inf")])
def test_weights_that_are_not_finite_are_refused(format, value, mbridge, hf_model, tmp_path):
    source = hf_model(**FAMILIES["llama"])
    weights = hf_files.tensors(source)
    weights[WEIGHT][-1, -1] = float(value)
    hf_files.write_tensors(source, weights)
    command = ("quantize", "--hf-model", source, "--format", format, "--output", tmp_path / "out")
    mbridge(*command, "--dry-run")  # which reads no weights
    mbridge.refuses(*command, naming=WEIGHT)
    assert list(tmp_path.iterdir()) == [source]


def test_requests_that_cannot_be_met_are_refused(mbridge, hf_model, tmp_path):
    source, output = hf_model(), tmp_path / "out"
    mbridge.refuses("quantize", "--hf-model", source, "--format", "mxfp4", "--output", output, naming="multiple of 32")
    mbridge.refuses("quantize", "--hf-model", source, "--output", output, naming="--format", status=2)
    importing = ("import", "--hf-model", source, "--megatron-path", output)
    mbridge.refuses(*importing, "--quantize", "fp8", naming="--quantize", status=2)
    assert list(tmp_path.iterdir()) == [source]
