from collections import Counter
from pathlib import Path

import numpy
import pytest
from swift_user import DENSE, chat, questions, write_rows

SFT = f"megatron sft --model {DENSE}"


def test_a_count_draws_rows_as_numpy_does_from_the_data_seed(user):
    rows, _ = user.rows(f"{SFT} --dataset rows.jsonl#5 --data_seed 7")
    assert rows == [{"messages": chat(**questions(8)[i])} for i in numpy.random.RandomState(7).permutation(8)[:5]]


def test_rows_are_repeated_only_after_some_are_held_out(user):
    rows, held = user.rows(f"{SFT} --dataset rows.jsonl#21 --split_dataset_ratio 0.25")
    assert len(held) == 2 and not any(row in rows for row in held)
    assert sorted(Counter(map(str, rows)).values()) == [3, 3, 3, 3, 3, 4]


def test_ms_swifts_forms_of_row_become_chats(user):
    Path("data").mkdir()
    Path("data/cat.png").touch()
    given = [
        {"ask": "a", "answer": "b", "system": "own", "id": 1},
        {"instruction": "a", "input": "c", "output": "b"},
        {"conversation": [{"human": "a", "assistant": "b"}], "image": "cat.png"},
        {"query": "c", "response": "d", "history": [["a", "b"]]},
    ]
    write_rows("data/a:b#c.jsonl", given)
    rows, _ = user.rows(f"""{SFT} --dataset data/a:b#c.jsonl --columns '{{"ask": "query"}}' --system all
        --loss_scale last_round""")
    system, (query, response) = {"role": "system", "content": "all"}, chat("a", "b")
    assert rows == [
        {"messages": [system | {"content": "own"}, query, response]},
        {"messages": [system, *chat("a\nc", "b")]},
        {"messages": [system, *chat("<image>a", "b")], "images": [str(Path("data/cat.png").absolute())]},
        {"messages": [system, query, response | {"loss": False}, *chat("c", "d")]},
    ]


def test_subsets_and_names_come_through_the_datasets_library(user):
    for subset in "abc":
        write_rows(f"set/{subset}/train.jsonl", [{"query": subset, "response": "r"}])
    configs = "".join(f"- config_name: {subset}\n  data_dir: {subset}\n" for subset in "abc")
    Path("set/README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    about = [{"query": "who", "response": "{{NAME}} of {{AUTHOR}}", "tag": tag} for tag in ("zh", "en")]
    write_rows("swift/self-cognition/train.jsonl", about)
    Path("held.csv").write_text("query,response\nq,NA\n")
    rows, held = user.rows(f"""{SFT} --dataset hf::set:c/a swift/self-cognition --val_dataset held.csv
        --model_name Ming Bright --model_author us""")
    expected = [("c", "r"), ("a", "r"), ("who", "Ming of us"), ("who", "Bright of us")]
    assert rows == [{"messages": chat(*pair)} for pair in expected]
    assert held == [{"messages": chat("q", "NA")}]


@pytest.mark.parametrize(
    ("flags", "naming"),
    [
        ("--dataset data/absent.jsonl", "no such file"),
        ("--dataset rows.jsonl#many", "count after #"),
        ("--dataset rows.jsonl:part", "no subsets"),
        ("--dataset ms::a/b", "ModelScope"),
        ("--dataset odd.jsonl", "row 2: both answer and text"),
    ],
)
def test_bad_data_is_named(user, flags, naming):
    write_rows("odd.jsonl", [{"text": "a"}, {"answer": "a", "text": "b"}])
    user.refuses(f"{SFT} {flags}", [flags, naming], status=1)
    assert not Path("megatron_output").exists()
