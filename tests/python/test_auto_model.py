"""AutoModelForCausalLM beside transformers' own model, on the same weights and batches."""

import copy
import os
import pickle
import shutil
import signal
import threading
import time

import mbridge_native
import peft
import pytest
import safetensors.torch
import torch
import transformers

import models

pytestmark = pytest.mark.filterwarnings("error:.*mbridge's kernels")


@pytest.fixture
def pair(hf_model):
    def load(model_type="qwen3_moe", dtype=torch.float32, **changes):
        folder = hf_model(model_type, **changes)
        ours = mbridge_native.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        assert ours.is_native
        return ours.train(), transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).train()

    return load


def tokens(rows=3, length=21, seed=0):
    return torch.randint(models.VOCAB, (rows, length), generator=torch.Generator().manual_seed(seed))


def assert_same_gradients(ours, theirs, tolerance=2e-4):
    expected = dict(theirs.named_parameters())
    assert [name for name, _ in ours.named_parameters()] == list(expected)
    for name, parameter in ours.named_parameters():
        if expected[name].grad is None:
            assert parameter.grad is None, name
            continue
        wanted = expected[name].grad.float()
        assert (parameter.grad.float() - wanted).norm() <= tolerance * wanted.norm() + 1e-7, name


def assert_same_step(ours, theirs, loss_of=lambda output: output.loss, **inputs):
    losses = []
    for model in ours, theirs:
        model.zero_grad()
        losses.append(loss_of(model(**inputs)))
        losses[-1].backward()
    torch.testing.assert_close(*losses)
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("model_type", models.CONFIGS)
def test_each_family_gives_transformers_loss_logits_and_gradients(pair, model_type):
    ours, theirs = pair(model_type)
    assert_same_step(ours, theirs, input_ids=tokens(), labels=tokens())
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(tokens()).logits, theirs.eval()(tokens()).logits, atol=1e-4, rtol=1e-4)
    assert ours.fallback_reason is None


def test_tied_embeddings_with_a_padding_row(pair):
    ids = tokens().index_fill(1, torch.tensor([3, 8]), 5)
    assert_same_step(*pair("llama", tie_word_embeddings=True, pad_token_id=5), input_ids=ids, labels=ids)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "nemotron_h"])
def test_padding_on_either_side(pair, model_type):
    mask = torch.ones(3, 21, dtype=torch.long)
    mask[0, 15:] = mask[1, :6] = mask[2, :2] = mask[2, 19:] = 0
    labels = tokens().masked_fill((mask == 0) | (mask.cumsum(1) == 1), -100)
    ours, theirs = pair(model_type)
    inputs = {"input_ids": tokens(), "attention_mask": mask, "labels": labels}
    assert_same_step(ours, theirs, **inputs)
    assert_same_step(ours, theirs, **inputs, position_ids=(mask.cumsum(1) - 1).clamp(min=0), num_items_in_batch=77)
    torch.testing.assert_close(ours(**inputs).logits[mask == 1], theirs(**inputs).logits[mask == 1], atol=1e-4, rtol=0)


def test_position_ids_pack_documents(pair):
    positions = torch.cat([torch.arange(length) for length in (5, 1, 15)])[None]
    assert_same_step(*pair(), input_ids=tokens(1), labels=tokens(1), position_ids=positions, use_cache=False)


@pytest.mark.parametrize("labels", [None, tokens()])
def test_a_loss_of_ones_own_on_the_logits(pair, labels):
    def loss_of(output):
        return output.logits.square().mean() + (0 if labels is None else 3 * output.loss)

    assert_same_step(*pair(), loss_of, input_ids=tokens(), labels=labels)


def test_logits_read_after_a_step_are_those_of_the_call(pair):
    ours, theirs = pair()
    output = ours(tokens(), labels=tokens())
    output[0].backward()
    torch.optim.SGD(ours.parameters(), lr=1).step()
    torch.testing.assert_close(output["logits"], theirs(tokens()).logits, atol=1e-4, rtol=0)


def test_batches_of_changing_sizes_may_wait_for_one_backward_pass(pair):
    ours, theirs = pair()
    for model in ours, theirs:
        for shapes in [[(1, 4)], [(2, 9), (5, 40), (1, 70)], [(9, 3)]]:
            loss = sum(model(tokens(*shape), labels=tokens(*shape)).loss for shape in shapes)
            loss.backward(retain_graph=True)
            (loss / 2).backward()
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_step_between_forward_and_backward_is_refused(pair, is_trained):
    ours, _ = pair()
    ours.model.norm.requires_grad_(is_trained)
    loss = ours(tokens(), labels=tokens()).loss
    with torch.no_grad():
        ours.model.norm.weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@pytest.mark.parametrize("trained", ["k_proj", "lm_head", "layers.1", "embed_tokens", "down_proj"])
@pytest.mark.parametrize("recomputes", [False, True])
def test_frozen_parameters_and_gradient_checkpointing(pair, trained, recomputes):
    both = pair()
    for model in both:
        if recomputes:
            model.gradient_checkpointing_enable()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained in name)
    assert_same_step(*both, input_ids=tokens(), labels=tokens())


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_the_kernels_see_every_change_to_a_parameter(pair, model_type):
    ours, theirs = pair(model_type)
    ours(tokens())
    for model in ours, theirs:
        for parameter in model.parameters():
            parameter.data.mul_(1.25)
        attention = model.model.layers[0].self_attn
        attention.k_proj.weight.data = attention.k_proj.weight.data.flip(0)
        attention.v_proj.weight = torch.nn.Parameter(attention.v_proj.weight.detach() * 2)
        torch.manual_seed(1)
        model.resize_token_embeddings(models.VOCAB + 5, mean_resizing=False)
    assert_same_step(ours, theirs, input_ids=tokens() + 5, labels=tokens() + 5)


def test_parameters_in_an_optimizers_own_buffer_stay_there(pair):
    ours, theirs = pair()
    for model in ours, theirs:
        flat = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        torch.nn.utils.vector_to_parameters(flat, model.parameters())
        model.to("cpu")(tokens())
        flat.mul_(1.25)
    assert_same_step(ours, theirs, input_ids=tokens(), labels=tokens())


def test_a_call_with_other_weights_does_not_disturb_a_waiting_pass(pair):
    ours, theirs = pair("gpt_oss")
    for model in ours, theirs:
        loss = model(tokens(), labels=tokens()).loss
        torch.func.functional_call(
            model, {name: 2 * value.detach() for name, value in model.named_parameters()}, tokens()
        )
        loss.backward()
    assert_same_gradients(ours, theirs)


def test_parameters_are_the_memory_that_the_kernels_read(pair):
    ours = pair(dtype=torch.bfloat16)[0].float()
    engine, tensors = ours._native.engine_for(ours)
    values = [shard.value(tensors, torch.float32) for shard in engine.shards]
    assert sum(map(len, values)) == ours.num_parameters()
    for value in values:
        value.zero_()
    assert not any(parameter.any() for parameter in ours.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bf16_is_as_close_to_fp32_as_transformers_is(pair, dtype):
    ours, theirs = pair("llama", dtype)
    exact = copy.deepcopy(theirs).float()
    exact(tokens(), labels=tokens()).loss.backward()
    errors = []
    for model in ours, theirs:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.float32):
            loss = model(tokens(), labels=tokens()).loss
        loss.backward()
        assert all(parameter.grad.dtype == dtype for parameter in model.parameters())
        pairs = zip(model.parameters(), exact.parameters(), strict=True)
        errors.append(torch.cat([(a.grad - b.grad).flatten() for a, b in pairs]).norm())
    assert errors[1] / 4 < errors[0] < errors[1] * 2


def train(auto_class, folder, output, resume=None, **options):
    model = auto_class.from_pretrained(folder, dtype=torch.float32)
    rows = [{"input_ids": tokens(1, 6 + seed % 17, seed)[0].tolist()} for seed in range(48)]
    collator = transformers.DataCollatorForLanguageModeling(transformers.AutoTokenizer.from_pretrained(folder), False)
    steps = {"max_steps": 6, "logging_steps": 1, "save_steps": 3, "eval_steps": 3, "eval_strategy": "steps"}
    sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    optimizer = {"learning_rate": 3e-3, "weight_decay": 0.5, "max_grad_norm": 0.7, "adam_epsilon": 1e-6}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(
            output, **steps, **sizes, **optimizer, **options, use_cpu=True, disable_tqdm=True
        ),
        collator,
        rows,
        rows[:7],
        compute_metrics=lambda result: {"first": result.predictions[:, 0].std()},
    )
    trainer.train(resume)
    wanted = ["loss", "grad_norm", "eval_loss", "eval_first"]
    return model, [entry[key] for entry in trainer.state.log_history for key in wanted if key in entry]


@pytest.mark.parametrize("model_type", ["qwen3_moe", "nemotron_h"])
def test_a_trainer_script_gives_the_same_run_and_resumes(hf_model, tmp_path, model_type):
    folder = hf_model(model_type)
    models.write_tokenizer(folder)
    theirs, expected = train(transformers.AutoModelForCausalLM, folder, tmp_path / "theirs")
    ours, log = train(mbridge_native.AutoModelForCausalLM, folder, tmp_path / "ours")
    assert len(log) == 16 and log == pytest.approx(expected, rel=2e-4) and ours.fallback_reason is None
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)
    _, resumed = train(mbridge_native.AutoModelForCausalLM, folder, tmp_path / "again", tmp_path / "ours/checkpoint-3")
    _, expected = train(transformers.AutoModelForCausalLM, folder, tmp_path / "too", tmp_path / "theirs/checkpoint-3")
    assert resumed == pytest.approx(expected, rel=2e-4)


def test_a_trainer_script_in_mixed_precision(hf_model, tmp_path):
    folder = hf_model("qwen3")
    models.write_tokenizer(folder)
    _, expected = train(transformers.AutoModelForCausalLM, folder, tmp_path / "theirs", bf16=True)
    ours, log = train(mbridge_native.AutoModelForCausalLM, folder, tmp_path / "ours", bf16=True)
    assert log == pytest.approx(expected, rel=1e-2) and ours.fallback_reason is None


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_save_pretrained_writes_what_transformers_would(pair, tmp_path, model_type):
    for model, name in zip(pair(model_type, torch.bfloat16), ["ours", "theirs"], strict=True):
        model.save_pretrained(tmp_path / name)
    for file in "config.json", "model.safetensors":
        assert (tmp_path / "ours" / file).read_bytes() == (tmp_path / "theirs" / file).read_bytes()


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "nemotron_h"])
def test_the_bridge_loads_and_exports_it(hf_model, model_type):
    first, second = hf_model(model_type), hf_model(model_type, "second", seed=1)
    ours = mbridge_native.AutoModelForCausalLM.from_pretrained(first)
    bridge = mbridge_native.AutoBridge.from_hf_pretrained(first)
    stored = safetensors.torch.load_file(first / "model.safetensors")
    torch.testing.assert_close(dict(bridge.export_hf_weights(ours)), stored, atol=0, rtol=0, check_dtype=False)
    bridge.load_hf_weights(ours, second)
    expected = transformers.AutoModelForCausalLM.from_pretrained(second).state_dict()
    torch.testing.assert_close(ours.state_dict(), expected, atol=0, rtol=0)


def test_the_bridge_saves_one_whose_vocabulary_has_grown(pair, tmp_path):
    ours, _ = pair()
    ours.resize_token_embeddings(models.VOCAB + 5, mean_resizing=False)
    mbridge_native.AutoBridge.from_hf_pretrained(ours.name_or_path).save_hf_pretrained(ours, tmp_path / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(saved.state_dict(), ours.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("change", ["override", "token", "generation", "deleted"])
def test_the_bridge_saves_the_configs_that_the_model_has_now(hf_model, tmp_path, change):
    folder = hf_model()
    models.write_tokenizer(folder)
    bridge = mbridge_native.AutoBridge.from_hf_pretrained(folder)
    overrides = {"rms_norm_eps": 0.1} if change == "override" else {}
    ours = mbridge_native.AutoModelForCausalLM.from_pretrained(folder, **overrides)
    if change == "token":
        ours.config.eos_token_id = 7
    if change == "generation":
        ours.generation_config.eos_token_id = [2, 7]
    if change == "deleted":
        shutil.rmtree(folder)
    bridge.save_hf_pretrained(ours, tmp_path / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(saved.state_dict(), ours.state_dict(), atol=0, rtol=0)
    assert saved.config.rms_norm_eps == ours.config.rms_norm_eps
    assert saved.config.eos_token_id == ours.config.eos_token_id
    assert saved.generation_config.eos_token_id == ours.generation_config.eos_token_id
    assert (tmp_path / "saved/tokenizer.json").exists() == (change != "deleted")


def test_generation_and_caches(pair):
    ours, theirs = (model.eval() for model in pair())
    for uses_cache in True, False:
        options = {"max_new_tokens": 6, "do_sample": False, "use_cache": uses_cache}
        assert torch.equal(ours.generate(tokens(), **options), theirs.generate(tokens(), **options))
    with torch.inference_mode():
        cache = ours(tokens()[:, :-1]).past_key_values
        last = ours(tokens()[:, -1:], past_key_values=cache).logits
        torch.testing.assert_close(last, theirs(tokens(), logits_to_keep=1).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("labels", [None, tokens()])
def test_gradients_pass_through_the_cache_of_an_earlier_call(pair, labels):
    both = pair()
    for model in both:
        output = model(tokens(seed=1), labels=labels)
        model(tokens(), labels=tokens(), past_key_values=output.past_key_values).loss.backward()
    assert_same_gradients(*both)


def test_a_cache_is_not_made_from_later_weights(pair):
    ours, _ = pair()
    output = ours(tokens(), labels=tokens())
    output.loss.backward()
    torch.optim.SGD(ours.parameters(), lr=1).step()
    with pytest.raises(mbridge_native.UsageError, match="weights have changed"):
        _ = output.past_key_values


def test_copies_run_on_the_kernels_with_weights_of_their_own(pair):
    ours, theirs = pair()
    copies = [copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))]
    for parameter in ours.parameters():
        parameter.data.zero_()
    for model in copies:
        assert_same_step(model, theirs, input_ids=tokens(), labels=tokens())
        assert model.is_native and model.fallback_reason is None


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ({"output_router_logits": True}, "output_router_logits"),
        ({"attention_mask": (tokens() % 5 > 0).long()}, "gaps"),
        ({"attention_mask": (torch.arange(21) > 3).long().expand(3, -1)}, "padding predicts"),
        ({"is_causal": False}, "is_causal"),
        ({"position_ids": (torch.arange(21) + 30 * (torch.arange(21) > 9))[None]}, "jump ahead"),
        ({"use_cache": True}, "use_cache"),
    ],
)
def test_a_call_that_the_kernels_lack_runs_in_transformers(pair, inputs, reason):
    ours, theirs = pair()
    with pytest.warns(UserWarning, match=reason):
        assert_same_step(ours, theirs, input_ids=tokens(), labels=tokens(), **inputs)
    assert reason in ours.fallback_reason


def test_so_does_one_whose_config_asks_for_a_balance_loss(pair):
    with pytest.warns(UserWarning, match="output_router_logits"):
        assert_same_step(
            *pair(output_router_logits=True), input_ids=tokens(), labels=tokens(), output_router_logits=None
        )


def doubled_attention(module, query, *args, **options):
    return transformers.AttentionInterface()["sdpa"](module, 2 * query, *args, **options)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: setattr(model.model.layers[0].mlp.gate, "top_k", 3), "gate.top_k"),
        (lambda model: model.model.rotary_emb.inv_freq.div_(4), "inv_freq"),
        (lambda model: setattr(model.config, "num_hidden_layers", 1), "config.num_hidden_layers"),
        (lambda model: setattr(model.config, "is_causal", False), "is_causal"),
        (lambda model: model.set_attn_implementation("doubled"), "doubled"),
    ],
)
def test_so_does_a_model_whose_settings_have_been_changed(pair, change, reason):
    transformers.AttentionInterface.register("doubled", doubled_attention)
    both = pair()
    for model in both:
        model(tokens())
        change(model)
    with pytest.warns(UserWarning, match=reason):
        assert_same_step(*both, input_ids=tokens(), labels=tokens())


def test_casts_and_new_special_tokens_leave_it_on_the_kernels(pair):
    ours, _ = pair()
    ours.config.pad_token_id, ours.config.use_cache = 0, False
    ours.half().bfloat16().float()(tokens(), output_attentions=False)
    assert ours.fallback_reason is None


def test_shared_memory_stays_shared(pair):
    ours, theirs = pair()
    assert all(parameter.is_shared() for parameter in ours.share_memory().parameters())
    assert_same_step(ours, theirs, input_ids=tokens(), labels=tokens())


def test_offloaded_weights_are_never_read(pair):
    ours = copy.deepcopy(pair()[0])
    storage = ours.lm_head.weight.untyped_storage()
    weights = mbridge_native.AutoBridge.from_hf_pretrained(ours.name_or_path).export_hf_weights(ours)
    next(weights)
    with pytest.raises(mbridge_native.UsageError, match="open export"):
        storage.resize_(0)
    weights.close()
    storage.resize_(0)
    with pytest.raises(mbridge_native.UsageError, match="offloaded"):
        ours(tokens())


def test_hooks_and_peft_layers_are_not_passed_over(pair):
    ours, theirs = pair("llama")
    hooks = [model.model.norm.register_forward_hook(lambda _, x, y: y * 2) for model in (ours, theirs)]
    with pytest.warns(UserWarning, match="norm has a hook"):
        assert_same_step(ours, theirs, input_ids=tokens(), labels=tokens())
    hooks[0].remove()
    adapted = peft.get_peft_model(ours, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    with pytest.warns(UserWarning, match="q_proj has been replaced"):
        adapted(input_ids=tokens(), labels=tokens()).loss.backward()
    assert all(parameter.grad.any() for parameter in adapted.parameters() if parameter.requires_grad)
    merged = adapted.merge_and_unload()
    merged(tokens())
    assert merged.fallback_reason is None


def test_a_replica_of_data_parallel_runs_in_transformers(pair):
    ours, theirs = pair()
    with pytest.warns(UserWarning, match="DataParallel"):
        assert torch.equal(ours._replicate_for_data_parallel()(tokens()).logits, theirs(tokens()).logits)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (transformers.GPT2Config(vocab_size=models.VOCAB, n_embd=16, n_layer=1, n_head=2), "no plugin handles"),
        (transformers.LlamaConfig(**models.BASE, hidden_act="gelu"), "gelu"),
    ],
)
def test_a_model_without_a_plugin_falls_back_with_a_warning(tmp_path, config, reason):
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    theirs.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=reason):
        ours = mbridge_native.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not ours.is_native and reason in ours.fallback_reason
    assert torch.equal(ours(tokens()).logits, theirs(tokens()).logits)


def test_ids_outside_the_vocabulary_are_refused(pair):
    ours, _ = pair()
    with pytest.raises(mbridge_native.Error, match="outside the model's vocabulary"):
        ours(tokens() + 2**32)
    with pytest.raises(IndexError, match="labels"):
        ours(tokens(), labels=tokens() + models.VOCAB)


def test_a_pass_lets_other_threads_run_and_stops_at_ctrl_c(pair):
    ours, theirs = pair("llama", num_hidden_layers=24)
    ours.requires_grad_(False)(tokens(2, 1024), logits_to_keep=1)
    start = time.process_time()
    ours(tokens(2, 1024), logits_to_keep=1)
    whole = time.process_time() - start

    def interrupt():
        while time.process_time() - start < whole / 4:
            time.sleep(0.002)
        os.kill(os.getpid(), signal.SIGINT)

    start = time.process_time()
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        ours(tokens(2, 1024), logits_to_keep=1)
    assert time.process_time() - start < whole * 0.6
    assert_same_step(ours.requires_grad_(), theirs, input_ids=tokens(), labels=tokens())
