"""Sequence classifiers and their adapters, made and loaded by transformers and PEFT."""

import random

import torch
import transformers

import hf_files
import peft_files

Auto = transformers.AutoModelForSequenceClassification
IN_FLOAT32 = {"dtype": torch.float32, "attn_implementation": "eager"}


def with_new_head(language_model, labels, **config):
    torch.manual_seed(3)
    model = Auto.from_pretrained(language_model, num_labels=labels, **IN_FLOAT32 | config)
    torch.nn.init.normal_(model.score.weight, 0, 0.2)
    return model.eval()


def save(language_model, labels=3, **config):
    folder = language_model.with_name(f"{language_model.name}-{labels}-labels")
    with_new_head(language_model, labels, **{"pad_token_id": 0} | config).save_pretrained(folder)
    return folder


def load(folder):
    model, report = Auto.from_pretrained(folder, **IN_FLOAT32, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def save_adapter(model, folder, **options):
    settings = {"task_type": "SEQ_CLS", "target_modules": ["q_proj", "v_proj", "o_proj"]}
    return peft_files.adapt(model, folder, **settings | options)


def scores(model, tokens=hf_files.TOKENS):
    with torch.no_grad():
        return model(input_ids=tokens, use_cache=False).logits


def random_texts(count, seed=0):
    """Of uneven length. Some end with the padding token, which is not the one to score."""
    draw = random.Random(seed)
    return [draw.choices(range(3, 200), k=draw.randint(1, 20)) + [0] * draw.choice([0, 0, 2]) for _ in range(count)]


def padded(texts):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(text) for text in texts], batch_first=True)
    return {"input_ids": ids, "attention_mask": (torch.arange(ids.shape[1]) < torch.tensor([[len(t)] for t in texts]))}
