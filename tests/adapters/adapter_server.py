"""megatron_server.py with one more job: an adapter in real Megatron-Bridge, or in modules laid out as ms-swift's."""

import json
import queue
import sys
from argparse import Namespace
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))

# transformers probes for optional packages while it imports, and must not find the stand-ins.
import transformers.models.nemotron_h.modeling_nemotron_h
import transformers.models.qwen3_5.modeling_qwen3_5
import transformers.models.qwen3_5_moe.modeling_qwen3_5_moe
import transformers.models.qwen3_next.modeling_qwen3_next  # noqa: F401

import bridge_peer

bridge_peer.install()

import torch  # noqa: E402
import yaml  # noqa: E402
from megatron.bridge.peft.utils import create_peft  # noqa: E402
from megatron.bridge.training.checkpointing import apply_peft_adapter_filter_to_state_dict  # noqa: E402
from megatron.bridge.training.config import ConfigContainer  # noqa: E402
from megatron.bridge.utils.instantiate_utils import instantiate  # noqa: E402
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel  # noqa: E402
from megatron.core.dist_checkpointing.strategies import filesystem_async  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from swift_layout import SwiftLoRA  # noqa: E402

import hf_files  # noqa: E402
import megatron_cpu  # noqa: E402
import megatron_oracle  # noqa: E402
import megatron_server  # noqa: E402


def forward_with_norm_output(self, x, **_):
    """An adapter reads the output of a folded norm, which Transformer Engine returns on request."""
    normed = megatron_cpu.rms_norm(x, self.layer_norm_weight, self.eps, self.zero_centered)
    result = megatron_cpu.Linear.forward(self, normed)
    if not getattr(self, "return_layernorm_output", False):
        return result
    return (*result, normed) if isinstance(result, tuple) else (result, normed)


megatron_cpu.LayerNormLinear.forward = forward_with_norm_output
# Otherwise each save starts a manager process, which takes seconds and outlives the rank.
filesystem_async._results_queue = queue.Queue()


def recorded_peft(folder):
    if (folder.parent / "args.json").exists():
        return SwiftLoRA(json.loads((folder.parent / "args.json").read_text()))
    return instantiate(yaml.safe_load((folder / "run_config.yaml").read_text())["peft"])


def adapter_state(model, peft):
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    state = {"model": model.sharded_state_dict(metadata=metadata)}
    return peft.own_part(state) if isinstance(peft, SwiftLoRA) else apply_peft_adapter_filter_to_state_dict(state, peft)


def load(model, peft, folder):
    state, unused, absent = dist_checkpointing.load(adapter_state(model, peft), str(folder), strict="return_all")
    assert not (unused or absent), (unused, absent)
    assert not model.load_state_dict(state["model"], strict=False).unexpected_keys


def randomise(model, rank):
    for number, (name, parameter) in enumerate(model.named_parameters()):
        if not parameter.requires_grad:
            continue
        # Copies of a parameter must be alike on all ranks, and its shards must not.
        is_shard = getattr(parameter, "tensor_model_parallel", False) or ".experts." in name
        is_shard |= name.endswith(("linear_qkv.adapter.weight_magnitude", "linear_fc1.adapter.weight_magnitude"))
        generator = torch.Generator().manual_seed(100 * number + rank * is_shard)
        noise = 0.1 * torch.randn(parameter.shape, generator=generator)
        parameter.copy_(parameter + noise if name.endswith("magnitude") else noise)


def save(model, peft, folder, layout, base):
    folder.mkdir(parents=True, exist_ok=True)
    sizes = {"tensor_model_parallel_size": layout.tp}
    common = {"args": Namespace(**peft.arguments, **sizes)} if isinstance(peft, SwiftLoRA) else {}
    dist_checkpointing.save(adapter_state(model, peft) | common, str(folder))
    if torch.distributed.get_rank() == 0 and not common:
        sections = {"model": sizes, "checkpoint": {"pretrained_checkpoint": base}}
        sections["peft"] = ConfigContainer._convert_value_to_dict(peft)
        (folder / "run_config.yaml").write_text(yaml.safe_dump(sections))


@torch.no_grad()
def adapt(rank, ranks, rendezvous, hf, base, adapter, settings, layout, output):
    """Loads the adapter, or with `settings` makes a random one and saves it. Writes the logits."""
    layout = Namespace(pp=1, **layout)
    torch.distributed.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=ranks)
    parallel_state.initialize_model_parallel(
        layout.tp, expert_model_parallel_size=layout.ep, expert_tensor_parallel_size=layout.etp
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = hf_files.config(Path(hf))
    model = megatron_oracle.build_model(config, layout)
    megatron_oracle.load_weights(model, str(megatron_oracle.iteration_directory(Path(base))))
    folder = Path(adapter) / "iter_0000001"
    if settings is None:
        peft = recorded_peft(folder)
    else:
        peft = SwiftLoRA(settings) if "lora_rank" in settings else create_peft(settings)
    model = peft([model], training=True)[0].eval()
    if settings is None:
        load(model, peft, folder)
    else:
        randomise(model, rank)
        save(model, peft, folder, layout, base)
    logits = megatron_oracle.forward(model, hf_files.TOKENS)
    if rank == 0:
        save_file({"logits": logits[..., : config["vocab_size"]].contiguous()}, output)
    torch.distributed.barrier()


if __name__ == "__main__":
    megatron_server.adapt = adapt
    for line in sys.stdin:
        print("done" if megatron_server.serve(json.loads(line)) else "failed", flush=True)
