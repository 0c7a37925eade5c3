"""A vendor's path: plugins are built outside the source tree, against an installation that has been moved."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import models

ROOT = Path(__file__).parents[2]
PROJECTS = sorted(
    str(file.parent.relative_to(ROOT))
    for file in [*ROOT.glob("plugins/*/CMakeLists.txt"), *ROOT.glob("sdk/example*/CMakeLists.txt")]
    if re.search(r"^project\(", file.read_text(), re.MULTILINE)
)


def run(*words, **options):
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def sdk(tmp_path_factory):
    """It has no plugin of its own, so none can stand in for the one under test."""
    folder = tmp_path_factory.mktemp("sdk")
    run("cmake", "--install", Path(os.environ["MBRIDGE"]).parents[1], "--prefix", folder / "first")
    shipped = sorted(file.stem for file in (folder / "first/lib/mbridge/plugins").iterdir())
    assert shipped == sorted(file.parent.name for file in ROOT.glob("plugins/*/CMakeLists.txt"))
    for name in shipped:
        (folder / f"first/lib/mbridge/plugins/{name}.so").unlink()
    return (folder / "first").rename(folder / "moved sdk")


def build_and_test(project, sdk, *options):
    build = project / "build"
    run("cmake", "-S", project, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={sdk}", *options)
    commands = run("cmake", "--build", build, "--verbose")
    assert f"{ROOT}/" not in commands
    output = run("ctest", "--test-dir", build, "--no-tests=error", "--verbose")
    assert re.search(r"round_trip +passed", output), output
    return build


@pytest.mark.parametrize("project", PROJECTS)
def test_a_standalone_plugin_builds_against_the_installation_alone(sdk, tmp_path, project):
    build_and_test(shutil.copytree(ROOT / project, tmp_path / "project"), sdk)


def test_a_shipped_plugin_is_among_the_standalone_ones():
    assert "plugins/llama" in PROJECTS


def test_the_commands_that_new_prints_give_a_tested_plugin_that_installs(sdk, tmp_path):
    program, project = sdk / "bin/mbridge", tmp_path / "it's new"
    printed = run(program, "plugins", "new", "my_model-2", "--output", project)
    output = run("bash", "-ec", printed.split("\n", 1)[1])
    assert re.search(r"gradients +passed", output), output
    assert "100% tests passed" in output

    own = shutil.copytree(sdk, tmp_path / "own")
    run("cmake", "--install", project / "build", "--prefix", own)
    [plugin] = json.loads(run(own / "bin/mbridge", "plugins", "--json"))["plugins"]
    assert (plugin["name"], plugin["version"]) == ("my_model-2", "0.1.0")
    assert plugin["architectures"][0]["hf_class"] == "MyModel2ForCausalLM"


def test_a_plugin_built_by_clang_gives_transformers_logits(sdk, tmp_path, hf_model, family_checks, monkeypatch):
    if shutil.which("clang++") is None:
        assert not os.environ.get("CI"), "CI must build a plugin with Clang"
        pytest.skip("Clang is not installed")
    project = shutil.copytree(ROOT / "sdk/example", tmp_path / "project")
    library = build_and_test(project, sdk, "-DCMAKE_CXX_COMPILER=clang++") / "example.so"
    assert b"clang version" in library.read_bytes()
    monkeypatch.setitem(models.CONFIGS, "arcee", models.BASE)
    monkeypatch.setenv("MBRIDGE_PLUGIN_PATH", str(library))
    hf = hf_model("arcee")
    family_checks.round_trip(hf)
    family_checks.runs_natively(hf)


@pytest.mark.parametrize("name", ["Upper", "9lives", "a/b", "../up", 'a"b', "a b", "a" * 65])
def test_new_refuses_a_name_that_is_not_plain(mbridge, tmp_path, name):
    mbridge.refuses("plugins", "new", name, naming="cannot name a plugin", status=2, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_new_overwrites_nothing(mbridge, tmp_path):
    assert json.loads(mbridge("plugins", "new", "mine", "--json", cwd=tmp_path).stdout)["folder"] == "mine"
    (tmp_path / "mine/mine.cpp").write_text("my work")
    mbridge.refuses("plugins", "new", "mine", naming="not an empty folder", cwd=tmp_path)
    assert (tmp_path / "mine/mine.cpp").read_text() == "my work"
