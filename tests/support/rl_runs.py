"""Runs of GRPO and GKD on small models, whose tokenizer has a word for each id."""

import json
import random

import tokenizers
import transformers

import models

REWARDS = """
def low_words(completion_ids, bound, **_):
    return [sum(token < most for token in ids) / len(ids) for ids, most in zip(completion_ids, bound)]

def brevity(prompts, completions, **_):
    return [None if prompt.endswith("7") else -len(text) / 50 for prompt, text in zip(prompts, completions)]
"""
STOPS = list(range(2, 24))  # so that completions differ in length
ROLLOUT = {"rollout.max_completion_length": 9, "rollout.log_completions": True, "rollout.temperature": 0.8}


def with_tokenizer(folder, word="w"):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"{word}{i}": i for i in range(models.VOCAB)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=f"{word}2", pad_token=f"{word}0")
    tokenizer.save_pretrained(folder)
    return folder


def stopping_early(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    return with_tokenizer(folder)


def prompts(count=4):
    draw = random.Random(0)
    texts = [" ".join(f"w{draw.randrange(30, 200)}" for _ in range(draw.randint(1, 12))) for _ in range(count)]
    return [{"prompt": text + " w57" * (i == 1), "bound": 60 + 20 * (i % 4)} for i, text in enumerate(texts)]


def grpo_keys(folder, source=REWARDS, names=("low_words", "brevity")):
    (folder / "rewards.py").write_text(source)
    functions = ",".join(f"{folder / 'rewards.py'}:{name}" for name in names)
    keys = {"algorithm": "grpo", "grpo.reward_funcs": f"[{functions}]", "grpo.num_generations": 4}
    return keys | ROLLOUT | {"train.global_batch_size": 8}


def completions(run):
    return [json.loads(line) for line in (run.folder / "completions.jsonl").read_text().splitlines()]
