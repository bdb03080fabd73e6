"""Lists the packages of the Python that a command uses, which are part of its runs' identity."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from raybench.scripts.command import find_program

LIST_PACKAGES = """
import os, sys
folders = [folder for folder in sys.path if folder and os.path.isdir(folder)]
names = {name for folder in folders for name in os.listdir(folder) if name.endswith(".dist-info")}
print("python-%d.%d" % sys.version_info[:2], *sorted(names))
"""


def packages_of(words: Sequence[str], folder: str, root: str, environment: Mapping[str, str]) -> list[str]:
    """Return the Python's version and each package's name and version, or nothing if there is no Python."""
    python = _python_of(words[0].replace("{root}", root), folder, root, environment)
    if python is None:
        return []
    done = subprocess.run(
        [python, "-c", LIST_PACKAGES], cwd="/", env=environment, capture_output=True, text=True
    )
    return [name for name in done.stdout.split() if not name.startswith("raybench-")]


def _python_of(program: str, folder: str, root: str, environment: Mapping[str, str]) -> str | None:
    """Find the program itself, the Python in its first line, the project's for `uv`, or else PATH's."""
    candidates = ["python", "python3"]
    path = find_program(program, folder, environment) or ""
    if os.path.basename(path) == "uv":
        candidates[:0] = [os.path.join(start, ".venv/bin/python") for start in (folder, root)]
    with suppress(OSError), open(path, "rb") as file:
        candidates[:0] = re.findall(r"\A#!(?:\S*env )?(\S*python[\d.]*)\s", os.fsdecode(file.readline(500)))
    if re.fullmatch(r"python[\d.]*", os.path.basename(path)):
        return path
    return next(filter(None, (find_program(name, folder, environment) for name in candidates)), None)
