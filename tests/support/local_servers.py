"""Servers on the loopback that keep to the routes, states and errors of vLLM 0.36 and SGLang 1.0, and run no model."""

import base64
import json
import math
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import torch

import hf_files

NCCL_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9, torch.float8_e4m3fn: 10}
SUM, BROADCAST = range(2)


class Refusal(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        owner, url = self.server.owner, urlsplit(self.path)
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        owner.requests.append(url.path)
        owner.keys_seen.add(self.headers.get("Authorization"))
        try:
            if owner.key and self.headers.get("Authorization") != f"Bearer {owner.key}":
                raise Refusal(401, f"bad key {self.headers.get('Authorization')}")
            if sent and self.headers.get("Content-Type") != "application/json":
                raise Refusal(415, "not JSON")
            route = getattr(owner, f"{self.command.lower()}{url.path.replace('/', '_')}", None)
            if route is None:
                raise Refusal(404, "Not Found")
            owner.meet_fault(url.path)
            status, body = 200, route(**dict(parse_qsl(url.query)), **json.loads(sent or "{}"))
        except Refusal as refusal:
            status, body = refusal.status, owner.error(refusal.message)
        except Exception as error:
            status, body = 500, owner.error(repr(error))
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Location", owner.redirects_to + url.path)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = answer

    def log_message(self, *arguments):
        pass


class Listener(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        pass  # the client gave up


class LocalServer:
    """`received` lists the weights or the adapter after each whole update. `faults` maps a route, or a step within
    one, to what its next uses meet: None, a Refusal, or a function that is run first."""

    redirects_to = ""

    def __init__(self, model: Path, key=None):
        self.model, self.key = model, key
        self.weights = hf_files.tensors(model)
        self.adapters, self.received, self.requests, self.completions, self.faults = {}, [], [], [], {}
        self.keys_seen = set()
        self.is_whole, self.cache_is_stale = True, False
        self.closing = threading.Event()
        self.listener = Listener(("127.0.0.1", 0), Handler)
        self.listener.owner = self
        self.url = f"http://127.0.0.1:{self.listener.server_port}"
        threading.Thread(target=self.listener.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.closing.set()
        self.listener.shutdown()
        self.listener.server_close()

    def hang(self):
        self.closing.wait()
        raise Refusal(500, "closed")

    def meet_fault(self, where):
        fault = self.faults[where].pop(0) if self.faults.get(where) else None
        if isinstance(fault, Refusal):
            raise fault
        if fault:
            fault()

    def get_v1_models(self):
        return {"data": [{"id": "served", "owned_by": self.kind, "root": str(self.model)}]}

    def read_folder(self, path):
        self.meet_fault("reading")
        assert Path(path).is_absolute() and Path(path).is_dir(), f"no folder {path}"
        return hf_files.tensors(Path(path))

    def take_weights(self, weights):
        assert weights.keys() == self.weights.keys()
        self.weights, self.is_whole = weights, True
        self.received.append(weights)

    def take_adapter(self, name, path):
        weights = self.read_folder(path)
        self.adapter_config = json.loads((Path(path) / "adapter_config.json").read_text())
        self.adapters[name] = Path(path)
        self.received.append(weights)

    def continue_prompt(self, adapter, prompt, most, stop_ids, settings):
        """Counts up from the prompt's last token."""
        assert self.is_whole and not self.cache_is_stale
        assert adapter is None or self.adapters[adapter].is_dir()
        self.completions.append(settings | {"adapter": adapter, "updates": len(self.received)})
        tokens = []
        while len(tokens) < most and not set(tokens) & set(stop_ids):
            tokens.append((prompt[-1] + len(tokens) + 1) % 200)
        return tokens, "stop" if tokens[-1] in stop_ids else "length"


class Worker:
    """One rank's end of stand_in_nccl."""

    def __init__(self, unique_id, rank, world_size):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(unique_id.split(b"\0")[0])
        self.socket.sendall(struct.pack("2q", rank, world_size))
        self.receive(SUM, torch.float32, [1])

    def receive(self, kind, dtype, shape):
        assert struct.unpack("3q", self.socket.recv(24, socket.MSG_WAITALL)) == (
            kind,
            NCCL_TYPES[dtype],
            math.prod(shape),
        )
        content = bytearray(self.socket.recv(math.prod(shape) * dtype.itemsize, socket.MSG_WAITALL))
        self.socket.sendall(b".")
        return torch.frombuffer(content, dtype=dtype).reshape(shape)


class Vllm(LocalServer):
    kind = "vllm"

    def __init__(self, model, workers=0, dev_mode=True, version="0.36.0", **options):
        """With `workers`, it was started for NCCL."""
        super().__init__(model, **options)
        self.worker_count, self.version = workers, version
        self.is_paused, self.arriving, self.workers = False, None, []
        if not dev_mode:
            self.get_server_info = self.post_reset_prefix_cache = self.post_pause = None

    def error(self, message):
        return {"error": {"message": message}}

    def is_fit(self):
        return self.is_whole and not self.is_paused and not self.cache_is_stale

    def get_version(self):
        return {"version": self.version}

    def get_server_info(self, config_format):
        assert config_format == "json"
        method = hf_files.config(self.model).get("quantization_config", {}).get("quant_method")
        transfer = {"backend": "nccl"} if self.worker_count else None
        return {"vllm_config": {"model_config": {"quantization": method}, "weight_transfer_config": transfer}}

    def get_is_paused(self):
        return {"is_paused": self.is_paused}

    def post_pause(self, mode, clear_cache):
        assert mode in ("abort", "wait", "keep")
        self.is_paused = True
        self.meet_fault("draining")

    def post_resume(self):
        self.is_paused = False

    def post_reset_prefix_cache(self, reset_external):
        self.cache_is_stale = False
        return {"success": True}

    def begin_reload(self):
        assert self.is_paused, "requests would run on half a model"
        self.is_whole, self.cache_is_stale = False, True

    def post_collective_rpc(self, method, kwargs):
        assert method == "reload_weights"
        self.begin_reload()
        self.take_weights(self.read_folder(kwargs["weights_path"]))
        return {"results": [None]}

    def post_v1_load_lora_adapter(self, lora_name, lora_path, load_inplace=False, is_3d_lora_weight=False):
        if lora_name in self.adapters and not load_inplace:
            raise Refusal(400, "already loaded")
        self.cache_is_stale |= lora_name in self.adapters and self.version != "0.36.0"
        self.adapter_is_3d = is_3d_lora_weight
        self.take_adapter(lora_name, lora_path)

    def get_get_world_size(self):
        return {"world_size": self.worker_count}

    def post_init_weight_transfer_engine(self, init_info):
        assert init_info.keys() == {"nccl_unique_id_b64", "rank_offset", "world_size"}
        unique_id = base64.b64decode(init_info["nccl_unique_id_b64"], validate=True)
        assert len(unique_id) == 128
        ranks = range(init_info["rank_offset"], init_info["rank_offset"] + self.worker_count)
        with ThreadPoolExecutor(self.worker_count) as threads:
            self.workers = list(threads.map(lambda rank: Worker(unique_id, rank, init_info["world_size"]), ranks))

    def post_shutdown_weight_transfer_engine(self):
        assert self.arriving is None
        self.workers = []

    def post_start_weight_update(self):
        assert self.arriving is None, "an update is already active"
        self.begin_reload()
        self.arriving = {}

    def post_update_weights(self, update_info):
        arriving, self.arriving = self.arriving, None  # a failure ends the update
        self.meet_fault("receiving")
        for name, dtype, shape in zip(*(update_info[key] for key in ["names", "dtype_names", "shapes"]), strict=True):
            assert name not in arriving
            copies = [{name: worker.receive(BROADCAST, getattr(torch, dtype), shape)} for worker in self.workers]
            hf_files.assert_same_bits(copies[-1], copies[0])
            arriving |= copies[0]
        self.arriving = arriving

    def post_finish_weight_update(self):
        arrived, self.arriving = self.arriving, None
        if arrived.keys() == self.weights.keys():  # vLLM says nothing of those that are missing
            self.take_weights(arrived)

    def post_v1_completions(self, model, prompt, n, max_tokens, stop_token_ids, return_token_ids, seed, **settings):
        if self.is_paused:
            raise Refusal(503, "Generation is paused")
        adapter, choices = None if model == "served" else model, []
        for index in range(n):
            own = settings | {"seed": seed + index}
            tokens, reason = self.continue_prompt(adapter, prompt, max_tokens, stop_token_ids, own)
            choices.insert(
                0, {"index": index, "token_ids": tokens if return_token_ids else None, "finish_reason": reason}
            )
        return {"choices": choices}


class Sglang(LocalServer):
    kind = "sglang"

    def error(self, message):
        return {"success": False, "message": message}

    def is_fit(self):
        return self.is_whole and not self.cache_is_stale and self.model.is_dir()

    def get_model_info(self):
        return {"model_path": str(self.model), "model_type": hf_files.config(self.model)["model_type"]}

    def post_update_weights_from_disk(self, model_path, load_format=None, flush_cache=True):
        try:
            self.take_weights(self.read_folder(model_path))
        except Refusal as refusal:
            self.is_whole = self.model.is_dir()  # it rolls back from there
            raise Refusal(400, refusal.message) from None
        self.model, self.cache_is_stale = Path(model_path), not flush_cache
        return {"success": True}

    def post_load_lora_adapter(self, lora_name, lora_path):
        if lora_name in self.adapters:
            raise Refusal(400, "already loaded")
        self.take_adapter(lora_name, lora_path)
        return {"success": True}

    def post_unload_lora_adapter(self, lora_name):
        if not self.adapters.pop(lora_name, None):
            raise Refusal(400, "does not exist")
        return {"success": True}

    def post_generate(self, input_ids, sampling_params, lora_path=None):
        answers = []
        for prompt, settings in zip(input_ids, sampling_params, strict=True):
            stop_ids = [] if settings["ignore_eos"] else settings["stop_token_ids"]
            own = settings | {"seed": settings["sampling_seed"]}
            tokens, reason = self.continue_prompt(lora_path, prompt, settings["max_new_tokens"], stop_ids, own)
            answers.append({"output_ids": tokens, "meta_info": {"finish_reason": {"type": reason}}})
        return answers
