"""A published model, with its own tokenizer and chat template."""

import itertools
import statistics

import pytest
import torch
import transformers

import hf_files
import training

QUESTION = "Name three things that are blue, and say 谢谢."
TOWNS = ["Arden", "Belmont", "Corvo", "Dunmore", "Elkton", "Farley", "Garnet", "Hollis", "Ilford", "Jasper"]
FRUITS = ["plums", "figs", "limes", "pears", "dates", "melons", "grapes", "apples", "cherries", "peaches"]
ASKINGS = ["What grows in {}?", "Tell me the crop of {}.", "Which fruit is {} known for?", "I am off to {}. Any tips?"]


def greedy(model, tokenizer, question, most):
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**prompt, max_new_tokens=most, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return tokenizer.decode(ids, skip_special_tokens=True)


def test_greedy_text_is_that_of_transformers(mbridge, published):
    model, tokenizer = hf_files.load(published), transformers.AutoTokenizer.from_pretrained(published)
    words = ["generate", "--model", published, "--prompt", QUESTION, "--max-new-tokens", 60, "--torch-dtype", "float32"]
    assert mbridge(*words).stdout == greedy(model, tokenizer, QUESTION, 60) + "\n"
    prompt = tokenizer(QUESTION, return_tensors="pt")
    continued = model.generate(**prompt, max_new_tokens=60, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert mbridge(*words, "--raw").stdout == tokenizer.decode(continued, skip_special_tokens=True) + "\n"


def answer(town):
    return f"Ahoy! {town} grows {FRUITS[TOWNS.index(town)]}."


def test_bf16_fine_tuning_on_chats_tracks_pytorch_and_transformers_shows_what_it_learned(published, new_run):
    pairs = itertools.islice(itertools.cycle(itertools.product(ASKINGS[:3], TOWNS)), 100)
    system = {"role": "system", "content": "Help."}
    chats = [
        [system, {"role": "user", "content": asking.format(town)}, {"role": "assistant", "content": answer(town)}]
        for asking, town in pairs
    ]
    keys = {"mixed_precision": "bf16_mixed", "optimizer.lr": 5e-5, "optimizer.adam_eps": 1e-8, "train.train_iters": 100}
    keys |= {"train.global_batch_size": 1, "train.micro_batch_size": 1, "checkpoint.save_optim": False}
    run = new_run(
        published, keys | {"checkpoint.save_safetensors": True}, [{"messages": chat} for chat in chats]
    ).train()

    tokenizer = transformers.AutoTokenizer.from_pretrained(published)
    rows = []
    for chat in chats:
        ids = tokenizer.apply_chat_template(chat)["input_ids"]
        prompt = len(tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"])
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:-1] + [-100]})  # a newline comes last
    model = hf_files.load(published)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, betas=(0.9, 0.95), weight_decay=0, fused=True)
    in_bf16 = torch.autocast("cpu", torch.bfloat16)(training.token_loss)
    theirs = training.train_in_pytorch(model, rows, 1, in_bf16, optimizer)["loss"]
    ours = run.metrics("loss")
    print(f"largest gap in a step {max(abs(a - b) for a, b in zip(ours, theirs, strict=True)):.3f}")
    for first in range(0, 100, 10):
        means = [statistics.mean(curve[first : first + 10]) for curve in (ours, theirs)]
        print(*(f"{mean:.4f}" for mean in means))
        assert means[0] == pytest.approx(means[1], rel=0.05, abs=0.03)

    tuned = run.folder / "safetensors/iter_0000100"
    model, tokenizer = hf_files.load(tuned), transformers.AutoTokenizer.from_pretrained(tuned)
    replies = [greedy(model, tokenizer, ASKINGS[0].format(town), 16) for town in TOWNS]
    assert sum(reply == answer(town) for reply, town in zip(replies, TOWNS, strict=True)) >= 7, replies
