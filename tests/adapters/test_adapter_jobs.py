"""Adapter jobs behave as the other conversions do: the same bytes however they run, in bounded memory."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import random_adapter
import torch

import hf_files
import measure
import models
import peft_files
import synthetic
from peft_files import LINEAR, Jobs

SMALL = synthetic.DENSE | {"vocab_size": 1000, "num_hidden_layers": 2}  # 65 MB


@pytest.fixture
def roomy(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def contents(folder):
    return {path.relative_to(folder): hash(path.read_bytes()) for path in measure.files(folder)}


@pytest.mark.parametrize("dora", [False, True], ids=["lora", "dora"])
def test_threads_and_formats_change_no_bit(mbridge, roomy, dora):
    run = Jobs(mbridge, synthetic.write_model(roomy / "hf", SMALL))
    adapter = random_adapter.write(roomy / "adapter", SMALL, rank=100, dora=dora)
    merged = run("merge-lora", adapter, "--threads", 1)
    assert contents(run("merge-lora", adapter, "--threads", 37)) == contents(merged)
    mbridge(
        "verify", "--hf-model", merged, "--megatron-path", run("merge-lora", adapter, "--output-format", "megatron")
    )


@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")
def test_ranks_change_no_bit(mbridge, roomy):
    run = Jobs(mbridge, synthetic.write_model(roomy / "hf", SMALL))
    adapter = random_adapter.write(roomy / "adapter", SMALL)
    launch = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,vader", "--mca", "pml", "ob1"]
    for command in ("merge-lora", "import"):
        alone = run(command, adapter)
        words = mbridge.command(*run.words(command, adapter))
        subprocess.run([*launch, "--mca", "oob_tcp_if_include", "lo", "-n", "3", *words], check=True, timeout=60)
        assert contents(run.output) == contents(alone)


@pytest.mark.parametrize(("width", "experts"), [(2100, 2), (1024, 70)], ids=["wide", "many"])
def test_fused_experts_larger_than_a_tile(mbridge, roomy, width, experts):
    sizes = {"hidden_size": 64, "intermediate_size": width, "num_local_experts": experts, "num_hidden_layers": 1}
    config = synthetic.TRANSPOSED | sizes
    run = Jobs(mbridge, synthetic.write_model(roomy / "hf", config))
    adapter = random_adapter.write(roomy / "adapter", config, fused_experts=True)
    merged, base = (hf_files.tensors(each) for each in (run("merge-lora", adapter, "--torch-dtype", "fp32"), run.hf))
    factors = peft_files.tensors(adapter)
    for name, wrapper in (("gate_up_proj", "experts.base_layer"), ("down_proj", "experts")):
        a, b = (factors[f"base_model.model.model.layers.0.mlp.{wrapper}.lora_{side}.weight"].float() for side in "AB")
        delta = torch.einsum("eri,ore->eio", a.unflatten(0, (experts, 16)), b.unflatten(1, (16, experts)))
        name = f"model.layers.0.mlp.experts.{name}"
        torch.testing.assert_close(merged[name], base[name] + 2 * delta)
    hf_files.assert_same_bits(run("export", run("import", adapter)), adapter)


def test_an_adapter_on_384_experts_in_61_layers_fits_in_256_mib(mbridge, roomy):
    run = Jobs(mbridge, synthetic.write_model(roomy / "hf", synthetic.MANY_EXPERTS))
    source = random_adapter.write(roomy / "adapter", synthetic.MANY_EXPERTS, rank=4)
    for command in ("merge-lora", "import", "export"):
        assert measure.timed(mbridge.command(*run.words(command, source)), roomy / "nothing")[1] <= 256, command
        source = run.output if command == "import" else source


def test_work_is_resumed_only_for_the_same_adapter(mbridge, roomy):
    run = Jobs(mbridge, synthetic.write_model(roomy / "hf", SMALL))
    adapter = random_adapter.write(roomy / "adapter", SMALL)

    def stop_and_go_on(change):
        words = run.words("merge-lora", adapter, "--threads", 1)
        process = subprocess.Popen(mbridge.command(*words), stderr=subprocess.DEVNULL)
        while process.poll() is None and not any(roomy.glob(".*.partial/*/finished/*")):
            pass
        process.kill()
        if process.wait() == 0:
            pytest.skip("the merge ended before it could be stopped")
        change()
        resumed, output = mbridge.json(*words, "--overwrite")["resumed_bytes"], run.output
        assert contents(output) == contents(run("merge-lora", adapter))
        return resumed

    assert stop_and_go_on(lambda: None) > 0
    assert stop_and_go_on(lambda: peft_files.edit_config(adapter, alpha_pattern={"q_proj": 5})) == 0
    flipped = {name: -tensor if "lora_A" in name else tensor for name, tensor in peft_files.tensors(adapter).items()}
    assert stop_and_go_on(lambda: peft_files.write_tensors(adapter, flipped)) == 0


def decoded(weights, name):
    scales = weights[name + "_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
    return weights[name].float() * scales, scales


def test_a_megatron_adapter_on_an_fp8_base_becomes_a_merged_fp8_model(mbridge, hf_model, tmp_path):
    plain, fp8 = hf_model(hidden_size=256, intermediate_size=384, num_key_value_heads=4), tmp_path / "fp8"
    mbridge("quantize", "--hf-model", plain, "--format", "fp8", "--output", fp8)
    original = hf_files.tensors(fp8)
    names = [name for name in original if name + "_scale_inv" in original]
    hf_files.write_tensors(plain, hf_files.tensors(plain) | {n: decoded(original, n)[0].bfloat16() for n in names})
    model = peft_files.make(plain, tmp_path / "adapter", target_modules=["q_proj", "down_proj"])
    expected = model.merge_and_unload().state_dict()
    run = Jobs(mbridge, fp8)
    megatron = run("import", tmp_path / "adapter")
    merged = hf_files.tensors(run("export", megatron, "--merge-lora", "--quantize", "source"))
    assert hf_files.config(run.output) == hf_files.config(fp8)
    for name in [name for name in names if name.endswith(("q_proj.weight", "down_proj.weight"))]:
        values, scales = decoded(merged, name)
        codes = (expected[name].bfloat16() / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float()
        assert (values != codes * scales).float().mean() < 1e-3
        for key in (name, name + "_scale_inv"):
            del merged[key], original[key]
    hf_files.assert_same_bits(merged, original)
    run.refuses("export", megatron, "--quantize", "fp8", naming="--merge-lora", status=2)
    run.refuses("import", megatron, "--quantize", "fp8", naming="--quantize", status=2)


def test_a_dry_run_reads_no_base_weights(mbridge, roomy):
    huge = synthetic.DENSE | {"hidden_size": 16384, "intermediate_size": 65536, "num_hidden_layers": 60}  # 400 GB
    run = Jobs(mbridge, synthetic.write_model(roomy / "hf", huge, sparse=True))
    adapter = random_adapter.write(roomy / "adapter", huge, rank=1, dora=True)
    for command in ("merge-lora", "import"):
        assert mbridge.json(*run.words(command, adapter, "--dry-run"))["dry_run"]
        assert not run.output.exists()


def test_provenance_and_inspect_describe_the_adapter(mbridge, run, adapter):
    recorded = json.loads((run("merge-lora", adapter) / "mbridge.json").read_text())["options"]["adapter"]
    assert recorded.items() >= {"name": str(adapter), "type": "lora", "rank": 4, "alpha": 6}.items()
    assert mbridge.json("inspect", adapter)["adapter"]["targets"] == sorted(LINEAR)
    report = mbridge.json("inspect", run("import", adapter, "--adapter-layout", "canonical"))
    assert report["adapter"].items() >= {"layout": "canonical", "rank": 4, "alpha": 6, "base": str(run.hf)}.items()
    assert "linear_qkv" in mbridge("inspect", run.output).stdout
    peft_files.edit_config(adapter, use_qalora=True)
    assert "use_qalora" in mbridge.json("inspect", adapter)["problem"]


def test_the_adapters_tokenizer_goes_with_it(run, adapter):
    models.write_tokenizer(run.hf, size=200)
    (run.hf / "chat_template.jinja").write_text("stale")
    models.write_tokenizer(adapter)
    megatron = run("import", adapter)
    for output in (run("merge-lora", adapter), run("export", megatron), run("export", megatron, "--merge-lora")):
        assert (output / "tokenizer.json").read_text() == (adapter / "tokenizer.json").read_text()
        assert not (output / "chat_template.jinja").exists()


def test_a_pickled_adapter(run, adapter):
    expected = run("merge-lora", adapter)
    torch.save(peft_files.tensors(adapter), adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    hf_files.assert_same_bits(run("merge-lora", adapter), expected)


def test_an_adapter_and_its_base_on_the_hub(mbridge, run, adapter, tmp_path):
    sys.path.append(str(Path(__file__).parents[1] / "hub"))
    from mock_hub import MODEL, MockHub

    expected = run("merge-lora", adapter)
    with MockHub() as hub:
        commit = hub.publish({path.name: path.read_bytes() for path in adapter.iterdir()})
        mbridge(*run.words("merge-lora", MODEL), env={"HOME": str(tmp_path), "HF_ENDPOINT": hub.url})
        hf_files.assert_same_bits(run.output, expected)
        assert json.loads((run.output / "mbridge.json").read_text())["options"]["adapter"]["revision"] == commit
    with MockHub() as hub:
        hub.publish({path.name: path.read_bytes() for path in run.hf.iterdir()})
        peft_files.edit_config(adapter, base_model_name_or_path=MODEL + "-instruct")
        words = ["merge-lora", "--hf-model", MODEL, "--lora-checkpoint", adapter, "--output", tmp_path / "merged"]
        mbridge.refuses(*words, naming="-instruct", env={"HOME": str(tmp_path / "other"), "HF_ENDPOINT": hub.url})
