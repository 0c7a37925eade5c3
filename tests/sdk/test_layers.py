"""Includes point down the list in docs/architecture.md, and plugins see only the SDK."""

import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SUFFIXES = {".c", ".h", ".cpp", ".hpp", ".cu", ".cuh"}
LISTING = (ROOT / "docs/architecture.md").read_text().split("```")[1]
CORE = [f"core/{name}" for name in re.findall(r"^  (\w+)/ ", LISTING, re.MULTILINE)]
# Each may include itself and what follows it.
LAYERS = ["apps", "sdk/python", *CORE, "sdk/include"]


def layer_of(file):
    """A plugin, an example and the template are a layer each."""
    return "apps" if file.parts[0] == "apps" else "/".join(file.parts[:2])


def may_include(layer, other):
    if layer not in LAYERS:
        return other in (layer, "sdk/include")
    return other in LAYERS[LAYERS.index(layer) :]


def violations(file, text):
    for name in re.findall(r'^\s*#\s*include\s*["<]([^">]+)', text, re.MULTILINE):
        places = [Path(os.path.normpath(folder / name)) for folder in (file.parent, Path(), Path("sdk/include"))]
        found = next((place for place in places if (ROOT / place).is_file()), None)
        if found and not may_include(layer_of(file), layer_of(found)):
            yield f"{file} includes {found}"


@pytest.mark.parametrize(
    ("file", "include", "is_allowed"),
    [
        ("core/io/new.cpp", '"core/base/error.hpp"', True),
        ("core/base/new.cpp", '"core/io/file.hpp"', False),
        ("core/base/new.cpp", "<core/io/file.hpp>", False),
        ("core/base/new.cpp", '"../io/file.hpp"', False),
        ("core/train/new.cpp", '"apps/mbridge/command.hpp"', False),
        ("core/train/new.cpp", '"plugins/qwen3_next/delta_rule/definition.hpp"', False),
        ("sdk/include/mbridge/new.hpp", '"core/base/error.hpp"', False),
        ("plugins/llama/new.cpp", "<mbridge/abi.h>", True),
        ("plugins/llama/new.cpp", '"../../core/base/error.hpp"', False),
        ("plugins/llama/new.cpp", '"../qwen3_next/delta_rule/definition.hpp"', False),
    ],
)
def test_the_search_finds_a_wrong_include(file, include, is_allowed):
    assert len(list(violations(Path(file), f"#include {include}\n"))) == (0 if is_allowed else 1)


def test_the_list_names_every_folder_of_the_core():
    assert sorted(CORE) == sorted(f"core/{folder.name}" for folder in (ROOT / "core").iterdir() if folder.is_dir())


def test_no_include_points_up_or_out_of_a_plugin():
    folders = ["apps", "core", "plugins", "sdk"]
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in SUFFIXES]
    assert len(files) > 100
    assert [each for file in files for each in violations(file.relative_to(ROOT), file.read_text())] == []
