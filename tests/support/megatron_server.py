"""Runs real Megatron on a CPU for the tests. Importing it takes seconds, so this does that once and forks.

Each line of input is a JSON request: a job's name, a number of ranks, its arguments and a log file.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
import warnings
from argparse import Namespace
from pathlib import Path

warnings.simplefilter("ignore")
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
sys.path.append(str(Path(__file__).parents[2] / "apps"))

# transformers probes for optional packages while it imports, and must not find the stand-ins.
import transformers.models.nemotron_h.modeling_nemotron_h  # noqa: E402
import transformers.models.qwen3_5.modeling_qwen3_5  # noqa: E402
import transformers.models.qwen3_5_moe.modeling_qwen3_5_moe  # noqa: E402
import transformers.models.qwen3_next.modeling_qwen3_next  # noqa: E402, F401

# isort: split
import megatron_oracle  # noqa: E402

# isort: split
import compare_logits  # noqa: E402
import torch  # noqa: E402
from megatron.training import checkpointing, initialize  # noqa: E402


def start_megatron_lm(rank, ranks, rendezvous, words):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(ranks), "LOCAL_RANK": "0"}
    sys.argv[1:] = words
    torch.distributed.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=ranks)
    initialize._compile_dependencies = lambda: None  # the data loader's C++ helper
    vars(torch.cuda)["manual_seed"] = lambda _: None

    def initialize_on_cpu():
        with patched(torch.cuda, device_count=lambda: 1):
            initialize.initialize_megatron(allow_no_cuda=True)

    compare_logits.initialize_megatron = initialize_on_cpu


@contextlib.contextmanager
def patched(module, **values):
    before = {name: getattr(module, name) for name in values}
    vars(module).update(values)
    yield
    vars(module).update(before)


def oracle(rank, ranks, rendezvous, **options):
    paths = {key: Path(options[key]) for key in ("hf_config", "checkpoint", "tokens", "output")}
    megatron_oracle.run_rank(rank, ranks, rendezvous, Namespace(command="logits", **(options | paths)))


def compare(rank, ranks, rendezvous, words):
    start_megatron_lm(rank, ranks, rendezvous, words)
    assert compare_logits.main() == 0, "the logits differ"


def resave(rank, ranks, rendezvous, words, file_format):
    """Loads --load, and saves it to --save as iteration 7, all with Megatron-LM's own code."""
    start_megatron_lm(rank, ranks, rendezvous, words)
    args = compare_logits.parse_and_validate_args()
    compare_logits.initialize_megatron()
    stages = range(args.virtual_pipeline_model_parallel_size) if args.virtual_pipeline_model_parallel_size else [None]
    model = [compare_logits.build_model(args, stage) for stage in stages]
    checkpointing.load_checkpoint(model, None, None)
    usual_metadata = checkpointing._build_sharded_state_dict_metadata
    checkpointing._build_sharded_state_dict_metadata = lambda *a, **k: (
        usual_metadata(*a, **k) | {"singleton_local_shards": file_format == "singleton"}
    )
    if file_format == "mp_rank":
        args.ckpt_format, args.use_dist_ckpt = "torch", False
    checkpointing.save_checkpoint(7, model, None, None, 0)


def run_rank(request, rank, rendezvous):
    os.setpgid(0, 0)  # so that the helper processes of Megatron's saver end with the rank
    torch.multiprocessing.get_context = lambda _=None: multiprocessing.get_context("fork")  # and start at once
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    status = 0
    try:
        torch.set_num_threads(1)
        globals()[request["job"]](rank, request["ranks"], rendezvous, **request["arguments"])
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def serve(request):
    with tempfile.TemporaryDirectory() as scratch:
        running = set()
        for rank in range(request["ranks"]):
            running.add(os.fork() or run_rank(request, rank, f"file://{scratch}/rendezvous"))
        failed = False
        while running:
            child, status = os.wait()
            running.remove(child)
            failed |= status != 0
            for group in [child, *(running if failed else ())]:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(group, signal.SIGKILL)
    return not failed


if __name__ == "__main__":
    for line in sys.stdin:
        print("done" if serve(json.loads(line)) else "failed", flush=True)
