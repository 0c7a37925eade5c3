"""The op suite's recipes in PyTorch: the oracle for the references in float64, and the peer of the benchmarks.

A recipe maps settings and inputs to results. Gradients come from autograd: input `dy` is the gradient of result `y`,
a result named `objective` is differentiated as it is, and the gradient of input `x` is the result `dx`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_microscaling import mxfp8, noise_like, nvfp4

Settings = dict[str, Any]
Tensors = dict[str, Tensor]


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def by_document(s: Settings, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    lengths = s["documents"]
    return [tensors] if len(lengths) == 1 else list(zip(*(tensor.split(lengths) for tensor in tensors), strict=True))


def with_final_states(s: Settings, y: Tensor, states: list[Tensor], shape: tuple[int, int]) -> Tensors:
    if s.get("states") not in ("out", "both", "in_place"):
        return {"y": y}
    name = "state" if s["states"] == "in_place" else "final_state"
    return {"y": y, name: torch.stack(states).reshape(-1, *shape).squeeze(1)}


def join(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def add(s: Settings, t: Tensors) -> Tensors:
    y = s.get("scale", 1) * t["a"] + t["b"].unsqueeze(1)
    return {"y": y, "widened": y, "shifted": y + t["a"][:1]}


def embedding(s: Settings, t: Tensors) -> Tensors:
    first = s.get("first_id", 0)
    return {"y": F.embedding(t["ids"][0], F.pad(t["table"], (0, 0, first, first)) if first else t["table"])}


def linear(s: Settings, t: Tensors) -> Tensors:
    x, loads = t["x"], s.get("loads")
    if not loads:
        y = F.linear(x, t["weight"])
    elif x.dtype == torch.bfloat16:
        y = torch._grouped_mm(x, t["weight"].view(len(loads), -1, x.shape[1]).mT, offs=t["offsets"][0, 1:].int())
    else:
        *pieces, spare = x.split([*loads, s["tokens"]])
        products = [
            F.linear(piece, weight) for piece, weight in zip(pieces, t["weight"].chunk(len(loads)), strict=True)
        ]
        y = torch.cat([*products, spare.new_zeros(len(spare), s["outputs"])])
    if "scale" in s:
        y = y * s["scale"]
    if "bias" in t and loads:
        y = y + F.pad(t["bias"].repeat_interleave(t["offsets"][0].diff(), 0), (0, 0, 0, s["tokens"]))
    elif "bias" in t:
        y = y + t["bias"]
    return {"y": y + t["y"] if "y" in t else y}


def rescale(s: Settings, t: Tensors) -> Tensors:
    def by_row(columns: Tensor) -> Tensor:
        if "loads" not in s:
            return columns
        return F.pad(columns.repeat_interleave(t["offsets"][0].diff(), 0), (0, 0, 0, s["tokens"]))

    y = t["x"] * by_row(s.get("scale", 1) * t["magnitude"] * t["inverse_rms"])
    return {"y": y + by_row(t["bias"]) if "bias" in t else y}


def dropout(s: Settings, t: Tensors) -> Tensors:
    return {"y": t["x"] * (noise_like(t["x"], 7, False) >= s["probability"]) / (1 - s["probability"])}


def fp8_linear(s: Settings, t: Tensors) -> Tensors:
    results = {}

    def encode(name: str, transposed: bool) -> Tensor:
        x = t[name].detach().float()
        x, key = (x.T, name + "t") if transposed else (x, name)
        dtype = torch.float8_e5m2 if name == "dy" and s["scaling"] != "blocks" else torch.float8_e4m3fn
        largest = torch.tensor(torch.finfo(dtype).max, device=x.device)
        if s["scaling"] == "delayed":
            scale, history = t[name + "_scale"].float(), t[name + "_history"][0].float()
            newest = torch.maximum(history[0], x.abs().max())
            results[name + "_history"] = torch.stack([0 * newest, newest, history[1]])
            results[name + "_scale"] = 2 * torch.maximum(newest, history.max()) / largest
        elif s["scaling"] == "current":
            scale = results[key + "_scales"] = (x.abs().max() / largest).clamp(min=2.0**-126)
        else:
            block = (128 if name == "weight" else 1, 128)
            amax = F.max_pool2d(x.abs()[None], block, ceil_mode=True)[0]
            scales = torch.exp2(torch.ceil(torch.log2((amax / largest).double()))).float()
            results[key + "_scales"] = F.pad(scales, (0, -scales.shape[1] % 4)) if name == "weight" else scales.T
            scale = scales.repeat_interleave(block[0], 0).repeat_interleave(128, 1)[: x.shape[0], : x.shape[1]]
        results[key + "_codes"] = (x * scale.reciprocal()).clamp(-largest, largest).to(dtype).double()
        return results[key + "_codes"] * scale

    results["y"] = encode("x", False) @ encode("weight", False).T + (t["bias"].detach() if "bias" in t else 0)
    results["dx"] = encode("dy", False) @ encode("weight", True).T
    results["dweight"] = encode("dy", True) @ encode("x", True).T
    return results


def microscaled_linear(s: Settings, t: Tensors) -> Tensors:
    results = {}

    def encode(name: str, transposed: bool) -> Tensor:
        x, key = (t[name].T, name + "t") if transposed else (t[name], name)
        if s["format"] == "mxfp8":
            values, parts = mxfp8(x.float())
        elif s.get("plain"):
            values, parts = nvfp4(x.float())
        else:
            dtype = torch.bfloat16 if s["precision"] == "bf16" else torch.float32
            rotate_into = dtype if transposed and name != "weight" else None
            values, parts = nvfp4(x.float(), name == "weight", rotate_into, (7, transposed) if name == "dy" else None)
        results.update({f"{key}_{part}": tensor for part, tensor in parts.items()})
        return values

    results["y"] = encode("x", False) @ encode("weight", False).T + t.get("bias", 0)
    results["dx"] = encode("dy", False) @ encode("weight", True).T
    results["dweight"] = encode("dy", True) @ encode("x", True).T
    return results


def norm(s: Settings, t: Tensors) -> Tensors:
    epsilon = s.get("epsilon", 1e-6)
    if "gate" in t:
        return {"y": F.rms_norm(t["x"] * F.silu(t["gate"]), (s["width"],), eps=epsilon) * t["weight"]}
    total = t["x"] + t["residual"] if "residual" in t else t["x"]
    y = F.rms_norm(total, (s["width"],), t["weight"][0], epsilon)
    return {"y": y, "sum": total} if "residual" in t else {"y": y}


def rope(s: Settings, t: Tensors) -> Tensors:
    turned = s.get("turned", s["width"])
    kept, x = t["x"].split([s["width"] - turned, turned], -1)
    cos, sin = t["table"][t["positions"][0]].unsqueeze(1).to(x.dtype).chunk(2, -1)
    a, b = (x[..., 0::2], x[..., 1::2]) if s.get("interleaved") else x.chunk(2, -1)
    y = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if s.get("interleaved") else -2).flatten(-2)
    return {"y": torch.cat([kept, y], -1) if turned < s["width"] else y}


def centre(_: Settings, t: Tensors) -> Tensors:
    return {"y": t["x"] - t["x"].mean(-1, keepdim=True)}


def activation(s: Settings, t: Tensors) -> Tensors:
    if s["kind"] == "relu_squared":
        return {"y": F.relu(t["x"]).square()}
    if s["kind"].startswith("gelu"):
        return {"y": F.gelu(t["x"], approximate="tanh" if s["kind"] == "gelu_tanh" else "none")}
    gate, up = t["x"].chunk(2, -1)
    if s["kind"] == "swiglu":
        return {"y": F.silu(gate) * up}
    if s["kind"] == "sigmoid_gate":
        return {"y": gate.sigmoid() * up}
    gate = gate.clamp(max=7.01)
    return {"y": gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7.01, 7.01) + 1)}


def attention(s: Settings, t: Tensors) -> Tensors:
    heads, width, lengths = s["heads"], s["width"], s["documents"]
    s = {"kv_heads": heads, "value_width": width, **s}
    kv_heads, value_width = s["kv_heads"], s["value_width"]
    counts = [length + earlier for length, earlier in zip(lengths, s.get("earlier", [0] * len(lengths)), strict=True)]
    rooms = [count + s.get("spare", 0) for count in counts]
    documents = zip(t["q"].split(lengths), t["kv"].split(rooms), counts, strict=True)
    pieces = []
    for queries, kv, count in documents if len(lengths) > 1 else [(t["q"], t["kv"], counts[0])]:
        if len(queries) == 0:
            continue
        both = kv[:count] if "spare" in s else kv
        if s.get("interleaved"):
            k, v = both.unflatten(1, (kv_heads, -1)).split([width, value_width], -1)
        else:
            k, v = (x.unflatten(1, (kv_heads, -1)) for x in both.split([kv_heads * width, kv_heads * value_width], -1))
        q, k, v = (x[None].transpose(1, 2) for x in (queries, k, v))
        mask = None
        if "window" in s or "earlier" in s or "sinks" in t:
            earlier = count - len(queries)
            seen = q.new_ones(len(queries), count).tril(earlier).triu(earlier + 1 - s.get("window", count))
            mask = seen.log().expand(heads, -1, -1)
        if mask is not None and "sinks" in t:
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
            mask = torch.cat([mask, t["sinks"].to(q.dtype).view(heads, 1, 1).expand(-1, len(queries), 1)], -1)
        causal = mask is None and not s.get("both_ways")
        pieces.append(
            F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True).squeeze(0).transpose(0, 1)
        )
    return {"y": join(pieces)}


def route(s: Settings, t: Tensors) -> Tensors:
    scores = t["logits"].sigmoid() if s.get("sigmoid") else t["logits"].softmax(-1)
    merits = (scores + t["bias"] if "bias" in t else scores).detach()
    if "groups" in s:
        grouped = merits.unflatten(1, (s["groups"], -1))
        kept = grouped.topk(s.get("group_best", 2)).values.sum(-1).topk(s["kept_groups"]).indices
        merits = (grouped + torch.full_like(grouped[..., 0], -math.inf).scatter(1, kept, 0)[..., None]).flatten(1)
    experts = merits.topk(s["top_k"]).indices
    weights = scores.gather(1, experts)
    if s.get("normalize"):
        weights = weights / weights.sum(-1, keepdim=True)
    results = {"experts": experts, "weights": weights * s.get("scale", 1)}
    if "counts" in t:
        results["probabilities"] = scores / scores.sum(-1, keepdim=True)
        results["objective"] = s["balance"] * (results["probabilities"] * t["counts"]).sum()
    return results


def capacity(s: Settings, t: Tensors) -> Tensors:
    real = s["tokens"] - s.get("padding", 0)
    experts = t["experts"].view(-1, s["top_k"]).long()
    table = t["weights"].new_full((real, s["experts"]), -1)
    table.scatter_(1, experts[:real], t["weights"].view_as(experts)[:real])
    places = table.argsort(dim=0, descending=True, stable=True).argsort(0).gather(1, experts[:real])
    kept = torch.full_like(experts, -1)
    kept[:real] = experts[:real].where(places < s["capacity"], -1)
    return {"kept": kept}


def dispatch(s: Settings, t: Tensors) -> Tensors:
    local, top_k = s["local" if "local" in s else "experts"], s["top_k"]
    experts = t["experts"].flatten() - s.get("first_expert", 0)
    drops = "local" in s or "capacity" in s
    if drops:
        chosen = experts[:, None] == torch.arange(local, device=experts.device)
        counts = chosen.sum(0)
        kept = (chosen & (chosen.cumsum(0) <= s.get("capacity", len(experts)))).any(1)
        experts = experts.where(kept, local)
    ordered, order = experts.sort(stable=True)
    offsets = torch.searchsorted(ordered, torch.arange(local + 1, device=experts.device))
    slots = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
    rows, picked = t["x"][order // top_k], t["results"][slots]
    if drops:
        rows, picked, slots = rows * kept[order, None], picked * kept[:, None], slots.where(kept, -1)
    y = (picked.view(-1, top_k, s["width"]) * t["weights"].to(picked.dtype)[..., None]).sum(1)
    y = y + t["addend"] if "addend" in t else y
    return {"slots": slots, "offsets": offsets, "counts": counts if drops else offsets.diff(), "rows": rows, "y": y}


def convolution(s: Settings, t: Tensors) -> Tensors:
    weight, bias = t["weight"][:, None], t["bias"][0] if "bias" in t else None
    kept, initial = weight.shape[-1] - 1, t.get("initial_state", t.get("state"))
    pieces, finals = [], []
    for d, (x,) in enumerate(by_document(s, t["x"])):
        inputs = x if initial is None else torch.cat([initial[d].view(kept, -1), x])
        finals.append(F.pad(inputs[-kept:], (0, 0, max(0, kept - len(inputs)), 0)))
        if len(x):
            filtered = F.conv1d(inputs.T[None], weight, bias, padding=kept, groups=s["width"])
            pieces.append(filtered[0, :, len(inputs) - len(x) : len(inputs)].T)
    return with_final_states(s, F.silu(join(pieces)), finals, (kept, s["width"]))


def decays(log_decays: Tensor) -> Tensor:
    """[..., L] to [..., to, from]: the product of the decays after `from`, up to `to`."""
    total = log_decays.cumsum(-1)
    reaches = torch.ones(total.shape[-1], total.shape[-1], dtype=torch.bool, device=total.device).tril()
    return (total[..., :, None] - total[..., None, :]).masked_fill(~reaches, -math.inf).exp()


def scan(s: Settings, t: Tensors) -> Tensors:
    """By chunks of 128 tokens, as the Mamba-2 paper has it, with each step a batched matrix product."""
    steps = F.softplus(wide(t["dt"]) + t["dt_bias"]).clamp(s.get("least_step", 0), s.get("greatest_step", math.inf))
    pieces, finals, initial = [], [], t.get("initial_state", t.get("state"))
    shared = (t[name].view(len(steps), s["groups"], -1) for name in "bc")
    for d, document in enumerate(by_document(s, t["x"], steps, *shared)):
        tokens = len(document[0])
        x, step, b, c = (
            F.pad(v, (0, 0) * (v.dim() - 1) + (0, -tokens % 128 if tokens else 128)).unflatten(0, (-1, 128))
            for v in document
        )
        # Axes: chunk z, tokens i and j, group g, head of the group h, head width p, state n.
        u = (x * step[..., None]).to(x.dtype).unflatten(2, (s["groups"], -1))
        log_decays = (-step * t["a_log"].exp()).unflatten(2, (s["groups"], -1)).permute(0, 2, 3, 1)
        inside = decays(log_decays)
        mix = (torch.einsum("zign,zjgn->zgij", c, b)[:, :, None] * inside).to(x.dtype)
        y = torch.einsum("zghij,zjghp->zighp", mix, u)
        leaving = torch.einsum(
            "zjghp,zjgn->zghpn", u * inside[..., -1, :].permute(0, 3, 1, 2)[..., None].to(x.dtype), b
        )
        across = decays(F.pad(log_decays.sum(-1).permute(1, 2, 0), (1, 0))).to(x.dtype)
        states = torch.einsum("ghyz,zghpn->yghpn", across[..., : None if "states" in s else -1, 1:], leaving)
        if initial is not None:
            start = initial[d].view_as(leaving[0]).to(x.dtype)
            states = states + torch.einsum("ghy,ghpn->yghpn", across[..., 0], start)
        entering = states[: len(leaving)]
        finals.append(wide(states[-1]))
        from_entry = log_decays.cumsum(-1).exp().permute(0, 3, 1, 2)[..., None].to(x.dtype)
        y = y + torch.einsum("zign,zghpn->zighp", c, entering) * from_entry
        pieces.append(y.flatten(2, 3).flatten(0, 1)[:tokens])
    y = join(pieces) + t["skip"].to(t["x"].dtype).T * t["x"]
    return with_final_states(s, y, finals, (s["heads"] * s["width"], s["state"]))


def sharded_loss(s: Settings, t: Tensors) -> Tensors:
    labels = t["labels"][0]
    losses = F.cross_entropy(wide(t["logits"]), labels, reduction="none")
    shards = {"low_losses": losses * (labels < s["cut"]), "high_losses": losses * (labels >= s["cut"])}
    return {"losses": losses, "log_sums": t["logits"].logsumexp(-1), "objective": 0.5 * losses.sum(), **shards}


def linear_loss(s: Settings, t: Tensors) -> Tensors:
    losses = F.cross_entropy(wide(F.linear(t["x"], t["weight"])), t["labels"][0], reduction="none")
    return {"losses": losses, "objective": 0.5 * losses.sum()}


def divergence(s: Settings, t: Tensors) -> Tensors:
    p, q, beta = wide(t["logits"]).log_softmax(-1), wide(t["teacher_logits"]).log_softmax(-1), s["beta"]

    def kl(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return F.kl_div(b, a, reduction="none", log_target=True).sum(-1)

    m = ((1 - beta) * p.exp() + beta * q.exp()).log()
    losses = kl(q, p) if beta == 0 else kl(p, q) if beta == 1 else beta * kl(q, m) + (1 - beta) * kl(p, m)
    return {"losses": losses, "objective": 0.5 * losses.sum()}


def adamw(s: Settings, t: Tensors) -> Tensors:
    """In place. A step whose gradients are not finite is skipped, as PyTorch's gradient scaler does."""
    master, gradient = t["master"], t["gradient"]
    squares = torch.linalg.vector_norm(gradient).square() + s.get("others", 0)
    if math.isfinite(s.get("others", 0)):
        divisor = 2 * ((0.5 * squares.sqrt() + 1e-6) / s.get("max_norm", math.inf)).clamp(min=1)
        if not master.is_cuda or master.dtype != torch.float32:
            gradient /= divisor
        optimizer = torch.optim.AdamW([master], lr=0.1, betas=(0.9, 0.95), eps=1e-3, weight_decay=0.1, fused=True)
        if master.is_cuda and master.dtype == torch.float32:
            optimizer.grad_scale = divisor  # type: ignore[attr-defined, unused-ignore]
        step = master.new_full((), s.get("step", 1) - 1, dtype=torch.float32)
        optimizer.state[master] = {"step": step, "exp_avg": t["mean"], "exp_avg_sq": t["variance"]}
        master.grad = gradient
        optimizer.step()
    gradient.zero_()
    return {**t, "weight": master.bfloat16(), "sum_squares": squares}


RECIPES: dict[str, Callable[[Settings, Tensors], Tensors]] = {
    recipe.__name__: recipe
    for recipe in (
        activation,
        adamw,
        add,
        attention,
        capacity,
        centre,
        convolution,
        dispatch,
        divergence,
        dropout,
        embedding,
        fp8_linear,
        linear,
        linear_loss,
        microscaled_linear,
        norm,
        rescale,
        rope,
        route,
        scan,
        sharded_loss,
    )
}
