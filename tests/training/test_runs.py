"""Saving, stopping and resuming, and what a run refuses."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
import transformers

import hf_files
import models
import training

EVENTFUL = {
    "mixed_precision": "bf16_mixed",
    "dataset.shuffle": True,
    "dataset.packing": True,
    "dataset.validation_split": 0.2,
    "train.train_iters": 7,
    "train.eval_interval": 2,
    "scheduler.lr_decay_style": "cosine",
    "scheduler.lr_warmup_iters": 2,
    "optimizer.weight_decay": 0.1,
    "model.moe_aux_loss_coeff": 0.01,
    "model.moe_router_bias_update_rate": 0.01,
}
KINDS = {
    "bf16": {},
    "fp32": {"mixed_precision": "fp32"},
    "delayed-fp8": {"mixed_precision": "bf16_with_fp8_delayed_scaling_mixed"},
    "nvfp4": {"mixed_precision": "bf16_with_nvfp4_mixed"},
    "lora": {"peft.type": "lora", "peft.dropout": 0.2, "peft.target_modules": "all-linear"},
    "dora": {"peft.type": "dora"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(hf_model, new_run, kind):
    hf, rows = hf_model("nemotron_h"), training.random_rows(20)
    whole, broken = (new_run(hf, EVENTFUL | KINDS[kind], rows, name) for name in ("whole", "broken"))
    whole.train()
    broken.train({"train.exit_interval": 3}).resume({"train.exit_interval": 3})
    broken.resume({"checkpoint.pretrained_checkpoint": None})
    assert broken.iterations() == [3, 6, 7]
    for key in ("iteration", "loss", "grad_norm", "lr", "validation_loss"):
        assert broken.metrics(key) == whole.metrics(key)
    hf_files.assert_same_bits(broken.stored(), whole.stored())


def test_saves_from_a_device_overlap_training_and_hold_their_own_iteration(hf_model, new_run):
    hf, rows = hf_model(num_hidden_layers=1), training.random_rows(longest=6)
    keys = {"mixed_precision": "bf16_mixed", "checkpoint.save_interval": 1}
    longer = new_run(hf, keys, rows, "longer").train({"train.train_iters": 3}, "--device", "emulator")
    assert longer.iterations() == [1, 2, 3]
    shutil.rmtree(longer.folder / "iter_0000003")
    hf_files.assert_same_bits(longer.stored(), new_run(hf, keys, rows).train({}, "--device", "emulator").stored())


def start_long(run, *flags, keys=None):
    """Returns once some steps are done."""
    words = run.mbridge.command(*run.words({"train.train_iters": 10**6} | (keys or {}), *flags))
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    while "iteration 3/" not in process.stderr.readline():
        assert process.poll() is None
    return process


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_saves_and_stops(hf_model, new_run, ranks):
    if ranks > 1 and not shutil.which("mpirun"):
        pytest.skip("Open MPI is not installed")
    hf = hf_model()
    run = new_run(hf, {"checkpoint.save_safetensors": True})
    process = start_long(run, "--nproc-per-node", ranks)
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=60)
    (iteration,) = run.iterations()
    assert (process.returncode, run.metrics("iteration")[-1]) == (0, iteration)
    hf_files.assert_same_bits(run.folder / f"safetensors/iter_{iteration:07}", run.export())
    unbroken = new_run(hf, name="unbroken").train({"train.train_iters": iteration}, "--nproc-per-node", ranks)
    hf_files.assert_same_bits(run.stored(), unbroken.stored())


@pytest.mark.parametrize("delay", [0, 0.013, 0.031])
def test_a_kill_at_any_moment_leaves_a_run_that_resumes(hf_model, new_run, delay):
    hf = hf_model()
    run = new_run(hf, {"checkpoint.save_interval": 1, "checkpoint.most_recent_k": 2})
    process = start_long(run)
    time.sleep(delay)
    process.kill()
    process.communicate()
    end = {"train.train_iters": run.iterations()[-1] + 2}
    run.resume(end)
    unbroken = new_run(hf, name="unbroken").train(end)
    assert run.metrics("loss") == unbroken.metrics("loss")
    assert len(run.iterations()) == 2 and not list(run.folder.glob(".*"))


def test_a_run_carries_its_tokenizer_and_needs_neither_its_start_nor_old_saves(hf_model, new_run):
    hf = hf_model()
    models.write_tokenizer(hf)
    tokenizer = (hf / "tokenizer.json").read_bytes()
    run = new_run(hf, {"checkpoint.most_recent_k": 1, "checkpoint.save_interval": 1}).train()
    shutil.rmtree(hf)
    run.resume({"train.train_iters": 5})
    assert run.iterations() == [5]
    assert (run.export() / "tokenizer.json").read_bytes() == tokenizer
    assert hf_files.config(run.export())["dtype"] == "float32"


def test_a_job_that_is_queued_again_may_name_its_own_folder_from_the_start(hf_model, new_run):
    run = new_run(hf_model(), {"train.exit_interval": 1})
    assert "no checkpoint yet" in run.resume().log
    assert run.resume().resume().iterations() == [1, 2]


def test_what_is_never_overwritten_or_guessed(hf_model, new_run, tmp_path):
    hf = hf_model()
    run = new_run(hf, {"checkpoint.save_interval": 1}).train()
    before = run.stored()
    run.refuses(naming="checkpoint.load")
    run.refuses({"checkpoint.load": run.folder / "iter_0000001"}, naming="iter_0000002 exists")
    run.refuses({"checkpoint.load": tmp_path / "rnu"}, naming="rnu, which does not exist")
    run.refuses({"checkpoint.load": hf}, naming="checkpoint.pretrained_checkpoint")
    run.refuses({"checkpoint.save": hf}, naming="holds a model")
    run.refuses({"checkpoint.save": None}, naming="--no-save", status=2)
    run.refuses({"dataset.path": None}, naming="dataset.path", status=2)
    run.refuses({"checkpoint.pretrained_checkpoint": tmp_path / "fh"}, naming="does not exist")
    run.refuses({"checkpoint.load": run.folder, "peft.type": "lora"}, naming="whole model", status=2)
    assert run.metrics("iteration") == [1, 2]
    hf_files.assert_same_bits(run.stored(), before)


def test_two_runs_never_share_a_folder(hf_model, new_run):
    run = new_run(hf_model())
    process = start_long(run)
    try:
        run.refuses(naming="another run")
    finally:
        process.kill()
        process.communicate()


def test_other_data_are_resumed_only_on_request(hf_model, new_run, tmp_path):
    run = new_run(hf_model()).train()
    rows = training.random_rows(seed=5)
    other = {"dataset.path": training.write_rows(tmp_path / "other.jsonl", rows), "train.train_iters": 3}
    run.refuses(other | {"checkpoint.load": run.folder}, naming="dataset.restart")
    expected = training.token_loss(hf_files.load(run.export()), rows[:4]).item()
    assert run.resume(other | {"dataset.restart": True}).metrics("loss")[-1] == pytest.approx(expected)


def test_without_optimizer_state_a_save_is_small_and_is_not_resumed(hf_model, new_run):
    run = new_run(hf_model(), {"checkpoint.save_optim": False}).train()
    assert not [key for key in run.stored() if key.startswith("optimizer")]
    run.refuses({"checkpoint.load": run.folder}, naming="no optimizer state")


def test_bad_rows_fail_before_anything_is_written(hf_model, new_run):
    run = new_run(hf_model(), rows=[*training.random_rows(6), {"input_ids": [1, 203]}])
    run.refuses(naming=["7", "203"])
    assert not run.folder.exists()


def test_a_run_that_cannot_fit_says_what_would(hf_model, new_run):
    hf = hf_model()
    hf_files.edit_config(hf, hidden_size=65536, intermediate_size=262144, num_hidden_layers=64)
    run = new_run(None, {"model.config": hf})
    run.refuses(naming=["not enough memory", "optimizer", "peft.type=lora"])
    hf_files.edit_config(hf, hidden_size=64, intermediate_size=1024, num_hidden_layers=500)
    tokens = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (500 * 2048 * 4)
    long = new_run(None, {"model.config": hf, "dataset.seq_length": tokens}, [{"input_ids": [5] * tokens}], "long")
    long.refuses(naming=["not enough memory", "model.recompute_granularity=full it would take"])
    assert not run.folder.exists() and not long.folder.exists()


def test_attention_dropout_is_not_left_out_in_silence(hf_model, new_run):
    run = new_run(hf_model(attention_dropout=0.1))
    run.refuses(naming="model.attention_dropout=0")
    run.train({"model.attention_dropout": 0})


def with_a_fatal_token(hf_model):
    """Every weight is finite, but those of token 201 overflow in the first layer, and no others do."""
    hf = hf_model(dtype=torch.float32)
    weights = hf_files.tensors(hf)
    weights["model.embed_tokens.weight"][:, 0] = 0
    weights["model.embed_tokens.weight"][201, 0] = 100
    weights["model.layers.0.input_layernorm.weight"][0] = 3e38
    weights["model.layers.0.self_attn.q_proj.weight"][:, 0] = 0
    weights["model.layers.0.self_attn.k_proj.weight"][:, 0] = 0
    weights["model.layers.0.self_attn.v_proj.weight"][:, 0] = 0
    hf_files.write_tensors(hf, weights)
    return hf


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_that_is_not_finite_changes_nothing(hf_model, new_run, ranks):
    hf, rows = with_a_fatal_token(hf_model), training.random_rows()
    fatal = [*rows[:3], {"input_ids": [4, 201, 9, 7]}]
    keys, flags = (
        {"peft.type": "lora", "peft.target_modules": "linear_fc1"},
        ["--nproc-per-node", ranks, "--in-process"],
    )
    run = new_run(hf, keys, [*rows[:4], *fatal, *rows[4:]]).train({"train.train_iters": 3}, *flags)
    assert run.metrics("skipped") == [None, True, None] and "not finite" in run.log
    hf_files.assert_same_bits(run.stored(), new_run(hf, keys, rows, "clean").train({}, *flags).stored())

    hopeless = new_run(hf, keys | {"train.train_iters": 50}, fatal, "hopeless")
    hopeless.refuses({}, *flags, naming="not finite in 4 iterations in a row")
    assert not hopeless.iterations()


def test_weights_that_overflow_are_not_saved(hf_model, new_run):
    run = new_run(hf_model(), {"optimizer.lr": 1e38, "optimizer.weight_decay": 1e30, "train.train_iters": 1})
    run.refuses(naming="not finite")
    assert not run.iterations() and not list(run.folder.glob(".*"))


def test_what_the_user_sees(mbridge, hf_model, new_run):
    run = new_run(hf_model("qwen3_moe")).train()
    for text in ("memory: ", "optimizer ", "activations ", "kernels: ", "tokens/s", "% of peak", "busiest expert"):
        assert text in run.log
    assert run.metrics("tokens")[0] == sum(len(row["input_ids"]) for row in run.rows[:4])
    assert list(run.folder.glob("tensorboard/events.out.tfevents.*"))
    shown = mbridge(*run.words({}, "--show-sample", 1)).stdout
    assert str(run.rows[1]["input_ids"][-1]) in shown
    assert json.loads(mbridge("inspect", run.folder, "--json").stdout)["iteration"] == 2


def test_a_stored_head_that_differs_from_its_tied_embedding_is_never_dropped(mbridge, hf_model, new_run, tmp_path):
    hf = hf_model()
    hf_files.edit_config(hf, tie_word_embeddings=True)
    models.write_tokenizer(hf)
    new_run(hf).refuses(naming="lm_head.weight differs")
    mbridge.refuses("generate", "--model", hf, "--prompt", "w1", naming="lm_head.weight differs")
    shutil.copytree(hf, tmp_path / "headless")
    hf_files.write_tensors(tmp_path / "headless", {k: v for k, v in hf_files.tensors(hf).items() if "lm_head" not in k})
    mbridge.refuses("verify", "--hf-model", hf, "--megatron-path", tmp_path / "headless", naming="lm_head.weight")


def test_an_adapter_stays_with_the_iteration_that_it_began_from(mbridge, hf_model, new_run, tmp_path):
    base = new_run(hf_model(), {"optimizer.lr": 1e-5}, name="base").train()
    adapter, unbroken = (new_run(base.folder, {"peft.type": "lora"}, name=name) for name in ("adapter", "unbroken"))
    merged = hf_files.tensors(adapter.train().export("--merge-lora"))
    unbroken.train({"train.train_iters": 3})
    base.resume({"train.train_iters": 4})
    hf_files.assert_same_bits(adapter.export("--merge-lora"), merged)
    words = ["--hf-model", base.folder, "--lora-checkpoint", adapter.folder, "--output", tmp_path / "out"]
    mbridge.refuses("merge-lora", *words, naming="iteration 2")
    hf_files.assert_same_bits(adapter.resume({"train.train_iters": 3}).stored(), unbroken.stored())


@pytest.mark.parametrize("keys", [{}, {"peft.type": "lora"}])
def test_a_save_carries_the_tokenizer_and_template_that_it_was_trained_with(mbridge, hf_model, new_run, tmp_path, keys):
    hf = hf_model()
    models.write_tokenizer(hf)
    models.write_tokenizer(tmp_path / "other", size=150)
    (tmp_path / "template").write_text("{% for m in messages %}w7 {{ m.content }} </s>{% endfor %}")
    run = new_run(hf, keys | {"dataset.tokenizer": tmp_path / "other", "dataset.chat_template": tmp_path / "template"})
    exported = run.train().export(*(["--merge-lora"] if keys else []))
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    assert (len(tokenizer), tokenizer.chat_template) == (150, (tmp_path / "template").read_text())
    model = ["--model", hf, "--adapter", run.folder] if keys else ["--model", run.folder]
    assert mbridge.json("generate", *model, "--prompt", "w1 w180", "--max-new-tokens", 1)["prompt_ids"] == [10, 4, 0, 2]


def test_resuming_keeps_the_rate_and_the_adapter_that_the_run_began_with(hf_model, new_run):
    run = new_run(hf_model(), {"optimizer.lr": None}).train({"peft.type": "lora", "peft.dim": 4})
    assert run.resume({"train.train_iters": 3}).metrics("lr") == [1e-4] * 3
    other = {"checkpoint.load": run.folder, "peft.type": "lora", "peft.dim": 8}
    run.refuses(other, naming="peft.dim is 8", status=2)
    run.resume(other | {"peft.dim": 4, "train.train_iters": 4})


def test_a_warm_up_shorter_than_a_step_wastes_none(hf_model, new_run):
    run = new_run(hf_model(), {"scheduler.lr_warmup_fraction": 0.03, "train.train_iters": 1}).train()
    assert run.metrics("lr") == [training.ADAM["lr"]]


def test_a_run_that_diverges_at_its_end_fails_and_keeps_its_earlier_saves(hf_model, new_run):
    rows = [*training.random_rows(4), *[{"input_ids": [4, 201, 9, 7]}] * 4]
    keys = {"peft.type": "lora", "peft.target_modules": "linear_fc1", "checkpoint.save_interval": 1}
    run = new_run(with_a_fatal_token(hf_model), keys, rows)
    run.refuses({"checkpoint.most_recent_k": 1}, naming="last step was not finite")
    assert run.iterations() == [1, 2]


def test_other_metrics_are_set_aside_and_a_finished_run_is_not_claimed_elsewhere(hf_model, new_run, tmp_path):
    run = new_run(hf_model())
    run.folder.mkdir()
    (run.folder / "metrics.jsonl").write_text("theirs")
    run.train()
    assert (run.folder / "metrics.1.jsonl").read_text() == "theirs"
    run.refuses({"checkpoint.load": run.folder, "checkpoint.save": tmp_path / "other"}, naming="nothing to train")


def test_a_run_that_was_stored_with_record_1_still_resumes(new_run):
    golden = Path(__file__).parents[1] / "golden/training_1"
    run = new_run(golden / "hf")
    shutil.copytree(golden / "run", run.folder)
    model = hf_files.load(golden / "hf")
    before = training.state_of(model)
    training.assert_same_metrics(run.resume(), training.train_in_pytorch(model, run.rows))
    training.assert_same_update(before, hf_files.load(run.export()).state_dict(), model.state_dict())
