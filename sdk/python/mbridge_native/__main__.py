"""The `mbridge` command: this process becomes the program that the package holds."""

import importlib.util
import os
import signal
import sys
from pathlib import Path

from . import _core


def main() -> None:
    if all(importlib.util.find_spec(name) for name in ["transformers", "jinja2"]):
        os.environ.setdefault("MBRIDGE_PYTHON", sys.executable)
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    program = str(Path(_core.__file__).with_name("bin") / "mbridge")
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
