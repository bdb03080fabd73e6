"""Splits a script's command into words, and fills in its placeholders. No shell is involved."""

import json
import os
import posixpath
import re
import shlex
import shutil
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from raybench.errors import InputError

PLACEHOLDER = re.compile(r"(?<!\$)\{([^\W\d]\w*)\}")
GIVEN_BY_RAYBENCH = frozenset({"seed", "dir", "root", "port", "gpus", "cpus"})
OPERATORS = frozenset({"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1", "&>"})
CLOSED_QUOTES = re.compile(r"""\A(?:[^'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")*""", re.DOTALL)
"""The start of some shell code, up to a quote that is still open at its end."""
SHELLS = frozenset({"sh", "bash", "dash", "zsh"})


def split_command(command: str) -> list[str]:
    """Return the words of `--script`, and refuse what only a shell could run."""
    try:
        words = shlex.split(command.replace("\\\n", " "))
    except ValueError as error:
        raise InputError(f"--script cannot be split into words: {error}.", "Close its quotes.") from None
    if not words:
        raise InputError("--script is empty.", 'Give a command, as in --script "python train.py".')
    if operators := [word for word in words if word in OPERATORS]:
        raise InputError(
            f"--script holds {operators[0]}, but it is run with no shell.",
            "raybench keeps the output itself. For several steps, write sh -c '...' or a shell script.",
        )
    if re.match(r"\w+=", words[0]):
        raise InputError(f"--script starts with {words[0]}, which needs a shell.", f"Write --env {words[0]}.")
    if PLACEHOLDER.search(words[0]):
        raise InputError(
            f"--script starts with {words[0]}, but a knob is never run.", "Start with a program."
        )
    return words


def placeholders(texts: Iterable[str]) -> set[str]:
    return {name for text in texts for name in PLACEHOLDER.findall(text)}


def _spelt(value: Any) -> str:
    return json.dumps(value) if isinstance(value, tuple) else str(value)


def filled(text: str, values: Mapping[str, Any]) -> str:
    """Replace each placeholder once, so that a value is never searched for more of them."""
    return PLACEHOLDER.sub(lambda found: _spelt(values[found[1]]), text)


def filled_words(words: Sequence[str], values: Mapping[str, Any]) -> list[str]:
    """Return the words to run."""
    return [
        (_filled_code if _is_shell_code(words, i) else filled)(word, values) for i, word in enumerate(words)
    ]


def _filled_code(code: str, values: Mapping[str, Any]) -> str:
    """Give shell code its values as variables, which are never run, whatever quotes they stand in."""
    names = {name: f"raybench_{i}" for i, name in enumerate(sorted(placeholders([code])))}

    def reference(found: re.Match[str]) -> str:
        open_quote = CLOSED_QUOTES.sub("", code[: found.start()])[:1]
        variable = f"${{{names[found[1]]}}}"
        return {'"': variable, "'": f"'\"{variable}\"'"}.get(open_quote, f'"{variable}"')

    settings = (f"{variable}={shlex.quote(_spelt(values[name]))}; " for name, variable in names.items())
    return "".join(settings) + PLACEHOLDER.sub(reference, code)


def _is_shell_code(words: Sequence[str], position: int) -> bool:
    has_shell = any(posixpath.basename(word) in SHELLS for word in words[:position])
    return has_shell and re.fullmatch(r"-[a-z]*c", words[position - 1]) is not None


def script_among(words: Sequence[str], folder: str, files: Collection[str]) -> str | None:
    """Return the first of `files` that the command names, directly or as a Python module."""
    flat = [
        part
        for i, word in enumerate(words)
        for part in (word.split() if _is_shell_code(words, i) else [word])
    ]
    for previous, word in zip(["", *flat], flat, strict=False):
        module = word.replace(".", "/")
        names = [f"{start}{module}{end}" for start in ("", "src/") for end in (".py", "/__main__.py")]
        for name in names if previous == "-m" else [word]:
            inside = (
                name.removeprefix("{root}/") if name.startswith("{root}/") else posixpath.join(folder, name)
            )
            if (path := posixpath.normpath(inside)) in files:
                return path
    return None


def search_path(environment: Mapping[str, str]) -> str:
    """Return the PATH of a run, which ends in the folder of raybench's own Python."""
    return os.pathsep.join([environment.get("PATH", os.defpath), os.path.dirname(sys.executable)])


def find_program(word: str, folder: str, environment: Mapping[str, str]) -> str | None:
    return shutil.which(os.path.join(folder, word) if "/" in word else word, path=search_path(environment))
