"""`mbridge sync` when all goes well, and what it refuses before it changes a server."""

import os
import shutil
from pathlib import Path

import pytest

import hf_files
import peft_files
from local_servers import Refusal

KINDS = ["vllm", "sglang", "nccl"]
LOOKING = {"/v1/models", "/server_info", "/model_info"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_a_megatron_checkpoint_arrives_as_its_source(mbridge, hf_model, serve, sync, tmp_path, kind, model_type):
    server, source = serve(kind, hf_model(model_type, "served", seed=1)), hf_model(model_type, "source", seed=2)
    mbridge("import", "--hf-model", source, "--megatron-path", tmp_path / "megatron")
    report = mbridge.json(*sync(server, model=tmp_path / "megatron"))
    hf_files.assert_same_bits(server.weights, source)
    assert server.is_fit()
    assert report["route"] == ("nccl" if kind == "nccl" else "folder")
    assert report["bytes"] == sum(tensor.nbytes for tensor in server.weights.values())


def test_nccl_joins_all_workers_once_and_sends_bucket_by_bucket(mbridge, serve, sync, old, new, temporary):
    servers = [serve("nccl", old, workers=3), serve("nccl", old, workers=1)]
    buckets = mbridge.json(*sync(*servers))["buckets"]
    assert buckets > 3 and not any(temporary.iterdir())
    for server in servers:
        hf_files.assert_same_bits(server.weights, new)
        assert server.requests[2:] == [
            "/get_world_size", "/init_weight_transfer_engine", "/is_paused", "/pause", "/start_weight_update",
            *["/update_weights"] * buckets,
            "/finish_weight_update", "/reset_prefix_cache", "/resume", "/shutdown_weight_transfer_engine",
        ]  # fmt: skip


def test_servers_of_several_kinds_share_a_folder(mbridge, serve, sync, old, new):
    servers = [serve(kind, old) for kind in KINDS]
    assert mbridge.json(*sync(*servers))["route"] == "folder"
    for server in servers:
        hf_files.assert_same_bits(server.weights, new)


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_arrives_alone_or_merged(mbridge, serve, sync, old, tmp_path, kind):
    server, adapter = serve(kind, old), tmp_path / "adapter"
    peft_files.make(old, adapter, target_modules=peft_files.LINEAR)
    mbridge(*sync(server, model=old), "--adapter", adapter, "--adapter-name", 'a "b"/&c')
    hf_files.assert_same_bits(server.received[-1], adapter)
    assert list(server.adapters) == ['a "b"/&c']
    assert (server.adapter_config["r"], server.adapter_config["lora_alpha"]) == (4, 6)

    mbridge(*sync(server, model=old), "--adapter", adapter, "--merge-lora")
    mbridge("merge-lora", "--hf-model", old, "--lora-checkpoint", adapter, "--output", tmp_path / "merged")
    hf_files.assert_same_bits(server.weights, tmp_path / "merged")


def test_vllm_is_told_that_an_adapters_experts_are_fused(mbridge, hf_model, serve, sync, tmp_path):
    base = hf_model("qwen3_moe", fused=True)
    peft_files.make(base, tmp_path / "adapter", target_modules=["q_proj"], target_parameters=peft_files.EXPERTS)
    server = serve("vllm", base)
    mbridge(*sync(server, model=base), "--adapter", tmp_path / "adapter")
    assert server.adapter_is_3d


@pytest.mark.parametrize("kind", KINDS)
def test_fp8_goes_only_to_a_server_that_runs_it(mbridge, hf_model, serve, sync, tmp_path, kind):
    old, new = (hf_model(name=f"wide{seed}", seed=seed, hidden_size=128, intermediate_size=256) for seed in (1, 2))
    for model in (old, new):
        mbridge("quantize", "--hf-model", model, "--format", "fp8", "--output", f"{model}-fp8")
    plain, quantised = serve(kind, old), serve(kind, tmp_path / "wide1-fp8")
    mbridge.refuses(*sync(plain, model=new), "--quantize", "fp8", naming="takes unquantised weights")
    mbridge.refuses(*sync(quantised, model=new), naming="would be sent unquantised weights")
    assert {*plain.requests, *quantised.requests} <= LOOKING
    mbridge(*sync(quantised, model=new), "--quantize", "fp8")
    hf_files.assert_same_bits(quantised.weights, tmp_path / "wide2-fp8")


def test_an_fp8_server_that_began_with_a_hub_id_gets_no_plain_weights(
    mbridge, hf_model, serve, sync, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    wide, served = hf_model(name="wide", hidden_size=128, intermediate_size=256), Path("owner/fp8")
    mbridge("quantize", "--hf-model", wide, "--format", "fp8", "--output", served)
    mbridge.refuses(*sync(serve("vllm", served), model=wide), naming="runs a quantised model")
    cached = tmp_path / "hub/models--owner--fp8"
    shutil.copytree(served, cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    mbridge.refuses(*sync(serve("sglang", served), model=wide), naming="would be sent unquantised weights")


@pytest.mark.parametrize("kind", KINDS)
def test_a_dry_run_only_asks(mbridge, serve, sync, old, temporary, kind):
    server = serve(kind, old)
    assert mbridge.json(*sync(server), "--dry-run")["tensors"] == len(server.weights)
    assert set(server.requests) <= LOOKING and not any(temporary.iterdir())


def test_folders_last_as_long_as_a_server_may_read_them(mbridge, serve, sync, old, tmp_path):
    shared, adapter = tmp_path / "shared & 'odd'", tmp_path / "adapter"
    peft_files.make(old, adapter, target_modules=["q_proj"])
    vllm, other, sglang = serve("vllm", old), serve("vllm", old), serve("sglang", old)
    mbridge(*sync(vllm), "--folder", shared)
    assert not any(shared.iterdir())
    for _ in range(2):
        kept = mbridge.json(*sync(sglang), "--folder", shared)["kept_folder"]
        assert list(shared.glob("*/weights")) == [sglang.model] and kept == str(sglang.model)

    flags = ["--adapter", adapter, "--folder", shared]
    mbridge(*sync(vllm, other, model=old), *flags)
    first = vllm.adapters["mbridge"]
    mine = shutil.copytree(first.parent, shared / "mbridge-sync-mine", ignore=shutil.ignore_patterns("readers"))
    (first.parent / "notes.txt").write_text("mine")
    mbridge(*sync(vllm, model=old), *flags)
    assert first.is_dir() and vllm.adapters["mbridge"] != first
    mbridge(*sync(other, model=old), *flags)
    assert os.listdir(first.parent) == ["notes.txt"]
    assert set(shared.glob("*/weights")) == {
        sglang.model,
        vllm.adapters["mbridge"],
        other.adapters["mbridge"],
        mine / "weights",
    }
    assert (adapter / "adapter_model.safetensors").exists() and (old / "model.safetensors").exists()


def test_an_older_vllm_has_its_cache_cleared_of_an_adapter_or_a_warning(mbridge, serve, sync, old, tmp_path):
    peft_files.make(old, tmp_path / "adapter", target_modules=["q_proj"])
    for dev_mode in (True, False):
        server = serve("vllm", old, version="0.15.1", dev_mode=dev_mode)
        for _ in range(2):
            log = mbridge(*sync(server, model=old), "--adapter", tmp_path / "adapter").stderr
        assert server.cache_is_stale == ("did not clear its prefix cache" in log) == (not dev_mode)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("change", [{"num_hidden_layers": 1}, {"tie_word_embeddings": True}, {"model_type": "qwen3"}])
def test_weights_of_another_model_are_refused(mbridge, hf_model, serve, sync, kind, change):
    server = serve(kind, hf_model(name="served", **change))
    mbridge.refuses(*sync(server), naming=[f"whose {next(iter(change))} is", "has its earlier weights"])
    assert set(server.requests) <= LOOKING


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("rope_theta", {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}}),
        ("num_experts", {"n_routed_experts": 64}),
    ],
)
def test_a_setting_is_compared_however_it_is_spelt(mbridge, hf_model, serve, sync, key, change):
    served, sent = hf_model("qwen3_moe", "served"), hf_model("qwen3_moe", "sent")
    server = serve("vllm", served)
    hf_files.edit_config(served, drop=["num_experts", "num_local_experts", "rope_theta"], **change)
    mbridge.refuses(*sync(server, model=sent), naming=f"whose {key} is")


def test_what_a_server_cannot_take_is_refused_by_name(mbridge, serve, sync, old, tmp_path):
    server, dora = serve("vllm", old), tmp_path / "dora"
    peft_files.make(old, dora, target_modules=["q_proj"], use_dora=True)
    words = sync(server, model=old)
    mbridge.refuses(*words, "--adapter", dora, naming=["DoRA", "merged"])
    mbridge.refuses(*words, "--adapter", dora, "--route", "nccl", naming="adapter alone", status=2)
    mbridge.refuses(*words, "--adapter", dora, "--quantize", "fp8", naming="adapter alone", status=2)
    mbridge.refuses(*words, "--merge-lora", naming="needs --adapter", status=2)
    mbridge.refuses(*words, "--route", "nccl", naming="--weight-transfer-config")
    mbridge.refuses(*words, "--server", server.url + "/v1/", naming="twice", status=2)
    mbridge.refuses(*sync(), naming="no server", status=2)
    mbridge.refuses(*sync(), "--server", "file:///x", naming="not a server's URL", status=2)
    mbridge.refuses(*sync(serve("vllm", old, dev_mode=False)), naming="VLLM_SERVER_DEV_MODE=1")
    server.kind = "other"
    mbridge.refuses(*words, naming="neither vLLM nor SGLang")
    assert set(server.requests) <= LOOKING


def test_nccl_without_a_gpu_names_the_other_route(mbridge, serve, sync, old):
    server = serve("vllm", old, workers=1)
    mbridge.refuses(*sync(server), naming="the route folder", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    mbridge(*sync(server), "--route", "folder")
    assert len(server.received) == 1


def test_the_key_goes_to_the_server_and_nowhere_else(mbridge, serve, sync, old, monkeypatch):
    server, elsewhere = serve("vllm", old, key="s3cret"), serve("vllm", old)
    mbridge.refuses(*sync(server), naming="wants an API key in MBRIDGE_SERVER_API_KEY")
    monkeypatch.setenv("http_proxy", elsewhere.url)
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.setenv("MBRIDGE_SERVER_API_KEY", "s3cret-not")
    results = [mbridge.refuses(*sync(server), naming="refuses the key")]
    monkeypatch.setenv("MBRIDGE_SERVER_API_KEY", "s3cret\r\nHost: x")
    results.append(mbridge.refuses(*sync(server), naming="cannot go in a header", status=2))
    monkeypatch.setenv("MBRIDGE_SERVER_API_KEY", "s3cret")
    with_password = server.url.replace("//", "//me:s3cret@")
    results.append(mbridge.refuses(*sync(), "--server", with_password, naming="no user, password", status=2))

    server.redirects_to = elsewhere.url
    server.faults = {"/collective_rpc": [Refusal(307, "")]}
    results.append(mbridge.refuses(*sync(server), naming=["redirects", "has its earlier weights."]))
    server.faults = {"/collective_rpc": [Refusal(500, "you sent s3cret")]}
    results.append(mbridge(*sync(server), "--verbose", "--json"))
    assert "you sent [key]" in results[-1].stderr and server.is_fit()
    assert not elsewhere.requests
    assert not any("s3cret" in result.stdout + result.stderr for result in results)
