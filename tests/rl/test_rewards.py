"""What a reward function is given, and what becomes of its faults."""

import json

import pytest

import rl_runs

RECORDING = """
import json, multiprocessing, pathlib, subprocess
from rows import MARK

def mark(_):
    return MARK

async def record(trainer_state, log_metric, log_extra, **arguments):
    print("scoring")
    subprocess.run(["cat"])
    log_metric("step", trainer_state.global_step + 5)
    log_extra("gold", arguments["answer"])
    pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(arguments))
    with multiprocessing.Pool(2) as pool:
        return pool.map(mark, arguments["prompts"])
"""


def test_rows_of_any_form_reach_the_function_as_in_trl(hf_model, new_run, tmp_path):
    hf = rl_runs.with_tokenizer(hf_model())
    (hf / "chat_template.jinja").write_text(
        "{% for m in messages %}w9 {{ m.content }} {% endfor %}{% if add_generation_prompt %}w8{% endif %}"
    )
    question = [{"role": "user", "content": "w30"}]
    rows = [
        {"prompt": question, "answer": "1"},
        {"messages": [*question, {"role": "assistant", "content": "w31"}]},
        {"instruction": "w32"},
        {"prompt": "w33 w34"},
        {"prompt": "w35 " * 60},
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
    ]
    (tmp_path / "rows.py").write_text("MARK = 0.1\n")
    keys = {"grpo.num_generations": 2, "train.global_batch_size": 10, "train.train_iters": None}
    run = new_run(hf, rl_runs.grpo_keys(tmp_path, RECORDING, ["record"]) | keys, rows).train()
    assert "1 of 6 rows are longer than" in run.log and "scoring" in run.log
    lines, seen = rl_runs.completions(run), json.loads((tmp_path / "seen.json").read_text())
    assert [line["prompt_ids"] for line in lines[::2]] == [[9, 30, 8], [9, 30, 8], [9, 32, 8], [33, 34], [5, 6]]
    assert seen["prompts"][::2] == [question, question, [{"role": "user", "content": "w32"}], "w33 w34", None]
    assert seen["answer"] == ["1", "1", *[None] * 8]
    assert seen["completion_ids"] == [line["completion_ids"] for line in lines]
    texts = [" ".join(f"w{token}" for token in line["completion_ids"] if token not in (0, 2)) for line in lines]
    assert seen["completions"] == [[{"role": "assistant", "content": text}] for text in texts[:6]] + texts[6:]
    assert run.metrics("logged") == [{"step": 5}] and lines[0]["gold"] == "1"
    assert run.metrics("grad_norm") == [0]  # equal rewards teach nothing


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("[1]", "gave 1 rewards for 8"),
        ("[float('nan')] * 8", "not finite"),
        ("__import__('time').sleep(600)", "no answer in"),
        ("__import__('os')._exit(1)", "ended without an answer"),
    ],
)
def test_a_failing_function_ends_the_run_with_a_save(hf_model, new_run, tmp_path, fault, message):
    source = f"calls = []\ndef f(**_):\n    calls.append(1)\n    return range(8) if len(calls) == 1 else {fault}\n"
    rows = [{"input_ids": [5, 6]}] * 4
    run = new_run(hf_model(), rl_runs.grpo_keys(tmp_path, source, ["f"]), rows)
    run.refuses({"dist.distributed_timeout_minutes": 0.1}, "--nproc-per-node", 2, "--in-process", naming=message)
    assert run.iterations() == [1]
    assert run.resume().iterations() == [1, 2]


def test_mistakes_are_refused_before_the_first_step(hf_model, new_run, tmp_path):
    run = new_run(rl_runs.with_tokenizer(hf_model()), rl_runs.grpo_keys(tmp_path), rl_runs.prompts())
    run.refuses({"grpo.reward_funcs": f"{tmp_path}/rewards.py:absent"}, naming="defines no function absent")
    run.refuses({"grpo.reward_funcs": "absent.py:f"}, naming="FILE.py:NAME")
    (tmp_path / "needy.py").write_text("import no_such_package\n")
    run.refuses({"grpo.reward_funcs": f"{tmp_path}/needy.py:f"}, naming=["no_such_package", "MBRIDGE_PYTHON"])
    for keys, message in [
        ({"grpo.reward_funcs": None}, "needs grpo.reward_funcs"),
        ({"algorithm": None}, "but algorithm is sft"),
        ({"gkd.beta": 1}, "but algorithm is grpo"),
        ({"grpo.num_generations": 3}, "not a multiple of grpo.num_generations"),
        ({"grpo.reference_model": "other"}, "grpo.beta is 0"),
        ({"sync.interval": 2}, "without sync.server"),
        ({"dataset.packing": True}, "dataset.packing"),
    ]:
        run.refuses(keys, naming=message, status=2)
    (tmp_path / "empty.jsonl").write_text('{"prompt": "w5"}\n{"prompt": ""}\n')
    run.refuses({"dataset.path": tmp_path / "empty.jsonl"}, naming="line 2: the prompt has no tokens")
    assert not run.folder.exists()


def test_a_batch_without_rewards_is_passed_over(hf_model, new_run, tmp_path):
    source = "def f(gold, **_):\n    return [each and i for i, each in enumerate(gold)]\n"
    rows = [{"input_ids": [5], "gold": gold} for gold in (None, None, 1, 1)]
    run = new_run(hf_model(), rl_runs.grpo_keys(tmp_path, source, ["f"]), rows).train()
    assert run.metrics("reward") == [None, 3.5] and "None for all completions" in run.log


def test_a_run_does_not_resume_with_another_reference_or_other_groups(hf_model, new_run, tmp_path):
    keys = rl_runs.grpo_keys(tmp_path, names=["low_words"]) | {"grpo.beta": 0.1, "train.exit_interval": 1}
    keys["optimizer.lr"] = 1e-6
    run = new_run(hf_model(), keys, [{"input_ids": [5], "bound": 90}] * 4).train()
    run.refuses({"checkpoint.load": run.folder, "grpo.num_generations": 2}, naming="grpo.num_generations")
    hf_model(seed=1)
    run.refuses({"checkpoint.load": run.folder}, naming="have changed since the run began")
    assert run.resume({"grpo.reference_model": hf_model(name="again")}).metrics("kl")[1] < 0.01
