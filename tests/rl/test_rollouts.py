"""The batched generator draws from the model's own distribution, under any layout."""

import collections
import json

import pytest
import torch

import hf_files
import mtp_models
import rl_runs
import training


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3", "nemotron_h"])
def test_completions_that_share_and_swap_places_are_those_of_transformers(hf_model, new_run, tmp_path, family):
    hf = rl_runs.stopping_early(hf_model(family, dtype=torch.float32))
    keys = {"rollout.top_k": 1, "rollout.batch_size": 5, "grpo.num_generations": 2, "train.global_batch_size": 24}
    run = new_run(hf, rl_runs.grpo_keys(tmp_path) | keys | {"train.train_iters": 1}, rl_runs.prompts(12)).train()
    model, lines = hf_files.load(hf), rl_runs.completions(run)
    assert len(lines) == 24 and len({len(line["completion_ids"]) for line in lines}) > 1
    for line in lines:
        ids, answer = line["prompt_ids"], line["completion_ids"]
        logits = model(torch.tensor([ids + answer]), use_cache=False).logits[0, len(ids) - 1 : -1]
        assert logits.argmax(-1).tolist() == answer
        assert not set(answer[:-1]) & set(rl_runs.STOPS) and (len(answer) == 9 or answer[-1] in rl_runs.STOPS)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (0, 0.7), (9, 0.8)])
def test_draws_have_the_frequencies_that_transformers_gives(hf_model, new_run, tmp_path, top_k, top_p):
    hf, count = rl_runs.with_tokenizer(hf_model(dtype=torch.float32, vocab_size=600)), 6000
    keys = {"rollout.top_k": top_k, "rollout.top_p": top_p, "rollout.max_completion_length": 1, "train.train_iters": 1}
    keys |= {"grpo.num_generations": count, "train.global_batch_size": count, "train.micro_batch_size": 500}
    run = new_run(hf, rl_runs.grpo_keys(tmp_path) | keys, rl_runs.prompts(1)).train()
    lines = rl_runs.completions(run)
    options = {"do_sample": True, "temperature": 0.8, "top_k": top_k, "top_p": top_p, "max_new_tokens": 1}
    scores = hf_files.load(hf).generate(
        torch.tensor([lines[0]["prompt_ids"]]), **options, output_scores=True, return_dict_in_generate=True
    )
    expected = scores.scores[0][0].softmax(-1) * count
    counts = collections.Counter(line["completion_ids"][0] for line in lines)
    seen = torch.tensor([counts[token] for token in range(600)])
    assert seen[expected == 0].sum() == 0
    assert ((seen - expected).abs() <= 5 * expected.sqrt() + 2).all()
    assert seen[256:].sum() == pytest.approx(expected[256:].sum(), abs=4 * count**0.5 / 2)


LAYOUTS = {
    "dp": (2, {}),
    "fsdp": (2, {"ddp.data_parallel_sharding_strategy": "optim_grads_params"}),
    "tp-pp": (4, {"model.tensor_model_parallel_size": 2, "model.pipeline_model_parallel_size": 2}),
    "cp-ep": (4, {"model.context_parallel_size": 2, "model.expert_model_parallel_size": 2}),
}


@pytest.mark.parametrize("algorithm", ["grpo", "grpo-lora", "gkd"])
def test_any_layout_and_a_resumed_run_give_one_ranks_result(hf_model, new_run, tmp_path, algorithm):
    hf = mtp_models.deepseek(hf_model, depth=1, tie_word_embeddings=False)
    (hf / "generation_config.json").write_text(json.dumps({"eos_token_id": rl_runs.STOPS}))
    if algorithm == "gkd":
        keys = rl_runs.ROLLOUT | {"algorithm": "gkd", "gkd.teacher_model": hf_model(name="teacher")}
        rows = training.random_rows()
    else:
        keys = rl_runs.grpo_keys(tmp_path, names=["low_words"]) | {"grpo.beta": 0.5, "grpo.num_iterations": 2}
        rows = [row | {"bound": 100} for row in training.random_rows(4)]
    keys |= {"peft.type": "lora"} if algorithm == "grpo-lora" else {}
    alone = new_run(hf, keys, rows, "alone").train()
    assert any(
        line["completion_ids"][-1] in rl_runs.STOPS[1:] and len(line["completion_ids"]) < 9
        for line in rl_runs.completions(alone)
    )
    for name, (ranks, layout) in LAYOUTS.items():
        run = new_run(hf, keys, rows, name).train({"train.exit_interval": 1})
        run.resume(layout | {"checkpoint.pretrained_checkpoint": None}, "--nproc-per-node", ranks, "--in-process")
        assert rl_runs.completions(run) == rl_runs.completions(alone), name
        for key in ("loss", "grad_norm", "kl"):
            assert run.metrics(key) == pytest.approx(alone.metrics(key), rel=1e-3, abs=1e-6), (name, key)
        training.assert_close_in_norm(run.stored(), alone.stored())


@pytest.mark.parametrize("algorithm", ["grpo", "gkd"])
def test_the_gpus_kernels_give_the_cpus_result(hf_model, new_run, tmp_path, algorithm):
    hf = rl_runs.stopping_early(hf_model(num_hidden_layers=1))
    keys = rl_runs.grpo_keys(tmp_path) | {"grpo.beta": 0.5}
    if algorithm == "gkd":
        keys = rl_runs.ROLLOUT | {"algorithm": "gkd", "gkd.teacher_model": hf_model("qwen3", "teacher")}
    rows = rl_runs.prompts() if algorithm == "grpo" else training.random_rows(longest=9)
    cpu, emulated = (new_run(hf, keys, rows, device).train({}, "--device", device) for device in ("cpu", "emulator"))
    assert rl_runs.completions(emulated) == rl_runs.completions(cpu)
    training.assert_close_in_norm(emulated.stored(), cpu.stored())
