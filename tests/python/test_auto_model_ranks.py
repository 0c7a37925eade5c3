"""AutoModelForCausalLM under torchrun: with DDP, and with its experts shared out."""

from pathlib import Path

import mbridge_native
import on_ranks
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from test_auto_model import tokens, train

import models


def loop(model, batches_of):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-6)
    norms = []
    for step in range(3):
        batches = batches_of(step)
        for ids in batches:
            (model(ids, labels=ids).loss / len(batches)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
    return norms


def batches(step, ranks):
    return [tokens(2, 5 + 30 * rank + part, 100 * step + 2 * rank + part) for rank in ranks for part in range(2)]


def train_with_spread_experts(size, *folders):
    for folder in map(Path, folders):
        options = {"dtype": torch.float32}
        ours = mbridge_native.AutoModelForCausalLM.from_pretrained(folder, expert_parallel_size=int(size), **options)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        count = sum(value.numel() for name, value in theirs.named_parameters() if ".experts." in name)
        assert ours.num_parameters() == theirs.num_parameters() - count + count // int(size)
        expected = loop(theirs.train(), lambda step: batches(step, range(dist.get_world_size())))
        assert loop(ours.train(), lambda step: batches(step, [dist.get_rank()])) == pytest.approx(expected, rel=1e-4)

        ours.save_pretrained(folder / "trained")
        assert safetensors.torch.load_file(folder / "trained/model.safetensors")
        saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "trained")
        torch.testing.assert_close(saved.state_dict(), theirs.state_dict(), atol=2e-4, rtol=0)
    with pytest.raises(mbridge_native.UsageError, match="output_hidden_states"):
        ours(tokens(), output_hidden_states=True)


def test_a_loop_with_spread_experts_and_their_copies_equals_one_process(hf_model):
    kinds = ["qwen3_moe", "gpt_oss", "deepseek_v3", "nemotron_h"]
    on_ranks.run(4, train_with_spread_experts, 2, *(hf_model(kind, kind) for kind in kinds))


def load_in_bf16(folder):
    ours, theirs = (
        each.from_pretrained(folder, dtype=torch.bfloat16) for each in (Spread, transformers.AutoModelForCausalLM)
    )
    whole = {name: value for name, value in theirs.state_dict().items() if ".experts." not in name}
    assert any(value.dtype == torch.float32 for value in whole.values())
    torch.testing.assert_close({name: ours.state_dict()[name] for name in whole}, whole, atol=0, rtol=0)
    ours(tokens(), labels=tokens()).loss.backward()
    ours.model.norm.weight = torch.nn.Parameter(ours.model.norm.weight.detach())
    with pytest.raises(mbridge_native.UsageError, match="would not average"):
        ours(tokens())


def test_spread_experts_keep_a_routers_bias_in_float32(hf_model):
    on_ranks.run(2, load_in_bf16, hf_model("deepseek_v3", dtype=torch.float32))


def crowd_one_rank(folder):
    ours = mbridge_native.AutoModelForCausalLM.from_pretrained(folder, expert_parallel_size=5, dtype=torch.float32)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.full((2, 8), 7)
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, atol=1e-4, rtol=0)


def test_experts_that_get_every_token_lose_none(hf_model):
    on_ranks.run(5, crowd_one_rank, hf_model("qwen3_moe", num_experts=5, num_experts_per_tok=1))


class Spread:
    @staticmethod
    def from_pretrained(folder, **options):
        return mbridge_native.AutoModelForCausalLM.from_pretrained(folder, expert_parallel_size=2, **options)


def run_trainers(folder):
    output = Path(folder, "run")
    _, expected = train(transformers.AutoModelForCausalLM, folder, output, save_strategy="no")
    assert dist.get_world_size() == 2
    for auto_class in mbridge_native.AutoModelForCausalLM, Spread:
        model, log = train(auto_class, folder, output, save_strategy="no")
        assert len(log) == 16 and log == pytest.approx(expected, rel=2e-4) and model.fallback_reason is None
    with pytest.raises(mbridge_native.UsageError, match="save_strategy"):
        transformers.Trainer(model, transformers.TrainingArguments(output, use_cpu=True))._save(output)


def test_a_trainer_script_under_torchrun(hf_model):
    folder = hf_model("qwen3_moe")
    models.write_tokenizer(folder)
    on_ranks.run(2, run_trainers, folder)


def test_spread_experts_need_ranks(hf_model):
    with pytest.raises(mbridge_native.UsageError, match="torchrun"):
        Spread.from_pretrained(hf_model("qwen3_moe"))
