"""GRPO learns as TRL's trainer does from the same completions."""

import runpy
import statistics

import datasets
import pytest
import torch
import transformers
import trl

import hf_files
import peft_files
import rl_runs
import training


def train_in_trl(model, hf, run, reference=None, **options):
    """Returns the mean metrics of each iteration."""
    logged = iter(rl_runs.completions(run))

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            lines = [next(logged) for _ in prompt_ids]
            assert [line["prompt_ids"] for line in lines] == prompt_ids
            return [line["completion_ids"] for line in lines], None, None

    functions = runpy.run_path(run.folder.with_name("rewards.py"))
    arguments = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 9, "temperature": 0.8}
    arguments |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "shuffle_dataset": False}
    arguments |= {"logging_steps": 1, "save_strategy": "no", "num_train_epochs": 1, "lr_scheduler_type": "constant"}
    arguments |= {"router_aux_loss_coef": 0}  # as in the plain recipe
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], **training.ADAM)
    trainer = Replaying(
        model,
        [functions["low_words"], functions["brevity"]],
        trl.GRPOConfig(run.folder.with_name("trl"), **arguments | options),
        datasets.Dataset.from_list(run.rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(hf),
        optimizers=(optimizer, None),
    )
    if reference is not None:
        trl.trainer.utils.add_fused_lm_head(reference, temperature=0.8)
        trainer.ref_model = reference
    trainer.train()
    steps, each = trainer.state.log_history[:-1], options.get("num_iterations", 1)
    return {
        key: [
            statistics.mean(step[key] for step in steps[i : i + each] if key in step)
            for i in range(0, len(steps), each)
        ]
        for key in ("loss", "grad_norm", "reward", "kl")
        if key in steps[0]
    }


def assert_same_metrics(run, expected):
    for key, values in expected.items():
        assert run.metrics(key) == pytest.approx(values, rel=2e-3, abs=2e-6), key


OPTIONS = {
    "plain": ("llama", {}),
    "clipped": ("qwen3", {"num_iterations": 3, "epsilon": 0.05, "epsilon_high": 0.08, "loss_type": "grpo"}),
    "kl": ("qwen3_moe", {"num_iterations": 2, "beta": 0.5, "loss_type": "dr_grpo", "scale_rewards": "none"}),
    "masked": ("llama", {"mask_truncated_completions": True, "beta": 0.5, "use_bias_correction_kl": False}),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_losses_gradients_and_weights_are_those_of_trl(hf_model, new_run, tmp_path, name):
    family, options = OPTIONS[name]
    hf = hf_model(family, dtype=torch.float32)
    hf = rl_runs.with_tokenizer(hf) if name == "masked" else rl_runs.stopping_early(hf)
    keys = rl_runs.grpo_keys(tmp_path) | {f"grpo.{key}": value for key, value in options.items()}
    if name == "masked":  # TRL knows one end marker, so it is made likely
        weights = hf_files.tensors(hf)
        weights["lm_head.weight"][2] *= 6
        hf_files.write_tensors(hf, weights)
    run = new_run(hf, keys, rl_runs.prompts()).train()
    assert any(0 < share < 1 for share in run.metrics("truncated_completions"))
    assert name != "clipped" or min(run.metrics("clipped_tokens")) > 0.05

    model = hf_files.load(hf)
    before = training.state_of(model)
    assert_same_metrics(run, train_in_trl(model, hf, run, **options))
    training.assert_same_update(before, hf_files.load(run.export()).state_dict(), model.state_dict())


@pytest.mark.parametrize("reference", ["start", "base", "other"])
def test_an_adapter_learns_as_in_trl_against_any_reference(hf_model, new_run, tmp_path, reference):
    hf = rl_runs.stopping_early(hf_model(dtype=torch.float32))
    model = peft_files.make(hf, tmp_path / "adapter", target_modules=peft_files.LINEAR)
    keys = rl_runs.grpo_keys(tmp_path) | {"peft.adapter": tmp_path / "adapter", "grpo.beta": 0.3}
    frozen = peft_files.load(hf, tmp_path / "adapter").merge_and_unload()
    if reference != "start":
        keys["grpo.reference_model"] = hf if reference == "base" else hf_model("qwen3", "other", hidden_size=64)
        frozen = hf_files.load(keys["grpo.reference_model"])
    run = new_run(hf, keys, rl_runs.prompts()).train()
    assert ("without its adapter" in run.log) == (reference == "base")
    assert_same_metrics(run, train_in_trl(model, hf, run, frozen, beta=0.3))
    hf_files.assert_same_logits(hf_files.logits(peft_files.load(hf, run.export())), hf_files.logits(model.eval()))


def test_a_simple_reward_rises_on_a_published_model(published, new_run, tmp_path):
    source = "def ands(completions, **_):\n    return [each[0]['content'].count(' and') for each in completions]\n"
    topics = ["rain", "bees", "glass", "music", "trains", "bread", "tides", "maps", "sleep", "salt", "owls", "ice"]
    rows = [{"prompt": [{"role": "user", "content": f"Tell me about {topic}."}]} for topic in topics]
    keys = rl_runs.grpo_keys(tmp_path, source, ["ands"]) | {"mixed_precision": "bf16_mixed", "optimizer.lr": 5e-5}
    keys |= {"optimizer.adam_eps": 1e-8, "train.train_iters": 10, "train.global_batch_size": 16}
    keys |= {"train.micro_batch_size": 8, "grpo.num_generations": 8, "rollout.max_completion_length": 20}
    keys |= {"rollout.temperature": 1, "dataset.validation_split": 0.2, "checkpoint.save_optim": False}
    run = new_run(published, keys | {"train.eval_interval": 1, "train.eval_iters": 1}, rows).train()
    rewards = run.metrics("validation_reward")
    assert rewards[-1] > 2 * rewards[0] > 0, rewards
