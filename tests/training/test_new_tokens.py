"""New special tokens get rows, learn as in transformers, and travel with every output."""

import shutil
from argparse import Namespace

import peft
import pytest
import torch
import transformers

import classifiers
import hf_files
import models
import mtp_models
import peft_files
import training

TOKENS = ["<tool>", "</tool>", "[думать]"]
KEYS = {"dataset.new_special_tokens": ",".join(TOKENS), "dataset.seq_length": 32}
TEXTS = [{"text": f"w{i} <tool> w{2 * i} w7 </tool> [думать] w{i + 9}"} for i in range(8)]
LORA = {"peft.type": "lora", "peft.dim": 4, "peft.target_modules": "q_proj,down_proj"}


@pytest.fixture
def base(hf_model):
    def save(spare=0, **changes):
        hf = hf_model(**{"dtype": torch.float32} | changes)
        models.write_tokenizer(hf, models.VOCAB - spare)
        return hf

    return save


def grown(hf):
    """transformers' model and rows, with new tokens that start as the mean of the others."""
    model, tokenizer = hf_files.load(hf), transformers.AutoTokenizer.from_pretrained(hf)
    known = len(tokenizer)
    tokenizer.add_special_tokens({"extra_special_tokens": TOKENS})
    model.resize_token_embeddings(max(len(tokenizer), model.config.vocab_size), mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[known : len(tokenizer)] = table.weight.data[:known].mean(0)
    texts = [[*tokenizer(row["text"]).input_ids, tokenizer.eos_token_id] for row in TEXTS]
    return model, [{"input_ids": ids, "labels": ids} for ids in texts]


def assert_knows_the_tokens(folder, first):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer("w1" + "".join(TOKENS)).input_ids
    assert ids == [4, first, first + 1, first + 2]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "w1"
    assert set(TOKENS) < set(tokenizer.all_special_tokens)


@pytest.mark.parametrize(("spare", "tied"), [(0, True), (1, False), (5, False)])
def test_rows_grow_learn_resume_and_export(base, new_run, tmp_path, spare, tied):
    hf = base(spare, tie_word_embeddings=tied)
    (tmp_path / "tokens.txt").write_text("\ufeff" + "\r\n".join(TOKENS))
    run = new_run(hf, KEYS | {"dataset.new_special_tokens": tmp_path / "tokens.txt"}, TEXTS)
    run.train({"train.exit_interval": 1}).resume({"dataset.new_special_tokens": None})
    model, rows = grown(hf)
    before = training.state_of(model)
    training.assert_same_metrics(run, training.train_in_pytorch(model, rows))
    result = run.export(*([] if spare == 1 else ["--hf-model", hf]))
    assert hf_files.config(result)["vocab_size"] == max(models.VOCAB - spare + 3, models.VOCAB)
    training.assert_same_update(before, hf_files.load(result).state_dict(), model.state_dict())
    assert_knows_the_tokens(result, models.VOCAB - spare)
    run.refuses(
        {"checkpoint.load": run.folder, "dataset.new_special_tokens": "<other>"}, naming="resumed has", status=2
    )


@pytest.mark.parametrize(("spare", "tied"), [(0, False), (0, True), (5, True)])
def test_beside_lora_the_tables_train_and_peft_loads_them(base, new_run, mbridge, tmp_path, spare, tied):
    hf = base(spare, tie_word_embeddings=tied)
    start = peft_files.tensors(new_run(hf, KEYS | LORA | {"optimizer.lr": 1e-30}, TEXTS, "start").train().export())
    model, rows = grown(hf)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj", "down_proj"]))
    peft.set_peft_model_state_dict(model, {name: tensor for name, tensor in start.items() if "lora_" in name})
    model.get_input_embeddings().requires_grad_()
    model.get_output_embeddings().requires_grad_()

    run = new_run(hf, KEYS | LORA, TEXTS).train({"train.exit_interval": 1}).resume()
    training.assert_same_metrics(run, training.train_in_pytorch(model, rows))
    expected, adapter = hf_files.logits(model), run.export().rename(tmp_path / "adapter")
    assert_knows_the_tokens(adapter, models.VOCAB - spare)
    hf_files.assert_same_logits(hf_files.logits(peft.AutoPeftModelForCausalLM.from_pretrained(adapter)), expected)
    hf_files.assert_same_logits(hf_files.native_logits(mbridge, hf, tmp_path, "--adapter", adapter), expected)
    merged = run.export("--merge-lora")
    assert_knows_the_tokens(merged, models.VOCAB - spare)
    assert hf_files.config(merged)["tie_word_embeddings"] == tied
    hf_files.assert_same_logits(hf_files.logits(merged), expected)

    again = new_run(hf, {"peft.adapter": adapter}, TEXTS, "again").train()
    training.assert_same_metrics(again, training.train_in_pytorch(model, rows))


@pytest.mark.parametrize("keys", [{}, {"peft.type": "lora", "model.num_labels": 2}])
def test_ranks_and_prediction_layers_share_the_new_rows(hf_model, new_run, keys):
    hf = mtp_models.deepseek(hf_model, depth=1, tie_word_embeddings=False)
    models.write_tokenizer(hf)
    rows = [row | {"label": i % 2} for i, row in enumerate(TEXTS)]
    run = new_run(hf, KEYS | keys, rows).train({}, "--nproc-per-node", 4, "--tp", 2, "--pp", 2, "--in-process")
    training.assert_close_in_norm(run.stored(), new_run(hf, KEYS | keys, rows, "alone").train().stored())
    model = classifiers.load(run.export("--merge-lora")) if keys else hf_files.load(run.export())
    assert model.get_input_embeddings().num_embeddings == models.VOCAB + 3


@pytest.mark.parametrize(("spare", "keys"), [(0, {}), (5, LORA)])
def test_the_tokens_outlast_later_runs_and_conversions(base, new_run, mbridge, tmp_path, spare, keys):
    hf, later = base(spare), tmp_path / "later"
    first = new_run(hf, KEYS | keys, TEXTS).train().export(*(["--merge-lora"] if keys else []))
    second = new_run(first, name="second").train().export()
    mbridge("import", "--hf-model", second, "--megatron-path", later, "--tp", 2)
    mbridge("export", "--megatron-path", later, "--hf-model", hf, "--hf-path", tmp_path / "back")
    assert_knows_the_tokens(tmp_path / "back", models.VOCAB - spare)
    hf_files.assert_same_bits(tmp_path / "back", second)


@pytest.mark.parametrize(
    ("spare", "tied", "options"),
    [
        (9, False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (9, True, {}),
        (0, True, {"modules_to_save": ["embed_tokens"]}),
        (0, True, {"modules_to_save": ["lm_head"]}),
        (0, False, {"target_modules": ["embed_tokens", "lm_head"]}),
        (0, True, {"target_modules": ["embed_tokens"]}),
    ],
)
def test_an_adapter_that_was_resized_to_its_tokenizer_merges(base, mbridge, tmp_path, spare, tied, options):
    hf, adapter = base(spare, tie_word_embeddings=tied), tmp_path / "adapter"
    model, tokenizer = hf_files.load(hf), transformers.AutoTokenizer.from_pretrained(hf)
    tokenizer.add_special_tokens({"extra_special_tokens": TOKENS})
    model.resize_token_embeddings(len(tokenizer))
    model = classifiers.save_adapter(model, adapter, task_type="CAUSAL_LM", **options)
    tokenizer.save_pretrained(adapter)
    tokens, run = hf_files.TOKENS % len(tokenizer), peft_files.Jobs(mbridge, hf)
    for each in (adapter, run("import", adapter)):
        merged = run("merge-lora", each)
        assert_knows_the_tokens(merged, models.VOCAB - spare)
        hf_files.assert_same_logits(*(classifiers.scores(one, tokens) for one in (hf_files.load(merged), model)))
    if spare:
        models.write_tokenizer(adapter)
        run.refuses("merge-lora", adapter, naming="resized vocabulary")


def test_tokens_that_ms_swift_added_are_missed_aloud(base, mbridge, tmp_path):
    hf, run = base(5), tmp_path / "megatron"
    mbridge("import", "--hf-model", hf, "--megatron-path", run)
    for name in ("run_config.yaml", "mbridge.json"):
        (run / "iter_0000001" / name).unlink()
    arguments = Namespace(new_special_tokens=["w5", "<tool>"], torch_dtype="float32")
    torch.save({"args": arguments}, run / "iter_0000001/common.pt")
    log = mbridge("export", "--megatron-path", run, "--hf-model", hf, "--hf-path", tmp_path / "back").stderr
    assert "this tokenizer lacks: <tool>." in log


def test_what_is_refused(base, hf_model, new_run, tmp_path):
    run = new_run(base(), KEYS, TEXTS)
    run.refuses({"dataset.new_special_tokens": tmp_path / "absent.txt"}, naming="absent.txt")
    run.refuses(
        {"algorithm": "gkd", "gkd.teacher_model": tmp_path / "hf"}, naming="cannot go with algorithm=gkd", status=2
    )
    run.refuses({"checkpoint.pretrained_checkpoint": hf_model(name="bare")}, naming="needs a tokenizer")


def test_a_published_tokenizer_keeps_all_else(published, hf_model, new_run):
    hf = hf_model(vocab_size=49152, num_hidden_layers=1)
    for file in published.glob("*token*.json"):
        shutil.copy(file, hf)
    chat = [{"role": "user", "content": "Añade 2 + 2 <tool>"}, {"role": "assistant", "content": "</tool> 4"}]
    result = (
        new_run(hf, KEYS | {"dataset.seq_length": 64, "train.train_iters": 1}, [{"messages": chat}]).train().export()
    )
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (result, hf))
    theirs.add_special_tokens({"extra_special_tokens": TOKENS}, replace_extra_special_tokens=False)
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    assert (ours.get_vocab(), ours.all_special_tokens) == (theirs.get_vocab(), theirs.all_special_tokens)
    assert hf_files.config(result)["vocab_size"] == len(ours) == 49155
