"""Whatever is particular to a family lies in its plugin."""

import re
from pathlib import Path

CORE = Path(__file__).parents[2] / "core"
FAMILIES = re.compile(r"llama|mistral|mixtral|smollm|qwen|deepseek|kimi|nemotron|gpt.?oss|arcee|gemma|\bglm", re.I)
ALLOWED = re.compile(
    r'"\w+_bf16_with_\w+_mixed"'  # Megatron-Bridge's names for its recipes of precision
    r'|type == "llama3"'  # the rope_type of a scaling that any family may use
)
STRING = r'"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])*\''


def without_comments(text, suffix):
    comment = r'""".*?"""|#[^\n]*' if suffix in (".py", ".txt", ".cmake") else r"//[^\n]*|/\*.*?\*/"
    return re.sub(f"({comment})|{STRING}", lambda m: "\n" * m[0].count("\n") if m[1] else m[0], text, flags=re.DOTALL)


def named_families(text, suffix):
    lines = ALLOWED.sub("", without_comments(text, suffix)).splitlines()
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if FAMILIES.search(line)]


def test_the_search_tells_code_from_comments():
    assert [number for number, _ in named_families('// Qwen\n/* Llama\n*/ f("a//qwen3");\nint kimi;', ".cpp")] == [3, 4]


def test_no_file_of_the_core_names_a_family(mbridge):
    types = [each["model_type"] for plugin in mbridge.json("plugins")["plugins"] for each in plugin["architectures"]]
    assert [name for name in types if not FAMILIES.search(name)] == [], "add the new family to FAMILIES"
    files = [file for file in CORE.rglob("*") if file.is_file() and "__pycache__" not in file.parts]
    assert len(files) > 100
    assert [file for file in files if FAMILIES.search(str(file.relative_to(CORE)))] == []
    assert [(str(file), *hit) for file in files for hit in named_families(file.read_text(), file.suffix)] == []
