"""GKD's loss is TRL's, on the data's answers and on the student's own."""

import pytest
import torch
from trl.experimental.gkd import GKDTrainer

import hf_files
import peft_files
import rl_runs
import training


def loss_against(teacher, beta):
    def loss(model, rows):
        def logits(which):
            return torch.cat([which(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1] for row in rows])

        labels = torch.tensor([label for row in rows for label in row["labels"][1:]])
        own = logits(model)
        with torch.no_grad():
            theirs = logits(teacher)[:, : own.shape[1]]
        return GKDTrainer.generalized_jsd_loss(own, theirs, labels, beta)

    return loss


@pytest.mark.parametrize(("beta", "share"), [(0, 0), (0.3, 0.5), (1, 1)])
def test_losses_gradients_and_weights_are_those_of_trl(hf_model, new_run, beta, share):
    hf = rl_runs.stopping_early(hf_model(dtype=torch.float32, tie_word_embeddings=True))
    teacher = hf_model("qwen3_moe", "teacher", hidden_size=64, vocab_size=208, dtype=torch.float32)
    keys = rl_runs.ROLLOUT | {"algorithm": "gkd", "gkd.teacher_model": teacher, "gkd.beta": beta, "gkd.lmbda": share}
    run = new_run(hf, keys).train()

    own = {tuple(line["prompt_ids"]): line["completion_ids"] for line in (rl_runs.completions(run) if share else [])}
    assert len(own) == 8 * share if share != 0.5 else 0 < len(own) < 8
    rows = []
    for row in run.rows:
        prompt = row["input_ids"][: row["labels"].count(-100)]
        answer = own.pop(tuple(prompt), row["input_ids"][len(prompt) :])
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    assert not own

    model = hf_files.load(hf)
    before = training.state_of(model)
    expected = training.train_in_pytorch(model, rows, loss_of=loss_against(hf_files.load(teacher), beta))
    training.assert_same_metrics(run, expected)
    training.assert_same_update(before, hf_files.load(run.export()).state_dict(), model.state_dict())


def test_a_teacher_may_have_an_adapter_and_validation_has_the_same_loss(hf_model, new_run, tmp_path):
    hf = hf_model(dtype=torch.float32)
    teacher = peft_files.make(hf, tmp_path / "adapter", target_modules=[*peft_files.LINEAR, "lm_head"])
    held_out = training.random_rows(5, seed=1)
    keys = {"algorithm": "gkd", "gkd.teacher_model": hf, "gkd.teacher_adapter": tmp_path / "adapter", "gkd.lmbda": 0}
    run = new_run(
        hf, keys | {"dataset.validation_path": training.write_rows(tmp_path / "held.jsonl", held_out)}
    ).train()
    model, loss = hf_files.load(hf), loss_against(teacher, 0.5)
    training.assert_same_metrics(run, training.train_in_pytorch(model, run.rows, loss_of=loss))
    assert run.metrics("validation_loss")[-1] == pytest.approx(loss(model, held_out).item(), rel=1e-3)


def test_a_teacher_with_other_tokens_is_refused(hf_model, new_run):
    run = new_run(rl_runs.with_tokenizer(hf_model()), {"algorithm": "gkd"})
    run.refuses(naming="needs gkd.teacher_model", status=2)
    run.refuses({"gkd.teacher_model": hf_model(name="small", vocab_size=200)}, naming="a vocabulary of 200")
    other = rl_runs.with_tokenizer(hf_model(name="other"), word="v")
    run.refuses({"gkd.teacher_model": other}, naming=["another tokenizer", "'w0'", "'v0'"])
    assert not run.folder.exists()
