"""Adapters go into real Megatron-Bridge and come out of it with the same logits, on one rank and on several."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hf_files
import models
import peft_files
from peft_files import ATTENTION, EXPERTS, LATENT, LINEAR, Jobs
from real_megatron import RealMegatron

GPT = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
MLA = ["linear_q_down_proj", "linear_q_up_proj", "linear_kv_down_proj", "linear_kv_up_proj", "linear_proj"]
LORA = {"dim": 4, "alpha": 6}
PER_EXPERT = LORA | {"share_expert_adapters": False}
SWIFT = {"lora_rank": 4, "lora_alpha": 6, "target_modules": GPT}
EVEN = {"vocab_size": 204}
DELTA_NET = models.CONFIGS["qwen3_moe"] | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
    "shared_expert_intermediate_size": 28,
}


class RealBridge(RealMegatron):
    def __init__(self):
        command = [sys.executable, Path(__file__).with_name("adapter_server.py")]
        self.server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def adapted_logits(self, hf, base, adapter, settings=None, tp=1, ep=1, etp=1):
        output, layout = hf.parent / "logits.safetensors", {"tp": tp, "ep": ep, "etp": etp}
        files = {"hf": hf, "base": base, "adapter": adapter, "output": output}
        self.run("adapt", math.lcm(tp, ep * etp), **files, settings=settings, layout=layout)
        return load_file(output)["logits"].clone()


@pytest.fixture(scope="module")
def bridge(megatron_installed):
    server = RealBridge()
    yield server
    server.close()


@pytest.fixture
def bases(mbridge, hf_model, tmp_path, monkeypatch):
    monkeypatch.setitem(models.CONFIGS, "qwen3_next", DELTA_NET)

    def make(family, **changes):
        hf = hf_model(family, dtype=torch.float32, **EVEN | changes)
        mbridge("import", "--hf-model", hf, "--megatron-path", tmp_path / "base")
        return hf, tmp_path / "base"

    return make


SAVED = {
    "lora": ("llama", LORA, {"tp": 2}),
    "head": ("llama", LORA | {"target_modules": ["output_layer", "linear_fc1"]}, {}),
    "canonical": ("qwen3", LORA | {"type": "canonical_lora"}, {"tp": 2}),
    "canonical-hybrid": ("nemotron_h", PER_EXPERT | {"type": "canonical_lora"}, {"tp": 1}),
    "dora": ("qwen3", LORA | {"type": "dora"}, {}),
    "dora-by-rank": ("qwen3", LORA | {"type": "dora", "target_modules": ["linear_qkv", "linear_fc1"]}, {"tp": 2}),
    "latent": ("deepseek_v3", PER_EXPERT | {"target_modules": [*MLA, *GPT, "router"]}, {"ep": 2}),
    "mamba": ("nemotron_h", PER_EXPERT | {"target_modules": [*GPT, "in_proj", "out_proj"]}, {"tp": 2, "ep": 2}),
    "delta-net": ("qwen3_next", LORA | {"target_modules": ["linear_qkv", "in_proj", "out_proj"]}, {"tp": 2}),
    "shared-by-experts": ("qwen3_moe", LORA | {"normalize_moe_lora": True}, {}),
    "experts-by-rank": ("qwen3_moe", PER_EXPERT | {"target_modules": ["linear_fc1"]}, {"tp": 2, "etp": 2}),
    "transposed-experts": ("gpt_oss", PER_EXPERT, {"ep": 2}),
    "swift": ("qwen3", SWIFT | {"use_rslora": True}, {"tp": 2}),
    "swift-hybrid": ("nemotron_h", SWIFT | {"target_modules": [*GPT, "in_proj", "out_proj"]}, {"tp": 2, "ep": 2}),
    "swift-experts": ("qwen3_moe", SWIFT, {"tp": 2, "ep": 2}),
}


@pytest.mark.parametrize("case", SAVED)
def test_what_megatron_saved(mbridge, bridge, bases, tmp_path, case):
    family, settings, layout = SAVED[case]
    (hf, base), adapter = bases(family), tmp_path / "adapter"
    expected = bridge.adapted_logits(hf, base, adapter, settings, **layout)
    assert (expected - hf_files.logits(hf)).abs().max() > 0.01
    run = Jobs(mbridge, hf)
    exported = run("export", adapter, "--expert-layout", "fused", "--peft-version", "0.18")
    hf_files.assert_same_logits(hf_files.logits(peft_files.load(hf, exported)), expected)
    hf_files.assert_same_logits(hf_files.logits(run("merge-lora", adapter)), expected)
    hf_files.assert_same_logits(hf_files.logits(run("merge-lora", run("export", adapter))), expected)


HYBRID = {"target_modules": ["in_proj", "out_proj", *ATTENTION, "up_proj", "down_proj"]}
MOE = {"target_modules": ["q_proj"], "target_parameters": EXPERTS}
IMPORTED = {
    "stacked": ("llama", {"target_modules": LINEAR, "use_rslora": True, "rank_pattern": {"k_proj": 3}}, "fused", 2),
    "one-layer": ("qwen2", {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": 1}, "fused", 1),
    "dora": ("qwen3", {"target_modules": ["q_proj", "o_proj", "up_proj"], "use_dora": True}, "fused", 1),
    "dora-by-rank": ("llama", {"target_modules": ["gate_proj", "k_proj"], "use_dora": True}, "fused", 2),
    "latent": ("deepseek_v3", {"target_modules": LATENT + LINEAR, "target_parameters": ["gate.weight"]}, "fused", 1),
    "mamba": ("nemotron_h", HYBRID, "fused", 2),
    "delta-net": ("qwen3_next", {"target_modules": ["q_proj", "in_proj_qkvz", "in_proj_ba", "out_proj"]}, "fused", 2),
    "experts": ("gpt_oss", MOE, "fused", 1),
    "canonical": ("qwen3", {"target_modules": LINEAR}, "canonical", 2),
    "canonical-hybrid": ("nemotron_h", HYBRID, "canonical", 2),
    "canonical-experts": ("qwen3_moe", MOE, "canonical", 1),
    "swift": ("llama", {"target_modules": LINEAR, "use_rslora": True, "r": 3}, "swift", 2),
    "swift-experts": ("qwen3_moe", MOE, "swift", 2),
}


@pytest.mark.parametrize("case", IMPORTED)
def test_what_megatron_loads(mbridge, bridge, bases, tmp_path, case):
    family, options, layout, tp = IMPORTED[case]
    hf, base = bases(family)
    expected = hf_files.logits(peft_files.make(hf, tmp_path / "adapter", **options))
    adapter = Jobs(mbridge, hf)("import", tmp_path / "adapter", "--adapter-layout", layout, "--tp", tp)
    hf_files.assert_same_logits(bridge.adapted_logits(hf, base, adapter, tp=tp), expected)


def test_a_merge_into_megatron_computes_what_peft_does(mbridge, bridge, bases, tmp_path):
    hf, base = bases("gpt_oss")
    expected = hf_files.logits(peft_files.make(hf, tmp_path / "adapter", **MOE))
    merged = Jobs(mbridge, base)("merge-lora", tmp_path / "adapter", "--output-format", "megatron")
    hf_files.assert_same_logits(bridge.logits(hf, merged), expected)


def test_a_run_is_merged_into_the_checkpoint_that_it_began_from(mbridge, bridge, bases, hf_model, tmp_path):
    (hf, base), adapter = bases("llama"), tmp_path / "adapter"
    expected = bridge.adapted_logits(hf, base, adapter, LORA)
    run = Jobs(mbridge, hf_model(name="other", dtype=torch.float32, seed=5, **EVEN))
    hf_files.assert_same_logits(hf_files.logits(run("export", adapter, "--merge-lora")), expected)
    run.refuses("merge-lora", adapter, naming=["another base", str(base)])


def test_without_its_run_config_an_adapter_needs_its_alpha(mbridge, bridge, bases, tmp_path):
    (hf, base), adapter = bases("llama"), tmp_path / "adapter"
    expected = bridge.adapted_logits(hf, base, adapter, LORA | {"type": "canonical_lora"}, tp=2)
    (adapter / "iter_0000001/run_config.yaml").unlink()
    run = Jobs(mbridge, hf)
    run.refuses("merge-lora", adapter, naming=["alpha", "--lora-alpha"])
    hf_files.assert_same_logits(hf_files.logits(run("merge-lora", adapter, "--lora-alpha", 6)), expected)


@pytest.mark.parametrize(("family", "tp", "naming"), [("llama", 2, "each rank's columns"), ("qwen2", 1, "bias")])
def test_a_dora_that_is_not_pefts_is_refused(mbridge, bridge, bases, tmp_path, family, tp, naming):
    hf, base = bases(family)
    bridge.adapted_logits(hf, base, tmp_path / "saved", LORA | {"type": "dora"}, tp=tp)
    run = Jobs(mbridge, hf)
    run.refuses("export", tmp_path / "saved", naming=naming)
    peft_files.make(hf, tmp_path / "adapter", target_modules=LINEAR, use_dora=True)
    run.refuses("import", tmp_path / "adapter", "--tp", tp, naming=naming)
