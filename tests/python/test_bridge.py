"""AutoBridge's calls that need no Megatron: checkpoints, streams, saves and refusals."""

import os
import subprocess
import sys
from types import SimpleNamespace

import mbridge_native
import pytest
import torch
from mbridge_native import AutoBridge, _core

import hf_files
import peft_files


class Whole(torch.nn.Module):
    """The weights of the small Llama on one rank, offered as a Megatron-Core model offers them."""

    def __init__(self):
        super().__init__()
        layer = {
            "self_attention.linear_qkv.layer_norm_weight": [48],
            "self_attention.linear_qkv.weight": [72, 48],
            "self_attention.linear_proj.weight": [48, 48],
            "mlp.linear_fc1.layer_norm_weight": [48],
            "mlp.linear_fc1.weight": [160, 48],
            "mlp.linear_fc2.weight": [48, 80],
        }
        shapes = {f"decoder.layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
        shapes |= {"embedding.word_embeddings.weight": [256, 48], "output_layer.weight": [256, 48]}
        shapes |= {"decoder.final_layernorm.weight": [48]}
        self.weights = torch.nn.ParameterList(
            torch.full(shape, torch.nan, dtype=torch.bfloat16) for shape in shapes.values()
        )
        self.values = {name: weight.data for name, weight in zip(shapes, self.weights, strict=True)}
        self.config = SimpleNamespace(
            num_attention_heads=8, num_query_groups=2, tensor_model_parallel_size=1, expert_tensor_parallel_size=1
        )

    def sharded_state_dict(self):
        return {
            key: SimpleNamespace(
                key=key, data=data, global_shape=data.shape, global_offset=[0] * data.ndim, replica_id=0
            )
            for key, data in self.values.items()
        }


def test_checkpoints_convert_without_torch(mbridge, hf_model, tmp_path):
    hf = hf_model("qwen3_moe")
    script = """if True:
        import sys
        from mbridge_native import AutoBridge
        AutoBridge.import_ckpt("hf", "megatron")
        AutoBridge.from_hf_pretrained("hf").export_ckpt("megatron", "back")
        assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    hf_files.assert_same_bits(tmp_path / "back", hf)
    AutoBridge.import_ckpt(hf, tmp_path / "wide", torch_dtype=torch.float32)
    assert "float32" in mbridge("inspect", tmp_path / "wide").stdout


def test_can_handle_asks_the_plugins(hf_model, tmp_path):
    hf = hf_model()
    assert AutoBridge.can_handle(hf)
    hf_files.edit_config(hf, model_type="bert", architectures=["BertModel"])
    assert not AutoBridge.can_handle(hf)
    assert not AutoBridge.can_handle(tmp_path / "absent")
    with pytest.raises(mbridge_native.Error, match="bert"):
        AutoBridge.from_hf_pretrained(hf)


def test_what_would_change_the_result_is_refused_by_name(hf_model, tmp_path):
    hf, model = hf_model(), Whole()
    bridge = AutoBridge.from_hf_pretrained(hf)
    calls = {
        "num_hidden_layers": lambda: AutoBridge.from_hf_pretrained(hf, num_hidden_layers=0),
        "allowed_mismatched_params": lambda: bridge.load_hf_weights(model, allowed_mismatched_params=["x"]),
        "converter": lambda: bridge.save_weights(model, tmp_path / "out", converter=print),
        "int8": lambda: bridge.export_hf_weights(model, weight_dtype=torch.int8),
        "lots": lambda: bridge.save_weights(model, tmp_path / "out", max_shard_size="lots"),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=name):
            call()
    assert not (tmp_path / "out").exists()


def test_a_config_is_enough_to_export_and_padding_is_zero(hf_model, tmp_path):
    hf, model = hf_model(), Whole()
    (tmp_path / "config").mkdir()
    (tmp_path / "config/config.json").write_bytes((hf / "config.json").read_bytes())
    bridge = AutoBridge.from_hf_pretrained(tmp_path / "config")
    with pytest.raises(mbridge_native.Error, match="config"):
        bridge.load_hf_weights(model)
    bridge.load_hf_weights(model, hf)
    assert not model.values["output_layer.weight"][203:].any()
    hf_files.assert_same_bits(dict(bridge.export_hf_weights(model)), hf)


def test_memory_is_reused_only_once_its_tensors_are_let_go(hf_model):
    bridge, model = AutoBridge.from_hf_pretrained(hf_model()), Whole()
    bridge.load_hf_weights(model)
    passing = [weight.data_ptr() for _, weight in bridge.export_hf_weights(model, bucket_bytes=20_000)]
    held = list(bridge.export_hf_weights(model, bucket_bytes=20_000))
    assert len(set(passing)) < len(passing) == len({weight.data_ptr() for _, weight in held})


def test_a_save_replaces_a_folders_weights_and_keeps_its_other_files(hf_model, tmp_path):
    hf, other, model, out = hf_model(), hf_model(name="other", seed=1), Whole(), tmp_path / "out"
    bridge = AutoBridge.from_hf_pretrained(hf)
    bridge.save_weights(bridge.load_hf_weights(model), out, max_shard_size="30KB")
    (out / "notes.txt").write_text("mine")
    (out / "model-best.safetensors").write_text("mine")
    bridge.save_hf_pretrained(bridge.load_hf_weights(model, other), out)
    (out / "model-best.safetensors").rename(tmp_path / "kept")
    assert [file.name for file in out.glob("model*")] == ["model.safetensors"]
    assert (out / "notes.txt").read_text() == "mine"
    hf_files.assert_same_logits(hf_files.logits(out), hf_files.logits(other))

    model.values["output_layer.weight"][0] = 1e30
    with pytest.raises(mbridge_native.Error, match="too large for float16"):
        bridge.save_hf_pretrained(model, out, weight_dtype=torch.float16)
    hf_files.assert_same_bits(out, other)
    assert not list(out.glob(".*"))


def test_a_model_is_not_saved_under_an_adapter(hf_model, tmp_path):
    hf = hf_model()
    bridge = AutoBridge.from_hf_pretrained(hf)
    peft_files.make(hf, tmp_path / "adapter", target_modules=["q_proj"])
    with pytest.raises(mbridge_native.Error, match="holds an adapter"):
        bridge.save_hf_pretrained(bridge.load_hf_weights(Whole()), tmp_path / "adapter")


def test_settings_that_change_the_logits_are_compared(hf_model):
    bridge, model = AutoBridge.from_hf_pretrained(hf_model()), Whole()
    model.rotary_base = 77
    with pytest.warns(UserWarning, match="rotary_base=77"):
        bridge.load_hf_weights(model)
    del model.rotary_base
    model.config.rotary_interleaved = True
    with pytest.raises(ValueError, match="rotary_interleaved=true"):
        bridge.load_hf_weights(model)


def test_a_checkpoint_streams_with_its_adapter_merged(hf_model, tmp_path):
    hf = hf_model(dtype=torch.float32)
    merged = peft_files.make(hf, tmp_path / "adapter", target_modules=peft_files.LINEAR).merge_and_unload()
    stream = _core.stream_checkpoint(
        _core.Pretrained(str(hf)).open(False), str(tmp_path / "adapter"), _core.StreamOptions(bucket_bytes=30_000)
    )
    streamed = {name: torch.from_dlpack(each) for bucket in iter(stream.next_bucket, []) for name, each in bucket}
    torch.testing.assert_close(streamed, dict(merged.state_dict()))


def test_ranks_can_end_with_an_export_still_open(hf_model, tmp_path):
    """Over gloo alone, as between machines."""
    script = """if True:
        import sys, torch
        from pathlib import Path
        from test_bridge import AutoBridge, Whole, hf_files
        rank, hf = int(sys.argv[1]), Path("hf")
        torch.distributed.init_process_group("gloo", init_method=f"file://{Path.cwd()}/meet", rank=rank, world_size=2)
        model, bridge = Whole(), AutoBridge.from_hf_pretrained(hf)
        model.values = dict(list(model.values.items())[rank::2])
        bridge.load_hf_weights(model)
        hf_files.assert_same_bits(dict(bridge.export_hf_weights(model)), hf_files.tensors(hf))
        weights = bridge.export_hf_weights(model, bucket_bytes=5_000)
        next(weights)"""
    hf_model()
    settings = {"MBRIDGE_SHARED_MEMORY": "0", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    commands = [[sys.executable, "-c", script, rank] for rank in "01"]
    ranks = [subprocess.Popen(command, cwd=tmp_path, env=os.environ | settings) for command in commands]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
