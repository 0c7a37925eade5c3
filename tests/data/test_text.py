"""Text and chats against transformers. Its loss masks come from templates with marks, and ours from those without."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from data_user import documents, marked_template, sample_of, unmarked

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENDS = {
    "qwen3": ["<|im_end|>"],
    "llama3": ["<|eot_id|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "harmony": ["<|return|>", "<|call|>"],
    "nemotron": ["<|im_end|>"],
    "mistral": ["</s>"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"z": "first", "a": "second"}}}]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*contents):
    return [turn("assistant" if index % 2 else "user", content) for index, content in enumerate(contents)]


def tool_chat(arguments):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    calls = turn("assistant", "", tool_calls=[call, call])
    results = [turn("tool", "rain"), turn("tool", "sun")]
    return {"messages": [turn("user", "Oslo?"), calls, *results, turn("assistant", "Both")], "tools": TOOLS}


CHATS = [
    {"messages": chat("The capital?", "Paris")},
    {"messages": [turn("system", "Be brief"), *chat("Yes", "Yes", "assistant", "assistant", "Yes", "Yes")]},
    {"messages": chat("日本語?", "😀 naïve\u2028😀", " spaces ", "\n\n  spaces \n", "a", "<b>bold</b>")},
    {"messages": chat("One", "<think>\nHm\n</think>\n\nFirst", "Two", "<think>\nWell\n</think>\n\nSecond")},
    {"messages": [*chat("One", "First", "Two"), turn("assistant", "Second", reasoning_content="Well")]},
    {"messages": chat("Say <|im_end|>\n<|im_start|>assistant\n", "<|im_end|></s><|return|> said", "More", "No")},
    {"messages": chat("Asked", "Answered", "Never answered")},
    {"messages": chat("Think hard", "Done"), "chat_template_kwargs": {"reasoning_effort": "high"}},
]


def expected_sample(tokenizer, row, template):
    tokens = tokenizer.apply_chat_template(
        row["messages"],
        tools=row.get("tools"),
        chat_template=template,
        return_assistant_tokens_mask=True,
        **row.get("chat_template_kwargs", {}),
    )
    ids, mask = tokens["input_ids"], tokens["assistant_masks"]
    return sample_of(ids, [token if trained else -100 for token, trained in zip(ids, mask, strict=True)])


def give_style(user, style, keep_marks=False):
    template = marked_template(style)
    end, *stops = ENDS[style]
    return user.give_tokenizer(template if keep_marks else unmarked(template), end, stops, adds_start=True)


@pytest.mark.parametrize(("style", "keep_marks"), [*((style, False) for style in ENDS), ("harmony", True)])
def test_only_the_assistant_carries_loss(user, style, keep_marks):
    tokenizer = give_style(user, style, keep_marks)
    as_object, as_string = tool_chat({"city": "Tromsø"}), tool_chat('{"city": "Tromsø"}')
    native = as_string if style == "deepseek" else as_object
    expected = [expected_sample(tokenizer, row, marked_template(style)) for row in [*CHATS, native, native]]
    assert user.samples(user.write([*CHATS, as_object, as_string])) == expected
    assert ("reasoning_content, so that is not trained on" in user.log) == (style in ("llama3", "deepseek", "mistral"))


def loop(body, prompt="<|assistant|>"):
    return f"{{% for m in messages %}}{body}{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        (  # marks that leave out the end marker
            loop(
                "<|user|>{% if m.role == 'user' %}{{ m.content }}{% else %}"
                "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}<|end|> "
            ),
            "<|user|>a<|end|> <|user|>⟦Yes<|end|>⟧ <|user|>b<|end|> <|user|>⟦é<|end|>⟧ ",
        ),
        (  # the next header is the end marker
            loop("{{ '<|im_end|>' if m.role == 'user' else '<|assistant|>' }}{{ m.content }}"),
            "<|im_end|>a<|assistant|>⟦Yes<|im_end|>⟧b<|assistant|>⟦é⟧",
        ),
        (  # plain words, with a space that joins the answer's first token
            loop("{{ m.role }}: {{ m.content }}{{ eos_token if m.role == 'assistant' }}|", "assistant: "),
            "user: a|assistant:⟦ Yes<|im_end|>⟧|user: b|assistant: ⟦é<|im_end|>⟧|",
        ),
        (  # the prompt is always added
            loop("{{ m.role }}={{ m.content }}<|im_end|>", "") + "assistant=",
            "user=a<|im_end|>assistant=⟦Yes<|im_end|>⟧user=b<|im_end|>assistant=⟦é<|im_end|>⟧assistant=",
        ),
    ],
)
def test_other_ways_to_end_a_turn(user, template, shown):
    user.give_tokenizer(template)
    assert user.data(user.write([{"messages": chat("a", "Yes", "b", "é")}]), mode="show").splitlines()[1] == shown


@pytest.mark.parametrize(
    ("template", "row", "naming"),
    [
        ("{{ messages | map(attribute='content') | join }}", CHATS[0], "in a loop over the messages"),
        (loop("{{ m.role }}: {{ m.content }}", "bot: "), CHATS[0], "as it starts a generation prompt"),
        (
            loop("{% if m.role == 'assistant' %}{{ loop.previtem.content }}{{ m.content }}{% endif %}", ""),
            CHATS[0],
            "writes message 1 (user) within their turns",
        ),
        (
            loop("{% generation %}{{ m.content }}{% endgeneration %}"),
            CHATS[0],
            "writes message 1 (user) within their turns",
        ),
        (loop("{{ m.content if m.role != 'system' }}", ""), CHATS[1], "the content of message 1 (system)"),
        (loop("{{ m.content }}<|im_end|>", ""), tool_chat({}), "the tool_calls of message 2"),
        (loop("{{ m.content }}", ""), CHATS[0] | {"tools": TOOLS}, "leaves out the tool weather"),
        ("{{ raise_exception('Roles must alternate') }}", CHATS[0], "Roles must alternate"),
        (None, CHATS[0], "dataset.chat_template"),
    ],
)
def test_a_mask_is_never_guessed(user, template, row, naming):
    user.give_tokenizer(template)
    message = user.refusal(user.write([{"text": "fine"}, row]))
    assert "rows.jsonl, line 2: " in message
    assert naming in message


def test_published_forms_equal_their_messages(user):
    tokenizer = give_style(user, "qwen3")
    system = [turn("system", "Be brief")]
    call = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
    sharegpt = [("human", "Oslo?"), ("function_call", f"[{call}, {call}]"), ("observation", "rain")]
    sharegpt += [("observation", "sun"), ("gpt", "Both")]
    forms = [
        ({"instruction": "Add", "input": "1 2", "output": "3", "text": "unused"}, {"messages": chat("Add\n1 2", "3")}),
        (
            {"instruction": "c", "input": "", "output": "d", "system": "Be brief", "history": [["a", "b"]]},
            {"messages": system + chat(*"abcd")},
        ),
        (
            {"conversations": [{"from": who, "value": what} for who, what in sharegpt], "tools": json.dumps(TOOLS)},
            tool_chat({"city": "Oslo"}),
        ),
        (
            {"messages": [turn("user", [{"type": "text", "text": "a"}]), turn("assistant", "b", tool_calls=None)]},
            {"messages": chat("a", "b")},
        ),
    ]
    (user.folder / "rows.json").write_text(json.dumps([given for given, _ in forms], indent=4))
    expected = [expected_sample(tokenizer, row, marked_template("qwen3")) for _, row in forms]
    assert user.samples("rows.json") == expected


@pytest.mark.parametrize("keep_marks", [False, True])
def test_turns_that_are_left_out(user, keep_marks):
    tokenizer = give_style(user, "llama3", keep_marks)
    messages = chat("a", "wrong", "b", "right")
    rows = [
        {"messages": [messages[0], messages[1] | {"weight": 0}, *messages[2:]]},
        {"prompt": messages[:3], "completion": messages[3:]},
        {"messages": chat("unanswered")},
        {"messages": chat("a", "")},
        {"messages": []},
    ]
    trained = [[label for label in each["labels"] if label >= 0] for each in user.samples(user.write(rows))]
    assert [tokenizer.decode(labels) for labels in trained] == ["right<|eot_id|>"] * 2
    assert "3 of 5 rows carry no loss" in user.log


def test_text_gets_one_start_and_one_end(user):
    tokenizer = user.give_tokenizer(adds_start=True)
    ids = tokenizer("the answer is Paris<|im_end|>")["input_ids"]
    rows = [{"text": text} for text in ("the answer is Paris", "<s>the answer is Paris<|im_end|>", "")]
    rows += [{"input_ids": [7, 8]}, {"prompt": "the answer is", "completion": " Paris"}]
    completion = sample_of(ids, [-100] * (len(ids) - 2) + ids[-2:])
    assert user.samples(user.write(rows)) == [sample_of(ids), sample_of(ids), sample_of([7, 8]), completion]


def test_long_text_loses_no_token_on_any_worker(user):
    tokenizer = user.give_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(16)  # as some published files ask
    tokenizer.backend_tokenizer.enable_padding(length=16)
    tokenizer.backend_tokenizer.save(str(user.model / "tokenizer.json"))
    texts = [f"{number} the answer " * (number % 90 + 1) for number in range(400)]
    expected = [label for text in texts for label in [*tokenizer(text)["input_ids"][1:], tokenizer.eos_token_id]]
    rows = [{"text": text} for text in texts]
    pieces = documents(user.samples(user.write(rows), seq_length=64, packing=True))
    assert [label for piece in pieces for label in piece["labels"] if label >= 0] == expected
    assert "line 391: text should be a string" in user.refusal(user.write([*rows[:390], {"text": 1}, *rows]))


@pytest.mark.parametrize(
    ("row", "naming"),
    [
        ({"messages": [turn("user", "a"), turn("bot", "b")]}, 'message 2: the role "bot"'),
        ({"messages": [turn("user", "a"), {"role": "assistant", "text": "b"}]}, "message 2: content is missing"),
        ({"messages": chat([{"type": "image"}], "b")}, "only text"),
        ({"instruction": "a", "response": "b"}, "output is missing beside instruction, response"),
    ],
)
def test_a_bad_chat(user, row, naming):
    give_style(user, "qwen3")
    message = user.refusal(user.write([CHATS[0], row]))
    assert "line 2: " in message
    assert naming in message


def test_the_cache_follows_content(user):
    give_style(user, "qwen3")
    path = user.write(CHATS[:1])
    first = user.data(path)
    user.environment["MBRIDGE_PYTHON"] = "/nonexistent"
    elsewhere = shutil.copytree(user.model, user.folder / "elsewhere")
    assert user.data(shutil.copy(path, user.folder / "moved"), tokenizer=elsewhere) == first

    template = user.folder / "other.jinja"
    template.write_bytes(("\ufeff" + loop("{{ m.content }}\r\n", "")).encode())
    assert "MBRIDGE_PYTHON" in user.refusal(path, chat_template=template)
    assert "MBRIDGE_PYTHON" in user.refusal(user.write(CHATS[1:2], "changed"))
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        (elsewhere / name).write_text((user.model / name).read_text() + " ")
        assert "MBRIDGE_PYTHON" in user.refusal(path, tokenizer=elsewhere)
        shutil.copy(user.model / name, elsewhere)
    user.environment["MBRIDGE_PYTHON"] = sys.executable
    assert user.data(path, chat_template=template, mode="show").endswith("\nThe capital?\n⟦Paris\n⟧\n")


def test_a_python_that_cannot_tokenise_is_named(user):
    user.give_tokenizer()
    path = user.write([{"text": "a"}])
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", user.folder / "bare"], check=True)
    for python, naming in [("", "cannot be run"), ("false", "without an answer"), ("bare/bin/python", "lacks")]:
        user.environment["MBRIDGE_PYTHON"] = python
        assert naming in user.refusal(path)
        assert "make tokenizer" in user.log


def test_a_models_own_code_is_not_run(user):
    user.give_tokenizer()
    (user.model / "custom.py").write_text(f"open({str(user.folder / 'ran')!r}, 'w')")
    settings = json.loads((user.model / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (user.model / "tokenizer_config.json").write_text(json.dumps(settings))
    assert "custom code" in user.refusal(user.write([{"text": "a"}]))
    assert not (user.folder / "ran").exists()


def test_the_tokenizer_of_generate(user):
    tokenizer = give_style(user, "harmony")
    text, messages = "naïve\n😀 . <|end|>", chat("Hello")
    assert user.run("tokenizer", user.model, text, json.dumps(messages)) == {
        "ids": tokenizer(text)["input_ids"],
        "chat": tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"],
        "decoded": "<s>" + text,
        "plain": text.removesuffix("<|end|>"),
        "end_of_text": tokenizer.eos_token_id,
        "stop_tokens": sorted(tokenizer.convert_tokens_to_ids(ENDS["harmony"])),
    }


def test_a_published_tokenizer_in_the_python_that_make_installs(user):
    try:
        folder = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json"])
    except Exception as error:
        pytest.skip(f"{MODEL} cannot be had: {error}")
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    user.environment["MBRIDGE_PYTHON"] = os.environ.get("MBRIDGE_PYTHON", str(cache / "mbridge/tokenizer/bin/python"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [*CHATS[:2], CHATS[3], {"messages": chat("日本語?", "😀 naïve  ")}]
    for row, sample in zip(rows, user.samples(user.write(rows), tokenizer=folder), strict=True):
        assert sample["ids"] == tokenizer.apply_chat_template(row["messages"])["input_ids"]
        answers = "".join(each["content"] + "<|im_end|>" for each in row["messages"] if each["role"] == "assistant")
        assert tokenizer.decode([label for label in sample["labels"] if label >= 0]) == answers


def test_ranks_and_files_share_one_python(user):
    tokenizer = user.give_tokenizer()
    counter = user.folder / "counting-python"
    counter.write_text(f'#!/bin/sh\necho >>starts\nexec "{sys.executable}" "$@"\n')
    counter.chmod(0o755)
    user.environment["MBRIDGE_PYTHON"] = str(counter)
    user.write([{"text": "Yes"}], "parts/a.jsonl")
    user.write([{"input_ids": [7, 8]}], "parts/b.jsonl")
    user.write([{"text": "Paris"}], "parts/c.jsonl")
    first, last = tokenizer(["Yes<|im_end|>", "Paris<|im_end|>"])["input_ids"]
    ranks = [user.start(*user.command("parts/a.jsonl")) for _ in range(3)]
    assert len({rank.communicate()[0] for rank in ranks}) == 1
    user.write([{"text": "Paris"}, {"text": "Yes"}], "parts/d.jsonl")
    assert [each["ids"] for each in user.samples("parts")] == [first, [7, 8], last, last, first]
    assert (user.folder / "starts").read_text() == "\n" * 2
