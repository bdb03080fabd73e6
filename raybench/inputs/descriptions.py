"""What a file defines, learnt from a child process and remembered for as long as its source is unchanged."""

import ast
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TypeVar

from raybench.cache import recall, remember
from raybench.errors import InputError
from raybench.execution.nursery import Nursery
from raybench.ids import digest
from raybench.jobs import Describe, Described, Failure
from raybench.plugins.description import Plugin
from raybench.plugins.files import file_hash
from raybench.plugins.source import parse, read_source

IMPORT_SECONDS = 600.0
"""How long importing one file may take when no --timeout is given."""

P = TypeVar("P", bound=Plugin)


def describe(job: Describe, nursery: Callable[[], Nursery], timeout: float | None) -> Described | Failure:
    """Mistakes in the file are raised. A file whose import fails otherwise gives a Failure."""
    key = digest("description", job.path, job.cwd, sys.executable, os.environ.get("PYTHONPATH"), _own_code())
    described = recall(key)
    if not isinstance(described, Described) or not _current(described):
        parse(read_source(Path(job.path)))
        described = nursery().perform(job, timeout or IMPORT_SECONDS)
        if isinstance(described, Failure):
            if described.kind == "input":
                raise InputError(_naming(job.path, described.message), described.detail)
            return described
        assert isinstance(described, Described)
        if not _computes_its_files(described):
            remember(key, described)
    return described


def with_file_hashes(plugin: P) -> P:
    """Replace the declared files and folders by every file in them, each with its hash."""
    folder = Path(plugin.code.folder)
    hashes = {}
    for declared in plugin.code.files:
        if not (folder / declared).exists():
            raise InputError(
                f"{plugin.name} lists {declared} in `files`, but there is no {folder / declared}.",
                "Give the path relative to the file that defines the class.",
            )
        for path in _files_under(folder / declared):
            hashes[(Path(declared) / path.relative_to(folder / declared)).as_posix()] = file_hash(path)
    return replace(plugin, code=replace(plugin.code, files=dict(sorted(hashes.items()))))


def _computes_its_files(described: Described) -> bool:
    """A list made with `glob` can change while the source stays the same."""
    codes = [plugin.code for plugin in (*described.ideas, *described.tracks)[:1]]
    trees = (parse(source) for code in codes for source in (code.main, *code.modules.values()))
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case (
                ast.Assign(targets=[ast.Name(id="files")], value=value)
                | ast.AnnAssign(target=ast.Name(id="files"), value=value)
                | ast.keyword(arg="files", value=value)
            ) if value and any(isinstance(part, ast.Call | ast.Name) for part in ast.walk(value)):
                return True
    return False


def _naming(path: str, message: str) -> str:
    return message if path in message else f"{path}: {message}"


def _current(described: Described) -> bool:
    plugins = [*described.ideas, *described.tracks]
    if not plugins:
        return False
    code = plugins[0].code
    try:
        return all(
            (read_source(Path(source.path)).text if source.text or os.path.exists(source.path) else "")
            == source.text
            for source in (code.main, *code.modules.values())
        )
    except InputError:
        return False


def _files_under(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    for folder, subfolders, names in os.walk(path, followlinks=True):
        subfolders[:] = [name for name in subfolders if name not in ("__pycache__", ".git")]
        yield from (Path(folder, name) for name in names if name != ".DS_Store")


@cache
def _own_code() -> str:
    """Descriptions made by another version of raybench are not reused."""
    plugins = Path(__file__).parents[1] / "plugins"
    return digest([path.read_text("utf-8") for path in sorted(plugins.glob("*.py"))])
