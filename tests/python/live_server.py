"""megatron_server.py with jobs that hand live Megatron-Core models to mbridge_native. Each runs on every rank."""

import json
import math
import sys
import warnings
from argparse import Namespace
from datetime import timedelta
from pathlib import Path

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("support", "adapters")]

import adapter_server  # it installs the stand-ins, so it comes first

# isort: split
import mbridge_native
import pytest
import torch
import torch.distributed as dist
from mbridge_native import AutoBridge
from megatron.bridge.peft.utils import create_peft
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.transformer.module import Float16Module
from safetensors.torch import save_file
from swift_layout import SwiftLoRA
from torch.multiprocessing.reductions import StorageWeakRef

import hf_files
import megatron_oracle as oracle
import megatron_server


def join(rank, ranks, rendezvous, tp=1, pp=1, vp=None, ep=1, etp=1):
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=ranks)
    parallel_state.initialize_model_parallel(
        tp, pp, virtual_pipeline_model_parallel_size=vp, expert_model_parallel_size=ep, expert_tensor_parallel_size=etp
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    return Namespace(tp=tp, pp=pp, vp=vp, ep=ep, etp=etp)


def build(hf, layout, dtype=torch.float32, pad_to=32, **changes):
    """This rank's chunks, full of NaN."""
    values = hf_files.config(Path(hf))
    architecture = oracle.FAMILIES[values["model_type"]](values)
    config = (oracle.MLATransformerConfig if "kv_lora_rank" in architecture.config else oracle.TransformerConfig)(
        **architecture.config | changes,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
        pipeline_dtype=dtype,
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    vars(config).update(architecture.attributes)
    chunks = []
    for stage in range(layout.vp) if layout.vp else [None]:
        options = architecture.model | {
            "vocab_size": math.ceil(values["vocab_size"] / pad_to) * pad_to,
            "pre_process": parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            "post_process": parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            "parallel_output": False,
            "pg_collection": oracle.ProcessGroupCollection.use_mpu_process_groups(),
        }
        if config.is_hybrid_model:
            chunks.append(oracle.HybridModel(config, oracle.hybrid_stack_spec, **options).eval())
            continue
        spec = oracle.get_gpt_decoder_block_spec(config, use_transformer_engine=True, vp_stage=stage)
        if config.mtp_num_layers:
            options["mtp_block_spec"] = oracle.get_gpt_mtp_block_spec(config, spec, True, vp_stage=stage)
        chunks.append(oracle.GPTModel(config, spec, vp_stage=stage, **options).eval())
    for weight in weights_of(chunks):
        weight.fill_(torch.nan)
    return chunks


def weights_of(chunks):
    return [value for chunk in chunks for key, value in chunk.state_dict().items() if "_extra_state" not in key]


def write_logits(chunks, hf, path):
    logits = [oracle.forward(chunk, hf_files.TOKENS) for chunk in chunks][-1]
    if dist.get_rank() == dist.get_world_size() - 1:
        save_file({"logits": logits[..., : hf_files.config(Path(hf))["vocab_size"]].contiguous()}, path)


@torch.no_grad()
def round_trip(rank, ranks, rendezvous, hf, layout, out):
    chunks = build(hf, join(rank, ranks, rendezvous, **layout))
    bridge = AutoBridge.from_hf_pretrained(hf)
    warnings.filterwarnings("error", "the live model has")
    assert bridge.load_hf_weights(chunks) is chunks
    assert not any(weight.isnan().any() for weight in weights_of(chunks))
    write_logits(chunks, hf, f"{out}/logits.safetensors")
    source = hf_files.tensors(Path(hf))
    hf_files.assert_same_bits(dict(bridge.export_hf_weights(chunks)), source)
    hf_files.assert_same_bits(dict(bridge.export_hf_weights(chunks, bucket_bytes=20_000)), source)
    bridge.save_hf_pretrained(chunks, f"{out}/saved")


@torch.no_grad()
def trainers_calls(rank, ranks, rendezvous, hf, other, layout, out):
    """On a BF16 model in Megatron's wrappers."""
    inner = build(hf, join(rank, ranks, rendezvous, **layout), torch.bfloat16)
    config = inner[0].config
    with torch.enable_grad():
        chunks = [
            DistributedDataParallel(config, DistributedDataParallelConfig(), Float16Module(config, chunk))
            for chunk in inner
        ]
    bridge = AutoBridge.from_hf_pretrained(hf, trust_remote_code=True)
    bridge.load_weights(chunks, other)
    expected = hf_files.tensors(Path(other))
    tasks = bridge.get_conversion_tasks(chunks)
    exported = list(bridge.export_hf_weights(chunks, conversion_tasks=tasks))
    assert [(each.param_name, each.weight.shape, each.weight.dtype) for each in exported] == tasks
    hf_files.assert_same_bits(dict(exported), expected)
    assert [name for name, _ in bridge.export_hf_weights(chunks, conversion_tasks=tasks[3:5])] == [
        task.param_name for task in tasks[3:5]
    ]

    on_master = dict(bridge.export_weights(chunks, "cpu", only_master_rank=True))
    if rank == 0:
        hf_files.assert_same_bits(on_master, expected)
    else:
        assert on_master == dict.fromkeys(expected)
    renamed = dict(bridge.export_weights(chunks, converter=lambda k, v: (f"x.{k}", v) if "norm" in k else None))
    hf_files.assert_same_bits(renamed, {f"x.{k}": v for k, v in expected.items() if "norm" in k})

    # Two at once, and one that is given up half way.
    pair = [bridge.export_hf_weights(chunks, bucket_bytes=size) for size in (9_000, 30_000)]
    assert all(a[0] == b[0] and torch.equal(a[1], b[1]) for a, b in zip(*pair, strict=True))
    left_open = bridge.export_hf_weights(chunks, bucket_bytes=9_000)
    next(left_open)

    quantised = dict(bridge.export_hf_weights(chunks, quantize="fp8", bucket_bytes=9_000))
    if rank == ranks - 1:
        save_file({name: weight.clone() for name, weight in quantised.items()}, f"{out}/fp8.safetensors")
    bridge.save_weights(chunks, f"{out}/weights", max_shard_size="50KB")

    # A step changes the weights in place. What is kept between exports keeps no memory alive.
    for _ in range(2):
        for parameter in (each for chunk in inner for each in chunk.parameters()):
            parameter.neg_()
        expected = {name: -weight for name, weight in expected.items()}
        hf_files.assert_same_bits(dict(bridge.export_hf_weights(chunks)), expected)
    moved = inner[0].decoder.layers[0].mlp.router.weight
    if rank == 1:
        moved.data = moved.data.clone()
    hf_files.assert_same_bits(dict(bridge.export_hf_weights(chunks)), expected)
    if rank == 1:
        moved.data, left = moved.data.clone(), StorageWeakRef(moved.untyped_storage())
        assert left.expired()

    # Memory that has moved is found again, and what was exported before stays as it was.
    for parameter in (each for chunk in inner for each in chunk.parameters()):
        parameter.data = -parameter.data
    negated = dict(bridge.export_hf_weights(chunks, conversion_tasks=tasks, weight_dtype=torch.float32))
    hf_files.assert_same_bits(negated, {name: -weight.float() for name, weight in expected.items()})
    hf_files.assert_same_bits(dict(exported), expected)


@torch.no_grad()
def faults(rank, ranks, rendezvous, hf, wider, out):
    """Each fault reaches all ranks, and the next call works."""
    layout = join(rank, ranks, rendezvous, pp=2, vp=2)
    chunks, bridge = build(hf, layout), AutoBridge.from_hf_pretrained(hf)

    def fails(words):
        return pytest.raises(mbridge_native.Error, match=words)

    with fails("hold only 0 of the|missing"):
        bridge.load_hf_weights(chunks[:1] if rank == 0 else chunks)
    with fails("both hold the elements"):
        bridge.load_hf_weights([*chunks, chunks[0]] if rank == 1 else chunks)
    with fails("misshapen: .*linear_fc1"):
        bridge.load_hf_weights(chunks, wider)
    with fails("num_attention_heads=4"):
        bridge.load_hf_weights(build(hf, layout, num_attention_heads=4, num_query_groups=1, kv_channels=12))
    with fails("neither a Megatron-Core model"):
        bridge.load_hf_weights([torch.nn.Linear(1, 1)] if rank == 1 else chunks)
    assert all(weight.isnan().all() for weight in weights_of(chunks))

    bridge.load_hf_weights(chunks)
    with fails("has no adapter"):
        next(bridge.export_adapter_weights(chunks))
    with fails("same calls"):
        list(bridge.export_hf_weights(chunks, bucket_bytes=9_000 * (1 + rank)))
    weights = bridge.export_hf_weights(chunks, bucket_bytes=9_000)
    next(weights)
    if rank == 1:
        weights.close()
    else:
        with fails("rank 1: it gave up"):
            list(weights)
    Path(out, "file").touch()
    with fails("not a folder"):
        bridge.save_hf_pretrained(chunks, f"{out}/file")
    with fails("began from"):
        bridge.save_hf_pretrained(chunks, hf)
    storage = next(chunks[0].parameters()).untyped_storage()
    hf_files.assert_same_bits(dict(bridge.export_hf_weights(chunks)), hf_files.tensors(Path(hf)))
    storage.resize_(0 if rank == 0 else storage.size())
    with fails("offloaded"):
        list(bridge.export_hf_weights(chunks))


@torch.no_grad()
def copies(rank, ranks, rendezvous, hf):
    """A module whose factory offers copies of its weight, as older Megatron-Core's grouped experts do."""
    chunks = build(hf, join(rank, ranks, rendezvous, tp=2))
    usual = chunks[0].sharded_state_dict

    def with_copies():
        state = usual()
        for entry in state.values():
            if hasattr(entry, "build_fn"):
                entry.build_fn = lambda key, data, *rest, inner=entry.build_fn: inner(key, data.clone(), *rest)
        return state

    chunks[0].sharded_state_dict = with_copies
    bridge = AutoBridge.from_hf_pretrained(hf)
    bridge.load_hf_weights(chunks)
    del chunks[0].sharded_state_dict
    hf_files.assert_same_bits(dict(bridge.export_hf_weights(chunks)), hf_files.tensors(Path(hf)))


@torch.no_grad()
def without_gloo(rank, ranks, rendezvous, hf):
    """As when the world runs on NCCL. The first stage is in more groups than the second."""
    chunks = build(hf, join(rank, ranks, rendezvous, pp=2))
    dist.get_backend_config = lambda group: "cuda:nccl"
    dist.distributed_c10d.default_pg_timeout = timedelta(seconds=60)
    bridge = AutoBridge.from_hf_pretrained(hf)
    hf_files.assert_same_bits(
        dict(bridge.export_hf_weights(bridge.load_hf_weights(chunks))), hf_files.tensors(Path(hf))
    )


@torch.no_grad()
def overlapped_gather(rank, ranks, rendezvous, hf):
    """Each rank updates its own part of the parameters, as the distributed optimizer does."""
    [inner] = build(hf, join(rank, ranks, rendezvous))
    options = DistributedDataParallelConfig(
        use_distributed_optimizer=True, overlap_grad_reduce=True, overlap_param_gather=True
    )
    with torch.enable_grad():
        model = DistributedDataParallel(inner.config, options, inner)
    bridge = AutoBridge.from_hf_pretrained(hf)
    bridge.load_hf_weights(model)
    for bucket in (bucket for buffer in model.buffers for bucket in buffer.buckets):
        bucket.param_data.chunk(ranks)[rank].neg_()
    negated = {name: -weight for name, weight in hf_files.tensors(Path(hf)).items()}
    hf_files.assert_same_bits(dict(bridge.export_hf_weights(model)), negated)


@torch.no_grad()
def without_mtp(rank, ranks, rendezvous, hf, out):
    chunks = build(hf, join(rank, ranks, rendezvous), mtp_num_layers=None)
    bridge = AutoBridge.from_hf_pretrained(hf)
    bridge.save_hf_pretrained(bridge.load_hf_weights(chunks), f"{out}/saved")


@torch.no_grad()
def adapted(rank, ranks, rendezvous, hf, layout, settings, reloads, out):
    chunks = build(hf, join(rank, ranks, rendezvous, **layout), pad_to=4)
    bridge = AutoBridge.from_hf_pretrained(hf)
    peft = SwiftLoRA(settings) if "lora_rank" in settings else create_peft(settings)
    chunks = [chunk.eval() for chunk in peft(bridge.load_hf_weights(chunks), training=True)]
    for parameter in chunks[0].parameters():
        parameter.mul_(1 if parameter.requires_grad else torch.nan)
    bridge.load_hf_weights(chunks)
    adapter_server.randomise(chunks[0], rank)
    write_logits(chunks, hf, f"{out}/logits.safetensors")
    bridge.save_hf_pretrained(chunks, f"{out}/merged")
    bridge.save_hf_adapter(chunks, f"{out}/adapter", peft, base_model_name_or_path="some/base")
    hf_files.assert_same_bits(dict(bridge.export_hf_weights(chunks)), hf_files.tensors(Path(out, "merged")))
    hf_files.assert_same_bits(dict(bridge.export_weights(chunks)), hf_files.tensors(Path(hf)))
    factors = hf_files.tensors(Path(out, "adapter"))
    hf_files.assert_same_bits(dict(bridge.export_weights(chunks, peft_format=True)), factors)
    named = {f"base_model.model.{name}": weight for name, weight in bridge.export_adapter_weights(chunks)}
    hf_files.assert_same_bits(named, factors)

    trained = [parameter for parameter in chunks[0].parameters() if parameter.requires_grad]
    before = [parameter.clone() for parameter in trained]
    for parameter in trained:
        parameter.fill_(torch.nan)
    if not reloads:
        with pytest.raises(mbridge_native.Error, match="shared by several experts"):
            bridge.load_weights(chunks, f"{out}/adapter", peft_format=True)
        return
    bridge.load_weights(chunks, f"{out}/adapter", peft_format=True)
    assert all(torch.equal(*pair) for pair in zip(trained, before, strict=True))


def ending_together(job):
    def run(*arguments, **options):
        job(*arguments, **options)
        dist.barrier()

    return run


def serve(*jobs):
    vars(megatron_server).update({job.__name__: ending_together(job) for job in jobs})
    for line in sys.stdin:
        print("done" if megatron_server.serve(json.loads(line)) else "failed", flush=True)


if __name__ == "__main__":
    serve(round_trip, trainers_calls, faults, copies, without_gloo, overlapped_gather, without_mtp, adapted)
