"""Finds the files that a command names, and those that the scripts among them import or name in turn."""

import ast
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from raybench.errors import InputError
from raybench.plugins.source import is_local, local_modules, parse, read_source

SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".zsh")
LONGEST_PATH = 1024


def is_script(path: Path) -> bool:
    """Return whether a file is a Python or shell script, or begins with `#!`."""
    if path.suffix:
        return path.suffix in SCRIPT_SUFFIXES
    with suppress(OSError), path.open("rb") as file:
        return file.read(2) == b"#!"
    return False


def script_tree(path: Path) -> ast.AST:
    """Return a script's syntax tree. One that is not Python is given as a single string."""
    try:
        source = read_source(path)
    except InputError:
        return ast.Constant("")
    if path.suffix == ".py" or "python" in source.text.partition("\n")[0]:
        with suppress(InputError):
            return parse(source)
    return ast.Constant(re.sub(r"(^|\s)#.*", "", source.text))


def named_by(words: Iterable[str], folder: Path) -> set[Path]:
    """Return the paths that a command, run in `folder`, names directly or through its scripts."""
    folders = [folder]
    found = set(_paths(words, folders))
    waiting = list(found)
    while waiting:
        path = waiting.pop()
        if path.is_file() and is_local(path) and is_script(path) and not is_program(path):
            new = {named for named in _in_script(path, [*folders, path.parent]) if named.is_file()} - found
            found |= new
            waiting += new
    return found


def is_program(path: Path) -> bool:
    """Return whether a file lies beside a Python interpreter, as the commands of an environment do."""
    return path.parent.name == "bin" and (path.parent / "python3").exists()


def _in_script(path: Path, folders: list[Path]) -> Iterator[Path]:
    tree = script_tree(path)
    if isinstance(tree, ast.Module):
        with suppress(InputError):
            yield from (
                Path(module.path).resolve() for module in local_modules(read_source(path), ()).values()
            )
    remarks = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    strings = [
        node.value
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in remarks
    ]
    # In Python, a string with spaces is far more often a message than a command.
    yield from _existing(strings, folders) if isinstance(tree, ast.Module) else _paths(strings, folders)


def _paths(texts: Iterable[str], folders: list[Path]) -> Iterator[Path]:
    """Yield the paths among the words of a command, and add to `folders` those that it changes into."""
    words = [word for text in texts for word in dict.fromkeys([text, *_split(text)])]
    for before, word in zip(["", *words], words, strict=False):
        if before == "cd":
            folders.append(folders[-1] / os.path.expanduser(word))
            continue
        names = [word, word.partition("=")[2]]
        if re.fullmatch("-[A-Za-z]*m", before):
            module = word.replace(".", "/")
            names += [f"{module}.py", f"{module}/__main__.py", f"{module}/__init__.py"]
        elif not before and "\0" not in word and (found := shutil.which(word)) and is_script(Path(found)):
            names.append(found)
        yield from _existing(names, folders)


def _split(text: str) -> list[str]:
    words = shlex.shlex(text, posix=True, punctuation_chars=True)
    words.whitespace_split = True
    try:
        return list(words)
    except ValueError:
        return text.split()


def _existing(names: Iterable[str], folders: list[Path]) -> Iterator[Path]:
    for name in names:
        for folder in folders if 0 < len(name) < LONGEST_PATH and "\0" not in name else ():
            if os.path.exists(path := folder / os.path.expanduser(name)):
                yield path.parent.resolve() / path.name if is_program(path) else path.resolve()
