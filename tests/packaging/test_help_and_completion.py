"""What --help says, and that a real shell completes the same words."""

import os
import pty
import re
import select
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "apps/mbridge/completion.bash"


def section(text, title):
    found = re.search(rf"^{title}:\n((?:.+\n?)+)", text, re.MULTILINE | re.IGNORECASE)
    return found[1] if found else ""


def commands_in(text):
    return re.findall(r"^  (\S+)", section(text, "Subcommands"), re.MULTILINE)


def flags_in(text):
    return {flag for names in re.findall(r"^ {2,10}(-\S+(?: +--\S+)?)", text, re.M) for flag in flags_of(names)}


def flags_of(line):
    return set(re.findall(r"(?<![\w-])--[\w-]+", line))


def helps(mbridge, *command):
    text = mbridge(*command, "--help").stdout
    found = {command: text}
    for name in commands_in(text):
        found |= helps(mbridge, *command, name)
    return found


def offered(mbridge, *words):
    return set(mbridge("__complete", *words).stdout.split())


def test_every_command_has_an_example_of_itself_with_flags_that_exist(mbridge):
    texts = helps(mbridge)
    assert {(), ("import",), ("plugins", "check")} <= texts.keys()
    for command, text in texts.items():
        examples = re.findall(r"^ *(?:\w+=\S+ )*mbridge (.*)", section(text, "Examples"), re.MULTILINE)
        own = [words for words in map(shlex.split, examples) if tuple(words[: len(command)]) == command]
        assert own, command
        for words in own:
            path = [word for word in words[:2] if not word.startswith("-")]
            known = offered(mbridge, *path, "--")
            assert {word for word in words if word.startswith("--")} <= known, words


def test_the_commands_and_flags_of_help_are_offered(mbridge):
    for command, text in helps(mbridge).items():
        assert offered(mbridge, *command, "--") == flags_in(section(text, "Options")), command
        if command not in [("train",), ("swift",)]:
            assert offered(mbridge, *command, "") == set(commands_in(text)), command


def test_the_recipe_keys_of_the_manual_are_offered(mbridge):
    tables = (Path(__file__).parents[2] / "docs/recipes.md").read_text().split("## Keys")[1]
    assert offered(mbridge, "train", "") == {f"{key}=" for key in re.findall(r"^\| `([\w.]+)` \|", tables, re.M)}


def test_the_jobs_and_flags_of_ms_swift_are_offered(mbridge):
    text = mbridge("swift", "--help").stdout
    jobs = offered(mbridge, "swift", "")
    assert jobs == set(re.findall(r"\w+", text.splitlines()[0].split(":")[1])) - {"or"}
    assert {flag for job in jobs for flag in offered(mbridge, "swift", job, "--")} == flags_in(text) | {
        "--print-native"
    }
    assert "--to_mcore" in offered(mbridge, "swift", "export", "--") - offered(mbridge, "swift", "sft", "--")


def typed(shell, mbridge, folder, lines):
    """What the shell makes of each line when the tab key follows it."""
    start, set_up = {
        "bash": (["bash", "--norc", "--noprofile"], ""),
        "zsh": (["zsh", "-f"], "autoload -U compinit bashcompinit; compinit -u -D; bashcompinit; "),
    }[shell]
    environment = {
        "PATH": f"{mbridge.path.absolute().parent}:{os.environ['PATH']}",
        "HOME": str(folder),
        "TERM": "vt100",
    }
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    process = subprocess.Popen(start, cwd=folder, env=environment, start_new_session=True, **streams)

    def enter(keys):
        # Ctrl-E goes to the end of the line. The marker differs from its own echo.
        os.write(ours, f"{keys}\x05; echo '<'$((6 * 7))'>'\n".encode())
        shown = b""
        while b"<42>" not in shown:
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 4096)

    try:
        enter(f"{set_up}source {shlex.quote(str(SCRIPT))}")
        for line in lines:
            # X shows whether a space was added. Ctrl-A goes to the start of the line.
            enter(f"{line}\tX >>lines\x01echo ")
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
    return (folder / "lines").read_text().splitlines()


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_the_tab_key_completes(mbridge, tmp_path, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (tmp_path / "chats.jsonl").touch()
    (tmp_path / "folder").mkdir()
    expected = {
        "mbridge imp": "mbridge import X",
        "mbridge plugins ch": "mbridge plugins check X",
        "mbridge import --hf-m": "mbridge import --hf-model X",
        "mbridge import --hf-model fol": "mbridge import --hf-model folder/X",
        "mbridge selftest --device em": "mbridge selftest --device emulator X",
        "mbridge train peft.type=lora --no-save dataset.pat": "mbridge train peft.type=lora --no-save dataset.path=X",
        "mbridge train dataset.path=ch": "mbridge train dataset.path=chats.jsonl X",
        "mbridge swift export --to_hf t": "mbridge swift export --to_hf true X",
    }
    if shell == "bash":
        expected["mbridge selftest --device=em"] = "mbridge selftest --device=emulator X"
    assert typed(shell, mbridge, tmp_path, expected) == list(expected.values())
