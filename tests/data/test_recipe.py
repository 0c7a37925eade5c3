"""Recipes as people write them, and the ones that must be refused."""

import re
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
LEAST = ["checkpoint.pretrained_checkpoint=model", "dataset.path=rows.jsonl"]


def read(user, text, *words, status=0):
    (user.folder / "recipe.yaml").write_bytes(text.encode())
    return user.run("recipe", "recipe.yaml", *words, status=status)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_as_people_save_it(user, line_end):
    text = """\ufeff# A comment
    ---
    mixed_precision: FP32

    checkpoint: {pretrained_checkpoint: ~/model, save: 007, load: null, save_optim: No}
    dataset.path:\trows.jsonl\t
    dataset:
      seq_length: 1_000  # tokens
      shuffle: False
      packing: yes
    train: {train_iters: 1e3, seed: 9007199254740993}
    optimizer:
      lr: 1e-4
      weight_decay: "0"
    scheduler: {lr_decay_style: wsd}
    model: {recompute_granularity: None}
    logger:
    ddp: {}
    """
    user.environment["HOME"] = "/home/someone"
    expected = {
        "mixed_precision": "fp32",
        "checkpoint.pretrained_checkpoint": "/home/someone/model",
        "checkpoint.save": "007",
        "checkpoint.load": None,
        "checkpoint.save_optim": False,
        "dataset.path": [{"path": "rows.jsonl", "weight": None}],
        "dataset.seq_length": 1000,
        "dataset.shuffle": False,
        "dataset.packing": True,
        "train.train_iters": 1000,
        "train.seed": 2**53 + 1,
        "optimizer.lr": 1e-4,
        "optimizer.weight_decay": 0,
        "scheduler.lr_decay_style": "WSD",
        "model.recompute_granularity": "none",
    }
    recipe = read(user, text.replace("\n    ", line_end))
    assert {key: recipe[key] for key in expected} == expected


def test_the_command_line_overrides_the_file(user):
    text = "train: {epochs: 2, seed: 1}\noptimizer: {lr: 1}\npeft: {type: lora, dim: 4}"
    recipe = read(user, text, *LEAST, "train.train_iters=5", "+train.seed=2", "optimizer.lr=null", "peft=null")
    keys = ["train.epochs", "train.train_iters", "train.seed", "optimizer.lr", "peft.type"]
    assert [recipe[key] for key in keys] == [None, 5, 2, None, None]


@pytest.mark.parametrize("path", ["a b", "x=1,y=2", "[run]", "{a}", "a: b", "a #1", "*", "1e3", "no", "é", "'q'"])
def test_a_path_stays_text(user, path):
    (user.folder / path).touch()
    recipe = user.run("recipe", "model.config=config.json", f"checkpoint.save={path}", f"dataset.path={path}")
    assert (recipe["checkpoint.save"], recipe["dataset.path"]) == (path, [{"path": path, "weight": None}])


@pytest.mark.parametrize("form", ["q_proj,v_proj", "[q_proj,v_proj]", "['q_proj', 'v_proj']", "q_proj, v_proj"])
def test_lists(user, form):
    recipe = user.run("recipe", *LEAST, "peft.type=lora", f"peft.target_modules={form}")
    assert recipe["peft.target_modules"] == ["q_proj", "v_proj"]


@pytest.mark.parametrize(
    ("form", "weights"),
    [
        ("a,b", [None, None]),
        ("[a, {path: b}]", [None, None]),
        ("0.7 a 0.3 b", [0.7, 0.3]),
        ("[7, a, 3, b]", [7, 3]),
        ("[{path: a, weight: 0.7}, {weight: 3e-1, path: b}]", [0.7, 0.3]),
    ],
)
def test_blends(user, form, weights):
    expected = [{"path": path, "weight": weight} for path, weight in zip("ab", weights, strict=True)]
    assert read(user, f"dataset:\n  path: {form}", LEAST[0])["dataset.path"] == expected
    assert user.run("recipe", LEAST[0], f"dataset.path={form}")["dataset.path"] == expected


@pytest.mark.parametrize(
    ("text", "naming"),
    [
        ("train:\n  train_iter: 3", "line 2: there is no key train.train_iter. Did you mean train.train_iters?"),
        ("train:\n  lr: 3", "Did you mean optimizer.lr?"),
        ("optimiser:\n  lr: 3", "Did you mean optimizer.lr?"),
        ("seq_length: 3", "Did you mean dataset.seq_length?"),
        ("peft: lora", "peft is a section, with keys such as peft.type"),
        ("peft: {peft: {type: lora}}", "no key peft.peft"),
        ("train:\n  seed: 1\n  seed: 2", "line 3: train.seed is given twice"),
        ("train.seed: 1\ntrain: {seed: 2}", "train.seed is given twice"),
        ("train: {seed: 1.5}", "whole number"),
        ("train: {seed: 1e30}", "whole number"),
        ("train: {seed: [1]}", "train.seed is [1]"),
        ("train: {global_batch_size: 0}", "at least 1"),
        ("optimizer:\n  lr: 0,001", 'optimizer.lr is "0,001"'),
        ("optimizer: {lr: .nan}", "a number"),
        ("optimizer: {lr: inf}", "a number"),
        ("optimizer: {adam_beta2: 1}", "below 1"),
        ("optimizer: {lr: 1e-5, min_lr: 1e-4}", "above optimizer.lr"),
        ("dataset: {shuffle: maybe}", "true or false"),
        ("dataset: {validation_path: [a, {path: b, weight: 1}]}", "all or none"),
        ("dataset: {validation_path: [{path: b, wieght: 1}]}", "wieght"),
        ("dataset: {validation_path: 0 a 1 b}", "above 0"),
        ("dataset: {validation_path: a, validation_split: 0.1}", "cannot go with"),
        ("mixed_precision: fp16", "one of fp32, bf16_mixed"),
        ("checkpoint: {load: ''}", "takes a path"),
        ("train: {train_iters: 1, epochs: 1}", "cannot go with"),
        ("train: {global_batch_size: 4, micro_batch_size: 3}", "not a multiple"),
        ("model: {config: c}", "cannot go with checkpoint.pretrained_checkpoint"),
        ("peft: {adapter: a, dim: 16}", "cannot go with peft.dim"),
        ("peft: {dim: 8}", "without peft.type"),
        ("train: [", "not valid YAML"),
        ("train:\n\tseed: 1\n\tepochs: 1", "spaces, not tabs"),
        ("- a", "key: value"),
        ("train.seed: 1\n---\ntrain.seed: 2", "several YAML documents"),
    ],
)
def test_a_wrong_file(user, text, naming):
    assert naming in read(user, text, *LEAST, status=2)


@pytest.mark.parametrize(
    ("words", "naming"),
    [
        (LEAST[1:], "names no model"),
        ([LEAST[1], "model.config=c", "peft.type=lora"], "needs trained weights"),
        ([*LEAST, "train.epochs=1", "train.train_iters=1"], "cannot go with"),
        ([*LEAST, "train.seed=1", "train.seed=2"], "given twice"),
        ([*LEAST, "optimizer.lr="], "takes a number"),
        ([*LEAST, "optimizer.lr", "3"], "not key=value"),
        ([*LEAST, "=3"], "no key"),
    ],
)
def test_a_wrong_command_line(user, words, naming):
    assert naming in user.run("recipe", *words, status=2)


@pytest.mark.parametrize("peft", [[], ["peft.type=dora", "peft.target_modules=a,b"], ["peft.adapter=a"]])
def test_its_json_reads_back(user, peft):
    recipe = user.run("recipe", LEAST[0], "dataset.path=1 a 2 b", *peft)
    assert read(user, yaml.safe_dump(recipe)) == recipe


def test_precisions_have_megatron_bridges_names(user, megatron_installed):
    import megatron

    source = next(Path(each, "bridge/training/mixed_precision.py") for each in megatron.__path__).read_text()
    for name in re.findall(r"^def (bf16_\w+)\(", source, re.MULTILINE):
        assert user.run("recipe", *LEAST, f"mixed_precision={name}")["mixed_precision"] == name


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe", "qwen3_next", "deepseek", "nemotron_h", "gpt_oss"])
@pytest.mark.parametrize("job", ["pretrain", "sft", "lora"])
def test_ready_recipes(user, family, job):
    recipe = user.run("recipe", ROOT / "recipes" / family / f"{job}.yaml", "dataset.path=a", "checkpoint.save=b")
    assert (bool(recipe["model.config"]), bool(recipe["peft.type"])) == (job == "pretrain", job == "lora")


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe"])
@pytest.mark.parametrize("job", ["sft", "lora"])
def test_ready_recipes_with_images(user, family, job):
    recipe = user.run("recipe", ROOT / "recipes" / family / f"{job}.yaml", "dataset.path=a", "checkpoint.save=b")
    assert recipe["model.freeze_vision_model"]
    assert bool(recipe["peft.type"]) == recipe["model.freeze_vision_projection"] == (job == "lora")


def test_the_manual_has_every_key_with_its_default_and_help(user):
    described = re.findall(r"^  ([\w.]+)=?(.*)\n +(.*)\n", user.run("keys"), re.MULTILINE)
    assert {key for key, _, _ in described} == set(user.run("recipe", *LEAST))
    manual = (ROOT / "docs/recipes.md").read_text()
    for key, default, meaning in described:
        assert f"| `{key}` | {default} | {meaning}" in manual
