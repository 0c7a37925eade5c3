"""The FP8 and FP4 recipes, emulated on the CPU."""

import statistics

import pytest
import torch

import hf_files
import training

FP8 = [f"bf16_with_fp8_{scaling}_scaling_mixed" for scaling in ("delayed", "current", "subchannel")]
RECIPES = [*FP8, "bf16_with_mxfp8_mixed", "bf16_with_nvfp4_mixed"]
ALL_LAYERS = {"model.first_last_layers_bf16": False}


def chain_rows(count=800):
    """Each token has four possible successors, so the loss falls to log 4 and no further."""
    generator = torch.Generator().manual_seed(0)
    successors = torch.randint(3, 200, (200, 4), generator=generator).tolist()
    rows = []
    for choices in torch.randint(4, (count, 40), generator=generator).tolist():
        ids = [3 + len(rows) % 197]
        for choice in choices:
            ids.append(successors[ids[-1]][choice])
        rows.append({"input_ids": ids})
    return rows


@pytest.mark.parametrize("family", ["llama", "nemotron_h"])
def test_each_recipe_tracks_bf16(hf_model, new_run, family):
    keys = {"model.config": hf_model(family, hidden_size=64), "train.train_iters": 100, "train.global_batch_size": 8}
    keys |= ALL_LAYERS | {"optimizer.adam_eps": 1e-8, "optimizer.lr": 3e-3}

    def curve(recipe):
        run = new_run(None, keys | {"mixed_precision": recipe}, chain_rows(), recipe).train()
        assert ("emulated" in run.log) == (recipe != "bf16_mixed")
        return [statistics.mean(run.metrics("loss")[first : first + 10]) for first in range(0, 100, 10)]

    expected = curve("bf16_mixed")
    assert expected[-1] < 2
    for recipe in RECIPES:
        found = curve(recipe)
        assert found != expected
        assert found == pytest.approx(expected, rel=0.05 if "nvfp4" in recipe else 0.02), recipe


class InFp8(torch.autograd.Function):
    """Transformer Engine's linear layer with one scale a tensor. `scale_for` gives an operand's."""

    @staticmethod
    def rounded(x, dtype, scale_for, operand):
        top = torch.finfo(dtype).max
        scale = scale_for(operand, x.abs().max()) / top
        return (x / scale).clamp(-top, top).to(dtype).float() * scale

    @staticmethod
    def forward(context, x, weight, scale_for):
        context.scale_for = scale_for
        context.x = InFp8.rounded(x, torch.float8_e4m3fn, scale_for, "input")
        context.weight = InFp8.rounded(weight, torch.float8_e4m3fn, scale_for, "weight")
        return context.x @ context.weight.T

    @staticmethod
    def backward(context, dy):
        dy = InFp8.rounded(dy, torch.float8_e5m2, context.scale_for, "gradient")
        return dy @ context.weight, dy[0].T @ context.x[0], None


def test_fp8_gradients_are_those_of_its_formula_and_not_of_bf16(hf_model, new_run):
    """BF16 moves some values across a rounding boundary, so the noise is only alike. Unrelated noise would give 1.4."""
    hf = hf_model("nemotron_h", hybrid_override_pattern="-")
    keys = {
        "mixed_precision": FP8[1],
        "train.train_iters": 1,
        "train.global_batch_size": 1,
        "train.micro_batch_size": 1,
    }
    ids = list(range(5, 53))
    run = new_run(hf, keys | ALL_LAYERS | {"optimizer.clip_grad": 0}, [{"input_ids": ids, "labels": ids}]).train()
    ours = 10 * run.stored()["optimizer.state.exp_avg.decoder.layers.0.mlp.linear_fc2.weight"]

    def gradient(in_fp8):
        model = hf_files.load(hf)
        mlp = model.model.layers[0].mixer
        for layer in (mlp.up_proj, mlp.down_proj) if in_fp8 else ():
            layer.forward = lambda x, layer=layer: InFp8.apply(x.bfloat16().float(), layer.weight, lambda _, top: top)
        training.token_loss(model, run.rows).backward()
        return mlp.down_proj.weight.grad

    assert (ours - gradient(in_fp8=True)).norm() < 0.85 * (ours - gradient(in_fp8=False)).norm()


def test_delayed_scales_come_from_the_largest_magnitudes_of_earlier_steps(hf_model, new_run):
    hf = hf_model()
    run = new_run(hf, {"mixed_precision": FP8[0], "train.train_iters": 3}).train()
    states = run.stored("optimizer.fp8_scales.")
    assert len(states) == 2 * 4
    for state in states.values():
        assert (state[:, 2:5] > 0).all() and (state[:, 5:] == 0).all()
        torch.testing.assert_close(state[:, 0], state[:, 1:].amax(1) / torch.tensor([448, 448, 57344]))
    first_weight = hf_files.tensors(hf)["model.layers.1.mlp.down_proj.weight"].abs().max()
    assert states["optimizer.fp8_scales.decoder.layers.1.mlp.linear_fc2.weight"][1, 4] == first_weight


def test_outer_layers_stay_in_bf16_on_request(hf_model, new_run):
    keys = {"mixed_precision": FP8[0], "model.first_last_layers_bf16": True, "model.num_layers_at_end_in_bf16": 2}
    states = new_run(hf_model(num_hidden_layers=5), keys).train().stored("optimizer.fp8_scales.")
    assert {name.split(".")[4] for name in states} == {"1", "2"}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        ({"peft.type": "lora", "model.recompute_granularity": "full"}, []),
        ({"ddp.data_parallel_sharding_strategy": "optim_grads_params"}, ["--nproc-per-node", 4, "--tp", 2, "--ep", 2]),
    ],
)
def test_with_experts_adapters_and_ranks_the_gradient_stays_near_that_of_bf16(hf_model, new_run, recipe, keys, flags):
    hf = hf_model("gpt_oss", num_experts_per_tok=4)  # all experts, so that rounding changes no choice
    exact, rounded = (
        new_run(hf, keys | ALL_LAYERS | {"mixed_precision": name}, name=name).train({}, *flags, "--in-process")
        for name in ("bf16_mixed", recipe)
    )
    a, b = training.all_gradients(exact), training.all_gradients(rounded)
    assert (0.6 if "nvfp4" in recipe else 0.96) < torch.cosine_similarity(a, b, 0) < 0.9999


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_gpu_kernels_follow_each_recipe_alike(hf_model, new_run, recipe):
    hf, rows = hf_model("qwen3_moe", num_hidden_layers=1), training.random_rows(longest=6)
    keys = ALL_LAYERS | {"mixed_precision": recipe}
    cpu, gpu = (new_run(hf, keys, rows, device).train({}, "--device", device) for device in ("cpu", "emulator"))
    assert gpu.metrics("loss") == pytest.approx(cpu.metrics("loss"), rel=0.02)
    assert gpu.metrics("grad_norm") == pytest.approx(cpu.metrics("grad_norm"), rel=0.1)
