"""Any layout gives the result of one rank."""

import os
import random
import re
import shutil

import pytest

import hf_files
import mtp_models
import training
from mpi_jobs import LOOPBACK, finish, launch, run_on_two_hosts

needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")

DEEP = {"num_hidden_layers": 5, "head_dim": 8}
MODELS = {
    "tied": lambda save: save("llama", tie_word_embeddings=True, attention_bias=True, mlp_bias=True, **DEEP),
    "qwen3_moe": lambda save: save("qwen3_moe", num_experts=8, mlp_only_layers=[2], **DEEP),
    "gpt_oss": lambda save: save("gpt_oss", **DEEP),
    "deepseek-mtp": lambda save: mtp_models.deepseek(save, depth=2, tie_word_embeddings=False),
    "nemotron-mtp": lambda save: mtp_models.nemotron(save, mamba_num_heads=8, n_groups=4, ssm_state_size=8),
    "latent-moe": lambda save: save("nemotron_h", hybrid_override_pattern="ME*EM-", moe_latent_size=24),
}
LIVELY = {"model.moe_aux_loss_coeff": 0.5, "model.moe_router_bias_update_rate": 0.02, "optimizer.weight_decay": 0.1}


def draw_work(draw):
    batch = draw.choice([8, 16, 24])
    keys = LIVELY | {"train.global_batch_size": batch, "train.micro_batch_size": draw.choice([1, 1, 2])}
    keys |= {"train.train_iters": None, "dataset.validation_split": 0.1, "dataset.packing": draw.random() < 0.3}
    keys |= draw.choice([{}, {}, {"peft.type": "lora"}, {"peft.type": "dora", "peft.target_modules": "all-linear"}])
    keys |= draw.choice([{}, {}, {"model.moe_expert_capacity_factor": 0.8}])
    keys["model.moe_token_drop_policy"] = "position" if batch == 8 else "probs"
    return keys, training.random_rows(2 * batch - 3, longest=draw.choice([7, 30]), seed=batch)


def draw_layout(draw, has_experts):
    ranks = left = draw.choice([2, 3, 4, 4, 6, 8, 8, 8])

    def divisor(number):
        return draw.choice([each for each in range(1, number + 1) if number % each == 0])

    sizes = {}
    for name in draw.sample(["pipeline_model", "tensor_model", "context"], 3):
        left //= sizes.setdefault(name, divisor(left))
    stage = ranks // sizes["pipeline_model"]
    if has_experts:
        sizes["expert_model"] = divisor(stage)
        sizes["expert_tensor"] = divisor(stage // sizes["expert_model"])
    keys = {f"model.{name}_parallel_size": size for name, size in sizes.items()}
    if sizes["pipeline_model"] > 1:
        keys["model.virtual_pipeline_model_parallel_size"] = draw.choice([1, 2])
        keys["model.num_layers_in_first_pipeline_stage"] = draw.choice([None, None, 0, 1])
        keys["model.num_layers_in_last_pipeline_stage"] = draw.choice([None, None, 0, 2])
    keys["ddp.data_parallel_sharding_strategy"] = draw.choice(["no_shard", "optim", "optim_grads_params"])
    keys["model.recompute_granularity"] = draw.choice(["none", "selective", "full"])
    return ranks, keys | {"model.moe_arrival_factor": 8, "model.moe_dispatch_waves": draw.choice([1, 2, 3])}


def train_under_a_random_layout(run, draw, has_experts, keys):
    for _ in range(200):
        ranks, layout = draw_layout(draw, has_experts)
        result = run.mbridge.attempt(*run.words(keys | layout, "--nproc-per-node", ranks, "--in-process"))
        if result.returncode == 0:
            print(ranks, layout)
            return
        assert re.search(r"the layout .* cannot be: |no multiple of micro_batch_size", result.stderr), (
            ranks,
            layout,
            result.stderr,
        )
    pytest.fail("no layout was accepted")


def assert_same_run(run, expected):
    for key in ("loss", "grad_norm", "mtp_loss", "balance_loss", "worst_expert_load", "validation_loss", "tokens"):
        assert run.metrics(key) == pytest.approx(expected.metrics(key), rel=2e-4), key
    training.assert_close_in_norm(run.stored(), expected.stored())


@pytest.mark.parametrize("seed", range(int(os.environ.get("MBRIDGE_LAYOUTS", "8"))))
@pytest.mark.parametrize("model", MODELS)
def test_random_layouts_give_one_ranks_gradients_and_resume_under_others(hf_model, new_run, model, seed):
    draw = random.Random(f"{model} {seed}")
    hf = MODELS[model](hf_model)
    keys, rows = draw_work(draw)
    print(keys)
    run = new_run(hf, keys, rows)
    train_under_a_random_layout(run, draw, model != "tied", {"train.exit_interval": 1})
    train_under_a_random_layout(run, draw, model != "tied", {"checkpoint.load": run.folder})
    assert_same_run(run, new_run(hf, keys, rows, "alone").train())


def test_pretraining_starts_from_the_same_weights_under_any_layout(hf_model, new_run):
    keys = {"model.config": hf_model("nemotron_h")}
    run = new_run(None, keys).train(
        {}, "--nproc-per-node", 4, "--tp", 2, "--pp", 2, "--ep", 2, "--etp", 1, "--in-process"
    )
    assert_same_run(run, new_run(None, keys, name="alone").train())


def test_ranks_on_the_gpu_kernels(hf_model, new_run):
    hf, rows = hf_model("nemotron_h"), training.random_rows(longest=7)
    flags = ["--nproc-per-node", 4, "--tp", 2, "--pp", 2, "--ep", 2, "--etp", 1, "--in-process", "--device", "emulator"]
    assert_same_run(new_run(hf, LIVELY, rows).train({}, *flags), new_run(hf, LIVELY, rows, "alone").train())


def test_a_rank_whose_experts_get_no_token_goes_on(hf_model, new_run):
    hf = hf_model("deepseek_v3")
    weights = hf_files.tensors(hf)
    weights["model.layers.1.mlp.gate.e_score_correction_bias"][:8] = 10
    hf_files.write_tensors(hf, weights)
    flags = ["--nproc-per-node", 2, "--ep", 2, "--in-process"]
    run = new_run(hf).train({}, *flags)
    assert min(run.metrics("idle_experts")) >= 0.5
    assert_same_run(run, new_run(hf, name="alone").train())


def test_experts_without_room_end_the_run_with_a_save_that_goes_on_exactly(hf_model, new_run):
    hf, flags = hf_model("deepseek_v3"), ["--nproc-per-node", 2, "--ep", 2, "--in-process"]
    weights = hf_files.tensors(hf)
    weights["model.layers.1.mlp.gate.e_score_correction_bias"][:8] = 10
    hf_files.write_tensors(hf, weights)
    rows = [*training.random_rows(4, longest=9), *[{"input_ids": list(range(40))}] * 4]
    run = new_run(hf, rows=rows)
    run.refuses(
        {"model.moe_arrival_factor": 1}, *flags, naming=["after iteration 1", "2.0 times", "moe_arrival_factor"]
    )
    assert run.iterations() == [1]
    hf_files.assert_same_bits(
        run.resume({}, *flags).stored(), new_run(hf, {}, rows, "roomy").train({}, *flags).stored()
    )


@needs_mpi
def test_ranks_that_see_other_weights_do_not_splice_them(mbridge, hf_model, new_run, tmp_path):
    for seed, node in enumerate("ab"):
        hf_model(name=f"{node}/model", seed=seed)
    words = new_run("model").words()
    second = [":", "-n", 1, "-wdir", tmp_path / "b", *mbridge.command(*words)]
    process = launch(mbridge, 1, *words, *second, how=[*LOOPBACK, "-wdir", tmp_path / "a"])
    assert "differ in the weights" in finish(process, status=1)[1]


@needs_mpi
def test_a_checkpoint_of_four_processes_runs_in_megatron_core_under_another_layout(hf_model, new_run, megatron):
    hf = hf_model("qwen3_moe")
    run = new_run(hf).train({}, "--nproc-per-node", 4, "--tp", 2, "--pp", 2)
    assert "Open MPI" in run.log
    model = hf_files.load(hf)
    training.train_in_pytorch(model, run.rows)
    hf_files.assert_same_logits(megatron.logits(hf, run.folder, ep=2), hf_files.logits(model))


@needs_mpi
def test_across_two_network_namespaces(mbridge, hf_model, new_run, tmp_path):
    hf = hf_model("deepseek_v3")
    run = new_run(hf, LIVELY)
    run_on_two_hosts(mbridge, 4, run.words({}, "--tp", 2, "--ep", 4, "--etp", 1), tmp_path)
    assert_same_run(run, new_run(hf, LIVELY, name="alone").train())


@pytest.mark.parametrize(
    ("flags", "keys", "naming"),
    [
        (["--nproc-per-node", 3, "--tp", 3], {"train.global_batch_size": 6}, ["3 ranks cannot share", "DP=3"]),
        (["--nproc-per-node", 4, "--tp", 8], {}, ["does not divide the 4 ranks", "TP=4 DP=1"]),
        (["--nproc-per-node", 8, "--pp", 8], {}, ["2 layers", "PP=4"]),
        (["--nproc-per-node", 2, "--ep", 2], {}, ["needs a model with experts", "DP=2"]),
        (["--nproc-per-node", 4], {}, ["global_batch_size", "TP=2 DP=2"]),
        (["--tp", 2], {}, ["on 1 rank: DP=1"]),
    ],
)
def test_an_impossible_layout_is_refused_with_the_nearest_that_work(hf_model, new_run, flags, keys, naming):
    run = new_run(hf_model())
    run.refuses(keys, *flags, naming=naming)
    assert not run.folder.exists()


def test_torchrun_never_makes_separate_copies(hf_model, new_run):
    launched = os.environ | {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}
    new_run(hf_model()).refuses(naming=["torchrun", "--nproc-per-node"], status=2, env=launched)


def test_bf16_on_many_ranks_stays_near_one(hf_model, new_run):
    hf, keys = MODELS["tied"](hf_model), {"mixed_precision": "bf16_mixed"}
    run = new_run(hf, keys).train({}, "--nproc-per-node", 8, "--tp", 2, "--pp", 2, "--in-process")
    ours, alone = training.all_gradients(run), training.all_gradients(new_run(hf, keys, name="alone").train())
    assert (ours - alone).norm() < 0.06 * alone.norm()
