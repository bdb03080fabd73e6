"""What a file defines, learnt from a child process and remembered for as long as its source is unchanged."""

import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from raybench.cache import cache_folder
from raybench.errors import InputError
from raybench.execution.nursery import Nursery
from raybench.plugins.description import Plugin, digest
from raybench.plugins.source import parse, read_source
from raybench.training.jobs import Describe, Described, Failure

IMPORT_SECONDS = 600.0
"""How long importing one file may take when no --timeout is given."""
ALWAYS_HASHED_BYTES = 100_000_000
"""The hash of a larger file is trusted for as long as its size and time stamps stay the same."""

P = TypeVar("P", bound=Plugin)


def describe(job: Describe, nursery: Callable[[], Nursery], timeout: float | None) -> Described | Failure:
    """Mistakes in the file are raised. A file whose import fails otherwise gives a Failure."""
    key = digest("description", job.path, job.cwd, sys.executable, os.environ.get("PYTHONPATH"), _own_code())
    described = _recall(key)
    if not isinstance(described, Described) or not _current(described):
        parse(read_source(Path(job.path)))
        described = nursery().perform(job, timeout or IMPORT_SECONDS)
        if isinstance(described, Failure):
            if described.kind == "input":
                raise InputError(_naming(job.path, described.message), described.detail)
            return described
        assert isinstance(described, Described)
        _remember(key, described)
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


def file_hash(path: Path) -> str:
    try:
        status = path.stat()
        key = digest("file", str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        large = status.st_size > ALWAYS_HASHED_BYTES
        if large and isinstance(known := _recall(key), str):
            return known
        with path.open("rb") as file:
            content_hash = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.", "Check its permissions.") from error
    if large:
        _remember(key, content_hash)
    return content_hash


@cache
def _own_code() -> str:
    """Descriptions made by another version of raybench are not reused."""
    plugins = Path(__file__).parents[1] / "plugins"
    return digest([path.read_text("utf-8") for path in sorted(plugins.glob("*.py"))])


def _recall(key: str) -> Any:
    # The cache is only a short cut: whatever is wrong with an entry, the answer is worked out again.
    with suppress(Exception):
        return pickle.loads((cache_folder() / "known" / key).read_bytes())
    return None


def _remember(key: str, value: Any) -> None:
    folder = cache_folder() / "known"
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            pickle.dump(value, draft)
        os.replace(draft.name, folder / key)
