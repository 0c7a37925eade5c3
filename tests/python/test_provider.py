"""The provider's model beside transformers and PyTorch's AdamW."""

import json
from pathlib import Path

import mbridge_native
import on_ranks
import peft
import pytest
import safetensors.torch
import torch
import transformers
from test_auto_model import tokens

RECIPE = {"optimizer.weight_decay": 0, "optimizer.adam_eps": 1e-6, "optimizer.clip_grad": 0.5}


def provide(folder, load_weights=True, **settings):
    bridge = mbridge_native.AutoBridge.from_hf_pretrained(folder)
    provider = bridge.to_megatron_provider(load_weights=load_weights)
    for name, value in ({"params_dtype": torch.float32, "moe_aux_loss_coeff": 0, "recipe": RECIPE} | settings).items():
        setattr(provider, name, value)
    provider.finalize()
    return bridge, provider.provide_distributed_model(wrap_with_ddp=False)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_same_logits(model, theirs):
    torch.testing.assert_close(model(tokens()), theirs(tokens()).logits, atol=2e-4, rtol=0)


def run_and_train(folder, *layouts):
    for number, layout in enumerate(map(json.loads, layouts)):
        (bridge, [model]), theirs = provide(folder, seq_length=16, **layout), load(folder)
        assert_same_logits(model, theirs)
        optimizer = torch.optim.AdamW(theirs.parameters(), 3e-3, (0.9, 0.95), 1e-6, 0)
        for rows, length in (1, 9), (5, 21), (3, 12):
            ids = tokens(rows, length, seed=rows)
            mask = (torch.arange(length) < length - torch.arange(rows)[:, None]).long()
            labels = ids.masked_fill((mask == 0) | (ids % 4 == 0), -100)
            result = model.train_step(ids, labels, attention_mask=mask, lr=3e-3)
            loss = theirs(ids, mask, labels=labels).loss
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            assert (result["loss"], result["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        bridge.save_hf_pretrained([model], Path(folder, f"saved{number}"))
        saved = load(Path(folder, f"saved{number}"))
        torch.testing.assert_close(saved.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)

        bridge.load_hf_weights([model])
        assert_same_logits(model, load(folder))
        stored = safetensors.torch.load_file(Path(folder, "model.safetensors"))
        exported = dict(bridge.export_hf_weights([model], weight_dtype=torch.bfloat16))
        torch.testing.assert_close(exported, stored, atol=0, rtol=0)
    if torch.distributed.is_initialized():
        with pytest.raises(mbridge_native.UsageError, match="different batches"):
            model.train_step(tokens(seed=torch.distributed.get_rank() // 3))


def test_the_model_runs_trains_loads_and_saves(hf_model):
    run_and_train(hf_model("qwen3_moe"), "{}", '{"micro_batch_size": 2, "recompute_granularity": "full"}')


def test_so_it_does_on_four_ranks(hf_model):
    tensor, pipeline = "tensor_model_parallel_size", "pipeline_model_parallel_size"
    layouts = [
        {tensor: 2, pipeline: 2, "sequence_parallel": True},
        {pipeline: 2, "expert_model_parallel_size": 2},
        {tensor: 2, "expert_model_parallel_size": 4, "expert_tensor_parallel_size": 1},
        {"context_parallel_size": 2},
    ]
    on_ranks.run(4, run_and_train, hf_model("qwen3_moe", tie_word_embeddings=True), *map(json.dumps, layouts))


def test_without_weights_it_is_random_until_they_are_loaded(hf_model):
    folder = hf_model()
    bridge, model = provide(folder, load_weights=False)
    assert (model[0](tokens()) - load(folder)(tokens()).logits).abs().max() > 1
    bridge.load_hf_weights(model)
    assert_same_logits(model[0], load(folder))


def test_a_load_leaves_nothing_of_earlier_master_weights(hf_model):
    bridge, [model] = provide(hf_model(), params_dtype=None, recipe=RECIPE | {"optimizer.adam_beta1": 0})
    _, [fresh] = provide(bridge.hf_model_id, params_dtype=None, recipe=RECIPE | {"optimizer.adam_beta1": 0})
    model.train_step(tokens(), lr=1e-3)
    fresh.train_step(tokens(), lr=0)
    bridge.load_hf_weights([model])
    for each in model, fresh:
        each.train_step(tokens(seed=1), lr=1e-3)
    assert next(model.parameters()).dtype == torch.bfloat16
    torch.testing.assert_close(list(model.parameters()), list(fresh.parameters()), atol=0, rtol=0)


def test_an_adapter_is_trained_exported_and_merged(hf_model, tmp_path):
    folder = hf_model()
    bridge, model = provide(folder, recipe={"peft.type": "lora", "peft.dim": 4})
    for _ in range(3):
        model[0].train_step(tokens(), lr=1e-2)
    assert (model[0](tokens()) - load(folder)(tokens()).logits).abs().max() > 0.1
    bridge.save_hf_adapter(model, tmp_path / "adapter")
    assert_same_logits(model[0], peft.PeftModel.from_pretrained(load(folder), tmp_path / "adapter"))
    stored = safetensors.torch.load_file(tmp_path / "adapter/adapter_model.safetensors")
    exported = {f"base_model.model.{name}": weight for name, weight in bridge.export_adapter_weights(model)}
    torch.testing.assert_close(exported, stored, atol=0, rtol=0)
    bridge.save_hf_pretrained(model, tmp_path / "merged")
    assert_same_logits(model[0], load(tmp_path / "merged"))


@pytest.mark.parametrize(
    ("settings", "naming"),
    [
        ({"num_layers": 1}, "num_layers"),
        ({"tensor_model_parallel_size": 2}, "TP=2"),
        ({"tensor_model_parallel_size": 0}, "tensor_model_parallel_size"),
        ({"bf16": True}, "one dtype"),
        ({"recipe": {"scheduler.lr_warmup_iters": 3}}, "scheduler.lr_warmup_iters"),
        ({"recipe": {"optimizer.beta1": 0.5}}, "optimizer.beta1"),
    ],
)
def test_settings_that_it_lacks_are_refused_by_name(hf_model, settings, naming):
    with pytest.raises(mbridge_native.Error, match=naming):
        provide(hf_model(), **settings)


def test_bad_batches_are_refused(hf_model):
    _, [model] = provide(hf_model())
    with pytest.raises(mbridge_native.UsageError, match="labels"):
        model(tokens(), None, None, labels=tokens())
    with pytest.raises(mbridge_native.UsageError, match="outside the model's vocabulary"):
        model.train_step(tokens(), tokens() + 1000)
    with pytest.raises(mbridge_native.UsageError, match="gaps"):
        model(tokens(), attention_mask=tokens() % 3)


def test_what_a_module_would_ignore_is_refused(hf_model):
    _, [model] = provide(hf_model())
    assert model.to("cpu").float() is model
    calls = {
        "params_dtype": model.bfloat16,
        "requires_grad": lambda: model.requires_grad_(False),
        "no names": model.named_parameters,
        "load_hf_weights": lambda: model.load_state_dict({}, strict=False),
    }
    for naming, call in calls.items():
        with pytest.raises(mbridge_native.UsageError, match=naming):
            call()
