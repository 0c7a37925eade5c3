"""Tokenised rows, which need no Python: reading, cutting, packing, shuffling, splitting and blending."""

import collections
import json
import random
import resource

import pytest
from data_user import documents, sample_of


@pytest.fixture(autouse=True)
def without_python(user):
    user.environment["MBRIDGE_PYTHON"] = "/nonexistent"


def numbered(count, longest=20, first=0):
    """Each row repeats its own number."""
    lengths = random.Random(count)
    return [{"input_ids": [first + number] * lengths.randint(2, longest)} for number in range(count)]


def numbers(samples):
    return [document["ids"][0] for document in documents(samples)]


def test_labels_are_shifted_and_nothing_is_added(user):
    rows = [
        {"input_ids": [5, 6, 7]},
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, -100]},
        {"labels": [1, 2, -100], "input_ids": [5, 6, 7], "source": "other labels", "score": float("nan")},
        {"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0], "labels": None},
        {"input_ids": [5.0, 6, 7], "completion_mask": [False, False, True]},
    ]
    labels = [[6, 7, -1], [-1, 7, -1, -1], [2, -1, -1], [6, -1], [-1, 7, -1]]
    ids = [[5, 6, 7], [5, 6, 7, 8], [5, 6, 7], [5, 6], [5, 6, 7]]
    assert [(each["ids"], each["labels"]) for each in user.samples(user.write(rows))] == [
        *zip(ids, labels, strict=True)
    ]


def test_files_as_people_save_them(user):
    rows = numbered(5)
    expected = user.data(user.write(rows))
    lines = [json.dumps(row) for row in rows]
    for text in [
        "\ufeff" + "\r\n\r\n".join(lines),
        "\n \t\n" + "".join(f"\ufeff\t{line} \n" for line in lines) + "\n\n",
        json.dumps(rows),
        "\ufeff" + json.dumps([row | {"note": 'a ], "\\'} for row in rows], indent=2).replace("\n", "\r\n"),
    ]:
        (user.folder / "other.json").write_bytes(text.encode())
        assert user.data("other.json") == expected


@pytest.mark.parametrize(
    ("line", "naming"),
    [
        ('{"input_ids": [1, 2', "not valid JSON"),
        ('{"input_ids": [1, 2]} {"input_ids": [1, 2]}', "not valid JSON"),
        ('{"input_ids": [1, 02]}', "not valid JSON"),
        ('{"input_ids": [1, 2]}\0{}', "zero byte"),
        ("[1, 2]", "JSON object"),
        ('{"ids": [1, 2]}', "text, messages, input_ids"),
        ('{"input_ids": "1 2"}', "list of whole numbers"),
        ('{"input_ids": [[1, 2]]}', "not a whole number"),
        ('{"input_ids": [1, 2.5]}', "2.5"),
        ('{"input_ids": [1, true]}', "true"),
        ('{"input_ids": [1, 4294967297]}', "4294967297"),
        ('{"input_ids": [1, -2]}', "negative"),
        ('{"input_ids": [1, 100000]}', "token id 100000 is outside the model's vocabulary of 100000"),
        ('{"input_ids": [1, 2], "labels": [1, 100001]}', "token id 100001"),
        ('{"input_ids": [1, 2], "labels": [2]}', "labels has 1 entries"),
        ('{"input_ids": [1, 2], "labels": [-1, 2]}', "neither a token id nor -100"),
        ('{"input_ids": [1, 2], "loss_mask": [1, 0]}', "Give labels"),
        ('{"input_ids": [1, 2], "attention_mask": [1, 2]}', "only 0 and 1"),
        ('{"text": "words"}', "dataset.tokenizer"),
    ],
)
def test_a_bad_row_is_named_by_its_line(user, line, naming):
    good = json.dumps({"input_ids": list(range(30))})
    (user.folder / "rows.jsonl").write_text(f"{good}\r\n\n{line}\n{good}\n")
    message = user.refusal("rows.jsonl")
    assert "rows.jsonl, line 3: " in message
    assert naming in message
    assert not list(user.folder.rglob("*.partial"))


@pytest.mark.parametrize(
    ("content", "naming"),
    [
        (b"", "no row to learn from"),
        (b"[]", "no row to learn from"),
        (b'[\n{"input_ids": [1, 2]},\n{"input_ids": [1, 2]}', "truncated"),
        (b'[\n{"input_ids": [1, 2]},\n\n{"input_ids": 1}]', "line 4"),
        (b"[1, 2]\n[3, 4]\n", "Each row should be an object"),
        ('{"input_ids": [1, 2]}'.encode("utf-16"), "UTF-8"),
        (None, "No such file"),
    ],
)
def test_a_bad_file(user, content, naming):
    if content is not None:
        (user.folder / "rows.json").write_bytes(content)
    assert naming in user.refusal("rows.json")


def test_long_rows_and_rows_without_loss_are_counted(user):
    long = [1, 2, 3, 4, 5, 6]
    rows = [{"input_ids": ids} for ids in (long, long[:4], [1], [])]
    rows += [{"input_ids": long, "labels": [-100] * 4 + [5, 6]}, {"input_ids": [1, 2], "labels": [1, -100]}]
    path = user.write(rows)
    assert user.samples(path, seq_length=4) == [sample_of(long[:4])] * 2
    assert "1 of 6 rows are longer than dataset.seq_length 4, and are truncated" in user.log
    assert "1 of 6 rows are longer than dataset.seq_length 4 and carry no loss within it" in user.log
    assert "3 of 6 rows carry no loss" in user.log
    assert user.samples(path, seq_length=4, too_long="drop") == [sample_of(long[:4])]
    assert "2 of 6 rows are longer than dataset.seq_length 4, and are dropped" in user.log


@pytest.mark.parametrize(("count", "longest"), [(50, 20), (40_000, 4)])  # the second spans three blocks
def test_rows_in_order_share_a_pack_while_they_fit(user, count, longest):
    rows = numbered(count, longest)
    packs = [[]]
    for row in rows:
        if sum(packs[-1]) + len(row["input_ids"]) > 50:
            packs.append([])
        packs[-1].append(len(row["input_ids"]))
    data = user.data(user.write(rows), packing=True, seq_length=50)["training"]
    assert [sample["lengths"] for sample in data["samples"]] == packs
    assert documents(data["samples"]) == [sample_of(row["input_ids"]) for row in rows]
    assert (data["most_tokens"], data["most_documents"]) == (max(map(sum, packs)), max(map(len, packs)))


@pytest.mark.parametrize(("count", "longest", "packing"), [(500, 40, True), (500, 40, False), (40_000, 4, True)])
def test_each_shuffled_epoch_holds_every_row_once(user, count, longest, packing):
    rows = numbered(count, longest)
    data = user.data(user.write(rows), shuffle=True, packing=packing, seq_length=64, epochs=2)["training"]
    epochs = [data["samples"][: data["per_epoch"]], data["samples"][data["per_epoch"] :]]
    assert numbers(epochs[0]) != numbers(epochs[1])
    for epoch in epochs:
        assert sorted(documents(epoch), key=lambda each: each["ids"]) == [sample_of(row["input_ids"]) for row in rows]
        assert 0.4 < sum(numbers(epoch)[: count // 2]) / sum(range(count)) < 0.6
    assert data["most_tokens"] == max(len(sample["ids"]) for sample in data["samples"]) <= 64
    assert not packing or data["tokens"] / len(data["samples"]) > 0.98 * 64


def test_identity_follows_the_samples_and_not_the_file(user):
    def identity(rows, name="rows.jsonl", **keys):
        return user.data(user.write(rows, name), **{"shuffle": True, **keys})["training"]["identity"]

    rows = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}]
    assert identity(rows) == identity(rows, "moved.jsonl")
    others = [
        identity(rows),
        identity(rows[::-1]),
        identity([{"input_ids": [1, 2]}, {"input_ids": [3, 4, 5]}]),
        identity([rows[0] | {"labels": [1, -100, 3]}, rows[1]]),
        identity(rows, shuffle=False),
        identity(rows, packing=True),
        identity(rows, seq_length=2),
        identity(rows, validation_split=0.5),
        identity(rows, **{"train.seed": 1}),
    ]
    assert len(set(others)) == len(others)


def test_a_cached_file_is_checked_against_each_vocabulary(user):
    path = user.write([{"input_ids": [1, 2]}, {"input_ids": [1, 50]}, {"input_ids": [1, 60]}])
    user.samples(path)
    user.vocabulary = 50
    assert "line 2: token id 50" in user.refusal(path)


def test_validation(user):
    path = user.write(numbered(100))
    assert user.data(path)["validation"] is None
    assert numbers(user.data(path, validation_split=0.1)["validation"]["samples"]) == list(range(90, 100))
    assert numbers(user.data(path, validation_path=user.write(numbered(2), "v"))["validation"]["samples"]) == [0, 1]
    assert user.data(path, validation_split=1e-6)["validation"]["per_epoch"] == 1
    assert "too few rows" in user.refusal(user.write(numbered(1), "one"), validation_split=0.5)

    runs = [user.data(path, validation_split=0.1, shuffle=True, packing=True, **{"train.seed": n}) for n in (1, 2)]
    assert runs[0]["validation"] == runs[1]["validation"]
    held = numbers(runs[0]["validation"]["samples"])
    assert len(held) == 10
    assert min(held) < 90
    assert sorted(held + numbers(runs[0]["training"]["samples"])) == list(range(100))


def test_files_without_weights_are_joined(user):
    rows = numbered(9)
    expected = user.samples(user.write(rows), packing=True, seq_length=50)
    paths = [user.write(part, f"parts/{i}.jsonl") for i, part in enumerate([rows[:4], [], rows[4:]])]
    assert user.samples(",".join(map(str, paths)), packing=True, seq_length=50) == expected
    assert user.samples("parts", packing=True, seq_length=50) == expected


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_blend_keeps_its_proportions_at_every_point(user, shuffle):
    sizes, weights = [10, 50, 7], [0.695, 0.3, 0.005]
    for part, size in enumerate(sizes):
        user.write(numbered(size, first=100 * part), f"part{part}")
    data = user.data("69.5 part0 30 part1 0.5 part2", shuffle=shuffle, epochs=30)["training"]
    assert data["per_epoch"] == sum(sizes)
    taken = collections.defaultdict(list)
    for count, number in enumerate(numbers(data["samples"]), 1):
        taken[number // 100].append(number % 100)
        assert all(abs(len(taken[part]) - weight * count) <= 1 for part, weight in enumerate(weights))
    for part, size in enumerate(sizes):
        for start in range(0, len(taken[part]) - size + 1, size):
            assert (sorted if shuffle else list)(taken[part][start : start + size]) == list(range(size))


def test_a_blend_holds_out_rows_of_each_part(user):
    user.write(numbered(10), "a")
    user.write(numbered(20, first=100), "b")
    data = user.data("9 a 1 b", validation_split=0.1, epochs=10)
    assert set(numbers(data["validation"]["samples"])) == {9, 118, 119}
    assert set(numbers(data["training"]["samples"])) == {*range(9), *range(100, 118)}


def test_ranks_that_start_together_agree(user):
    command = user.command(user.write(numbered(20_000)), mode="count")
    outputs = [rank.communicate()[0] for rank in [user.start(*command) for _ in range(4)]]
    assert [json.loads(output) for output in outputs] == [user.run(*command)] * 4
    assert len(list(user.folder.rglob("*.tokens"))) == 1


def test_a_cache_that_cannot_be_used_is_named(user):
    path = user.write(numbered(3))
    user.samples(path)
    (cached,) = user.folder.rglob("*.tokens")
    cached.write_bytes(cached.read_bytes()[:-3])
    assert f"{cached} are damaged" in user.refusal(path)
    user.environment["XDG_CACHE_HOME"] = str(path)
    assert "XDG_CACHE_HOME" in user.refusal(path)


def test_a_sample_is_shown_as_ids_without_a_tokenizer(user):
    path = user.write([{"input_ids": [1, 20, 3, 4, 50], "labels": [1, -100, 3, -100, 50]}])
    assert user.data(path, mode="show") == "--- document 1 of 1: 5 tokens, 2 with ⟦loss⟧\n1 20 ⟦3⟧ 4 ⟦50⟧\n"


def test_more_files_than_may_be_open(user):
    for number in range(100):
        user.write([{"input_ids": [number, 0]}], f"parts/{number:03}.jsonl")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, limits[1]))
    try:
        assert numbers(user.samples("parts")) == list(range(100))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
