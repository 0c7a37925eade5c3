"""Plans for ranks that are not there."""

import json
import math
import shutil

import pytest

import synthetic


def plan(mbridge, config, tmp_path, *words):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return mbridge.json("train", *words, f"model.config={tmp_path / 'config.json'}", "--dry-run")


def count_parameters(config):
    return sum(math.prod(shape) for shard in synthetic.shards(config) for shape in shard.values())


def test_a_large_run_by_its_formulas(mbridge, tmp_path):
    config = synthetic.MOE | {"num_hidden_layers": 46}
    words = ["train.global_batch_size=512", "dataset.seq_length=4096", "--world-size", 128, "--pp", 4, "--ep", 32]
    result = plan(mbridge, config, tmp_path, *words)
    assert result["pipeline_bubble"] == pytest.approx(3 / (16 + 3))
    assert [stage["micro_batches_in_flight"] for stage in result["stages"]] == [4, 3, 2, 1]
    assert [stage["holds"] for stage in result["stages"]] == [
        ["the embedding to model.layers.10"],
        ["model.layers.11 to model.layers.22"],
        ["model.layers.23 to model.layers.34"],
        ["model.layers.35 to the head"],
    ]
    assert {stage["experts_per_rank"] for stage in result["stages"]} == {4}
    state = sum(32 * stage["bytes_by_purpose"]["optimizer"] for stage in result["stages"])
    assert state == pytest.approx(10 * count_parameters(config), rel=1e-3)
    assert result["stages"][1]["bytes_sent_per_step"]["the micro-batches of the pipeline"] == 2 * 16 * 4096 * 2048 * 2

    interleaved = plan(mbridge, config, tmp_path, *words, "model.virtual_pipeline_model_parallel_size=3")
    assert interleaved["pipeline_bubble"] == pytest.approx(3 / (3 * 16 + 3))


@pytest.mark.parametrize(
    ("strategy", "bytes_each"), [("no_shard", 16), ("optim", 6 + 10 / 8), ("optim_grads_params", 2)]
)
def test_what_each_sharding_keeps(mbridge, tmp_path, strategy, bytes_each):
    config = synthetic.DENSE | {"tie_word_embeddings": False}
    result = plan(mbridge, config, tmp_path, f"ddp.data_parallel_sharding_strategy={strategy}", "--world-size", 8)
    kept = sum(result["stages"][0]["bytes_by_purpose"][purpose] for purpose in ("weights", "gradients", "optimizer"))
    assert kept == pytest.approx(bytes_each * count_parameters(config), rel=1e-3)


def test_a_suggested_layout_fits(mbridge, tmp_path):
    config, words = (
        synthetic.MOE | {"num_hidden_layers": 48, "mlp_only_layers": [*range(8), 46, 47]},
        ["--world-size", 16],
    )
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        "train: {global_batch_size: 64}\nmodel: {expert_model_parallel_size: 2, expert_tensor_parallel_size: 2}"
    )
    assert plan(mbridge, config, tmp_path, recipe, *words)["stages"][0]["bytes"] > 80e9
    for each in plan(mbridge, config, tmp_path, recipe, *words, "--suggest", "80GB")["suggestions"]:
        result = plan(mbridge, config, tmp_path, recipe, *words, *each["overrides"])
        assert result["layout"] == each["layout"]
        assert max(stage["bytes"] for stage in result["stages"]) == pytest.approx(each["bytes"], rel=0.02)
        assert each["bytes"] < 72e9
    mbridge.refuses("train", f"model.config={tmp_path}", "--dry-run", *words, "--suggest", "8GB", naming="no layout")


@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")
def test_predicted_memory_is_what_ranks_take_and_experts_divide(mbridge, new_run, tmp_path):
    config = synthetic.MOE | {"vocab_size": 4096, "num_hidden_layers": 2, "num_experts": 16}
    (tmp_path / "config.json").write_text(json.dumps(config))
    rows = [{"input_ids": [3 + (i * j) % 4000 for j in range(128)]} for i in range(1, 5)]
    keys = {"model.config": tmp_path / "config.json", "mixed_precision": "bf16_mixed", "dataset.seq_length": 128}
    run = new_run(None, keys | {"train.train_iters": 1}, rows)
    measured = []
    for flags in ([], ["--nproc-per-node", 2, "--ep", 2], ["--nproc-per-node", 2, "--pp", 2]):
        stages = mbridge.json(*run.words({}, "--dry-run", *flags))["stages"]
        measured.append(mbridge.json(*run.words({}, "--no-save", *flags))["peak_host_bytes"])
        assert [measured[-1][0], measured[-1][-1]] == pytest.approx([stages[0]["bytes"], stages[-1]["bytes"]], rel=0.1)
    experts = 2 * 16 * 3 * 768 * 2048
    others = count_parameters(config) - experts
    assert measured[0][0] - measured[1][0] == pytest.approx(16 * experts / 2 + 10 * others / 2, rel=0.1)
