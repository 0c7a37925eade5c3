"""AutoBridge with live models of real Megatron-Core, on gloo. The jobs are in live_server.py."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hf_files
import mtp_models
import peft_files
from real_megatron import RealMegatron


class LiveServer(RealMegatron):
    def __init__(self):
        command = [sys.executable, Path(__file__).with_name("live_server.py")]
        self.server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def under(self, job, layout, data=1, **arguments):
        stage = math.lcm(layout.get("tp", 1), layout.get("ep", 1) * layout.get("etp", 1))
        self.run(job, data * layout.get("pp", 1) * stage, layout=layout, **arguments)


@pytest.fixture(scope="module")
def live(megatron_installed):
    server = LiveServer()
    yield server
    server.close()


def written_logits(folder):
    return load_file(folder / "logits.safetensors")["logits"]


ALL = {"tp": 2, "pp": 2, "ep": 2}
MODELS = {
    "one-rank": ("qwen2", {}, {}),
    "tied": ("llama", {"tie_word_embeddings": True}, {"tp": 2, "pp": 2}),
    "virtual": ("qwen3", {"num_hidden_layers": 4}, {"tp": 2, "pp": 2, "vp": 2}),
    "experts": ("qwen3_moe", {}, ALL),
    "cut-experts": ("qwen3_moe", {"fused": True}, {"tp": 2, "ep": 2, "etp": 2}),
    "latent": ("deepseek_v3", {}, ALL),
    "transposed": ("gpt_oss", {}, ALL),
    "hybrid": ("nemotron_h", {}, ALL),
}


@pytest.mark.parametrize("case", MODELS)
def test_loaded_weights_give_transformers_logits_and_export_to_the_same_bits(live, hf_model, tmp_path, case):
    family, changes, layout = MODELS[case]
    hf = hf_model(family, dtype=torch.float32, **changes)
    live.under("round_trip", layout, hf=hf, out=tmp_path)
    hf_files.assert_same_logits(written_logits(tmp_path), hf_files.logits(hf))
    hf_files.assert_same_bits(tmp_path / "saved", hf)
    assert hf_files.config(tmp_path / "saved") == hf_files.config(hf)


def test_prediction_layers_are_kept_if_the_model_has_them(live, hf_model, tmp_path):
    hf = mtp_models.deepseek(hf_model, copies=True, dtype=torch.float32)
    live.under("round_trip", {"tp": 2, "pp": 2}, hf=hf, out=tmp_path)
    hf_files.assert_same_bits(tmp_path / "saved", hf)
    live.run("without_mtp", 1, hf=hf, out=tmp_path)
    kept = {name: weight for name, weight in hf_files.tensors(hf).items() if not name.startswith("model.layers.2.")}
    hf_files.assert_same_bits(tmp_path / "saved", kept)
    assert hf_files.config(tmp_path / "saved")["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize(("layout", "data"), [(ALL, 1), ({"ep": 2}, 2)])
def test_the_calls_that_trainers_make(live, mbridge, hf_model, tmp_path, layout, data):
    hf, other = hf_model("qwen3_moe"), hf_model("qwen3_moe", "other", seed=1)
    live.under("trainers_calls", layout, data, hf=hf, other=other, out=tmp_path)
    hf_files.assert_same_bits(tmp_path / "weights", other)
    assert {file.suffix for file in (tmp_path / "weights").glob("model-*")} == {".safetensors"}
    assert not (tmp_path / "weights/config.json").exists()
    mbridge("quantize", "--hf-model", other, "--output", tmp_path / "offline", "--format", "fp8")
    hf_files.assert_same_bits(load_file(tmp_path / "fp8.safetensors"), tmp_path / "offline")


def test_a_fault_on_one_rank_is_an_error_on_all(live, hf_model, tmp_path):
    hf = hf_model(num_hidden_layers=4, dtype=torch.float32)
    wider = hf_model(name="wider", num_hidden_layers=4, intermediate_size=96)
    live.run("faults", 2, hf=hf, wider=wider, out=tmp_path)


def test_weights_that_a_module_offers_as_copies_are_loaded(live, hf_model):
    live.run("copies", 2, hf=hf_model(dtype=torch.float32))


def test_stages_meet_in_a_world_that_has_no_gloo(live, hf_model):
    live.run("without_gloo", 2, hf=hf_model(dtype=torch.float32))


def test_an_update_that_is_not_yet_gathered_is_exported_whole(live, hf_model):
    live.run("overlapped_gather", 2, hf=hf_model(dtype=torch.float32))


GPT = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
LORA = {"dim": 4, "alpha": 6}
ADAPTERS = {
    "lora": ("llama", LORA, {"tp": 2, "pp": 2}),
    "canonical": ("qwen3", LORA | {"type": "canonical_lora"}, {"tp": 2}),
    "dora": ("qwen3", LORA | {"type": "dora"}, {}),
    "per-expert": ("qwen3_moe", LORA | {"share_expert_adapters": False}, {"tp": 2, "ep": 2}),
    "shared-by-experts": ("qwen3_moe", LORA, {}),
    "swift": ("qwen3_moe", {"lora_rank": 4, "lora_alpha": 6, "target_modules": GPT, "use_rslora": True}, ALL),
}


@pytest.mark.parametrize("case", ADAPTERS)
def test_a_live_adapter_is_merged_exported_and_loaded(live, hf_model, tmp_path, case):
    family, settings, layout = ADAPTERS[case]
    hf = hf_model(family, dtype=torch.float32, vocab_size=204)
    live.under("adapted", layout, hf=hf, settings=settings, reloads=case != "shared-by-experts", out=tmp_path)
    logits = written_logits(tmp_path)
    assert (logits - hf_files.logits(hf)).abs().max() > 0.05
    hf_files.assert_same_logits(hf_files.logits(tmp_path / "merged"), logits)
    assert peft_files.config(tmp_path / "adapter")["base_model_name_or_path"] == "some/base"
    if family != "qwen3_moe":  # the installed PEFT skips factors that each expert has of its own
        hf_files.assert_same_logits(hf_files.logits(peft_files.load(hf, tmp_path / "adapter")), logits)
