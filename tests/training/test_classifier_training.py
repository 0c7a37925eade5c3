"""Classifiers learn as in transformers, and reward models as in TRL."""

import random

import datasets
import pytest
import torch
import transformers
import trl

import classifiers
import hf_files
import models
import peft_files
import training

TEMPLATE = "{% for m in messages %}{{ 'w0' if m.role == 'user' else 'w1' }} {{ m.content }} </s> {% endfor %}"
LABELS = {
    "single_label_classification": (3, lambda draw: draw.randrange(3)),
    "multi_label_classification": (2, lambda draw: [float(draw.randrange(2)) for _ in range(2)]),
    "regression": (1, lambda draw: draw.uniform(-2, 2)),
}


def labelled_rows(label_of=LABELS["single_label_classification"][1], count=8):
    draw = random.Random(1)
    return [{"input_ids": text, "label": label_of(draw)} for text in classifiers.random_texts(count)]


def paired_rows(count=8):
    sides = zip(classifiers.random_texts(count), classifiers.random_texts(count, seed=1), strict=True)
    return [{"chosen_ids": chosen, "rejected_ids": rejected} for chosen, rejected in sides]


def learn_in_transformers(model, rows, batch=4):
    accuracy = []

    def loss_of(model, rows):
        labels = torch.tensor([row["label"] for row in rows])
        output = model(**classifiers.padded([row["input_ids"] for row in rows]), labels=labels, use_cache=False)
        right = output.logits.argmax(1) == labels if labels.ndim == 1 else ((output.logits > 0) == labels).all(1)
        accuracy.append(right.float().mean().item())
        return output.loss

    metrics = training.train_in_pytorch(model, rows, batch, loss_of)
    return metrics if model.config.problem_type == "regression" else metrics | {"accuracy": accuracy}


def with_tokenizer(hf):
    models.write_tokenizer(hf)
    (hf / "chat_template.jinja").write_text(TEMPLATE)
    return hf


@pytest.mark.parametrize(
    ("family", "problem"), [*zip(["llama", "qwen3_moe", "deepseek_v3"], LABELS, strict=True), ("gpt_oss", None)]
)
def test_losses_gradients_and_weights_are_those_of_transformers(hf_model, new_run, family, problem):
    labels, label_of = LABELS[problem] if problem else (2, lambda draw: [draw.gauss(), draw.gauss()])
    hf = classifiers.save(hf_model(family), labels, problem_type=None if problem else "regression")
    model = classifiers.load(hf)
    before = training.state_of(model)
    run = new_run(hf, rows=labelled_rows(label_of)).train()
    training.assert_same_metrics(run, learn_in_transformers(model, run.rows))
    result = classifiers.load(run.export())
    assert result.config.problem_type == model.config.problem_type == (problem or "regression")
    training.assert_same_update(before, result.state_dict(), model.state_dict())


def test_packed_texts_chats_and_named_labels(hf_model, new_run):
    names = {"id2label": {0: "bad", 1: "good"}, "label2id": None}
    hf = with_tokenizer(classifiers.save(hf_model(), 2, **names))
    chat = [{"role": "user", "content": "w5 w6"}, {"role": "assistant", "content": "w7"}]
    long = " ".join(f"w{i}" for i in range(60))
    rows = [{"text": "w9 w8 w7", "label": "good"}, {"messages": chat, "label": 0}, {"text": long, "labels": 1}]
    run = new_run(hf, {"dataset.packing": True, "train.train_iters": None}, rows).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(hf)
    texts = [
        tokenizer("w9 w8 w7").input_ids,
        tokenizer.apply_chat_template(chat, return_dict=False),
        tokenizer(long, truncation=True, max_length=48).input_ids,
    ]
    same = [{"input_ids": text, "label": label} for text, label in zip(texts, [1, 0, 1], strict=True)]
    training.assert_same_metrics(run, learn_in_transformers(classifiers.load(hf), same))
    assert "w9 w8 ⟦w7⟧" in run.mbridge(*run.words({}, "--show-sample", 0)).stdout.replace("⟦ ", " ⟦")


def answer(words):
    return [{"role": "assistant", "content": words}]


@pytest.mark.parametrize("form", ["strings", "chats", "ms-swift"])
def test_a_reward_model_learns_as_in_trl(hf_model, new_run, tmp_path, form):
    # With the end of text as padding, the token before it is the one that counts.
    hf = with_tokenizer(classifiers.save(hf_model(), 1, pad_token_id=2))
    words = iter(" ".join(f"w{token}" for token in text[:12]) + " " for text in classifiers.random_texts(24))
    pairs = [{key: next(words) for key in ("prompt", "chosen", "rejected")} | {"margin": i / 8} for i in range(8)]
    for pair in pairs if form != "strings" else []:
        pair |= {side: answer(pair[side]) for side in ("chosen", "rejected")}
        pair["prompt"] = [{"role": "user", "content": pair["prompt"]}]
    rows = pairs
    if form == "ms-swift":
        rows = [
            {
                "messages": p["prompt"] + p["chosen"],
                "rejected_response": p["rejected"][0]["content"],
                "margin": p["margin"],
            }
            for p in pairs
        ]
    run = new_run(hf, {"dataset.seq_length": 64}, rows).train()

    model, tokenizer = classifiers.load(hf), transformers.AutoTokenizer.from_pretrained(hf, pad_token="</s>")
    model.get_input_embeddings().padding_idx = None  # as when TRL names the padding token, after loading
    before = training.state_of(model)
    settings = trl.RewardConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, gradient_checkpointing=False)
    trainer = trl.RewardTrainer(
        model, settings, train_dataset=datasets.Dataset.from_list(pairs), processing_class=tokenizer
    )
    expected = training.train_in_pytorch(
        model.train(),
        list(trainer.train_dataset),
        loss_of=lambda model, rows: trainer.compute_loss(model, trainer.data_collator(rows)),
    )
    assert min(expected["grad_norm"]) > 0.1
    training.assert_same_metrics(run, expected | {"accuracy": trainer._metrics["train"]["accuracy"]})
    training.assert_same_update(before, classifiers.load(run.export()).state_dict(), model.state_dict())


@pytest.mark.parametrize("tied", [False, True])
def test_a_language_model_gets_a_new_head(hf_model, new_run, tied):
    hf = with_tokenizer(hf_model(dtype=torch.float32, tie_word_embeddings=tied))
    keys = {"model.num_labels": 3}
    start = new_run(hf, keys | {"optimizer.lr": 1e-30}, labelled_rows(), "start").train()
    assert "score.weight starts from random weights" in start.log
    model = classifiers.load(start.export())
    assert (model.config.pad_token_id, model.score.weight.std().item()) == (0, pytest.approx(0.02, rel=0.2))
    torch.testing.assert_close(model.model.state_dict(), hf_files.load(hf).model.state_dict())

    run = new_run(hf, keys, start.rows).train({"train.exit_interval": 1}).resume()
    assert "random weights" not in run.log
    training.assert_same_metrics(run, learn_in_transformers(model, run.rows))
    hf_files.assert_same_logits(classifiers.scores(classifiers.load(run.export())), classifiers.scores(model))


def test_a_stored_adapter_goes_on_with_its_head_as_in_peft(hf_model, new_run, tmp_path):
    hf = hf_model("qwen3", dtype=torch.float32, pad_token_id=0)
    model = classifiers.save_adapter(classifiers.with_new_head(hf, 3), tmp_path / "adapter")
    run = new_run(hf, {"peft.adapter": tmp_path / "adapter"}, labelled_rows())
    run.train({"train.exit_interval": 1}).resume()
    training.assert_same_metrics(run, learn_in_transformers(model, run.rows))
    loaded = peft_files.attach(classifiers.with_new_head(hf, 3), run.export())
    hf_files.assert_same_logits(classifiers.scores(loaded), classifiers.scores(model))


def test_a_new_adapter_and_head_have_the_loss_that_the_run_saw(hf_model, new_run):
    hf = with_tokenizer(hf_model(dtype=torch.float32, tie_word_embeddings=True))
    run = new_run(
        hf, {"peft.type": "lora", "model.num_labels": 3, "checkpoint.save_safetensors": True}, labelled_rows()
    )
    run.train({"dataset.validation_path": run.keys["dataset.path"]})
    adapted = classifiers.with_new_head(hf, 3, pad_token_id=0)
    adapted = peft_files.attach(adapted, run.folder / "safetensors/iter_0000002")
    for model in (adapted, classifiers.load(run.export("--merge-lora"))):
        expected = learn_in_transformers(model.requires_grad_(), run.rows, batch=8)
        assert run.metrics("validation_loss")[-1] == pytest.approx(expected["loss"][0], rel=1e-4)
        assert run.metrics("validation_accuracy")[-1] == expected["accuracy"][0]


@pytest.mark.parametrize("rewards", [False, True])
@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        (["--nproc-per-node", 4, "--tp", 2, "--pp", 2, "--ep", 2, "--etp", 1], {}),
        (["--nproc-per-node", 4, "--ep", 2], {"ddp.data_parallel_sharding_strategy": "optim_grads_params"}),
        (["--nproc-per-node", 4, "--tp", 2], {"model.context_parallel_size": 2, "peft.type": "lora"}),
        (["--nproc-per-node", 2, "--pp", 2], {"model.recompute_granularity": "selective"}),
    ],
)
def test_layouts_match_one_rank(hf_model, new_run, flags, keys, rewards):
    hf = hf_model("qwen3_moe", pad_token_id=0)
    keys = keys | {"model.num_labels": 1 if rewards else 3, "dataset.packing": True, "dataset.validation_split": 0.2}
    keys |= {"train.train_iters": None, "train.micro_batch_size": 1}
    rows = paired_rows(9) if rewards else labelled_rows(count=19)
    run = new_run(hf, keys, rows).train({}, *flags, "--in-process")
    alone = new_run(hf, keys | {"model.context_parallel_size": None}, rows, "alone").train()
    for key in ("loss", "grad_norm", "accuracy", "validation_loss", "validation_accuracy"):
        assert alone.metrics(key)[-1] is not None
        assert run.metrics(key) == pytest.approx(alone.metrics(key), rel=2e-4), key
    training.assert_close_in_norm(run.stored(), alone.stored())


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_bfloat16_follows_float32(hf_model, new_run, device):
    hf, rows = classifiers.save(hf_model(), 1), paired_rows()
    run = new_run(hf, {"mixed_precision": "bf16_mixed"}, rows).train({}, "--device", device)
    exact = new_run(hf, {}, rows, "exact").train()
    for key in ("loss", "grad_norm"):
        assert run.metrics(key)[0] == pytest.approx(exact.metrics(key)[0], rel=0.05)


@pytest.mark.parametrize(
    ("labels", "good", "bad", "naming"),
    [
        (3, {"label": 1}, {"label": 3}, "the label is 3, and should be a whole number from 0 to 2"),
        (3, {"label": 1}, {"label": -100}, "the label is -100"),
        (3, {"label": 1}, {"label": 0.5}, "the label is 0.5"),
        (3, {"label": 1}, {"label": "spam"}, 'the label is "spam"'),
        (3, {"label": 1}, {}, "the row has no label"),
        (3, {"label": 1}, {"label": 1, "input_ids": []}, "input_ids has no tokens"),
        (3, {"label": 1}, {"label": 1, "images": ["a.png"]}, "the row has images"),
        (3, {"label": [0, 1, 1]}, {"label": [0, 2]}, "the label is [0,2], and for multi-label"),
        (1, {"label": 0.5}, {"label": float("nan")}, "the label is"),
        (1, {"label": 0.5}, {"chosen": "a", "rejected": "b"}, "the row is a pair"),
        (1, {"chosen_ids": [4], "rejected_ids": [5]}, {"chosen_ids": [4]}, "rejected_ids should be a list"),
    ],
)
def test_a_bad_row_is_named_with_its_line(hf_model, new_run, labels, good, bad, naming):
    run = new_run(hf_model(), {"model.num_labels": labels}, [{"input_ids": [5, 6]} | row for row in (good, good, bad)])
    run.refuses(naming=f"run.jsonl, line 3: {naming}")


def test_a_tokenised_prompt_precedes_both_texts_and_padding_is_left_out(hf_model, new_run):
    hf, pairs = classifiers.save(hf_model(), 1), paired_rows(4)
    apart = [
        {"prompt_ids": [7, 8], "chosen_input_ids": [9, *row["chosen_ids"]], "rejected_ids": row["rejected_ids"]}
        | {"chosen_attention_mask": [0] + [1] * len(row["chosen_ids"])}
        for row in pairs
    ]
    run = new_run(hf, {"train.train_iters": 1, "dataset.seq_length": 64}, apart).train()
    model = classifiers.load(hf)
    chosen, rejected = (model(**classifiers.padded([[7, 8, *row[side]] for row in pairs])).logits for side in pairs[0])
    training.assert_same_metrics(run, {"loss": [-torch.nn.functional.logsigmoid(chosen - rejected).mean().item()]})


def test_a_second_text_is_not_ignored(hf_model, new_run):
    rows = [{"text": "w1", "text_pair": "w2", "label": 0}]
    new_run(with_tokenizer(hf_model()), {"model.num_labels": 2}, rows).refuses(naming="line 1: the row has text_pair")


def test_the_runs_loss_outlasts_a_reference_that_had_another(hf_model, new_run):
    hf = classifiers.save(hf_model(), 2, problem_type="regression")
    keys = {"model.problem_type": "multi_label_classification"}
    run = new_run(hf, keys, labelled_rows(LABELS["multi_label_classification"][1])).train()
    assert hf_files.config(run.export("--hf-model", hf))["problem_type"] == "multi_label_classification"


def test_a_pair_is_never_truncated(hf_model, new_run):
    rows = [{"chosen_ids": [5] * 24, "rejected_ids": [6] * length} for length in (24, 25)]
    run = new_run(hf_model(), {"model.num_labels": 1, "train.train_iters": None}, rows).train()
    assert (run.metrics("tokens"), run.metrics("labelled_tokens")) == ([48], [2])
    assert "1 of 2 rows are longer than dataset.seq_length" in run.log


def test_keys_that_cannot_go_with_the_model_or_the_data(hf_model, new_run):
    base = hf_model()
    run = new_run(classifiers.save(base), rows=labelled_rows())
    run.refuses({"model.num_labels": 2}, naming="the model's own head has 3", status=2)
    run.refuses({"algorithm": "gkd", "gkd.teacher_model": base}, naming="algorithm=gkd needs a language model")
    run.refuses(
        {"checkpoint.pretrained_checkpoint": base, "model.problem_type": "regression"},
        naming="model.num_labels",
        status=2,
    )
    new_run(base, {"model.num_labels": 2}, paired_rows(), "pairs").refuses(naming="1 label and not 2")
