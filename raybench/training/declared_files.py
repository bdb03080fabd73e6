"""Refuses a plug-in that reads a file without listing it, since editing that file would retrain nothing."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from raybench.errors import InputError
from raybench.plugins.description import Plugin
from raybench.plugins.source import is_local

CLOCK_SLACK = 0.05
"""File systems stamp files with a coarse clock."""


@cache
def _watchers() -> list[set[str]]:
    """Return the sets to which each file opened for reading is added. An audit hook cannot be removed."""
    watchers: list[set[str]] = []

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        if watchers and event == "open":
            path, _, flags = arguments
            if isinstance(path, str | os.PathLike) and not flags & os.O_WRONLY:
                watchers[-1].add(os.path.abspath(path))

    sys.addaudithook(watch)
    return watchers


@contextmanager
def only_declared_files(plugins: Sequence[Plugin], since: float | None = None) -> Iterator[None]:
    """Raise an InputError if the block reads an unlisted file that lies beside one of the plug-ins.

    A file written after `since`, which is now by default, is taken for the plug-in's own output.
    """
    since = (since or time.time()) - CLOCK_SLACK
    opened: set[str] = set()
    _watchers().append(opened)
    try:
        yield
    finally:
        _watchers().pop()
    if not opened:
        return
    declared = {Path(p.code.folder, file).resolve() for p in plugins for file in p.code.files}
    declared |= {Path(s.path) for p in plugins for s in (p.code.main, *p.code.modules.values())}
    for path in sorted({Path(name).resolve() for name in opened} - declared):
        for plugin in plugins:
            if _is_data_beside(path, Path(plugin.code.folder).resolve()) and path.stat().st_mtime < since:
                name = path.relative_to(Path(plugin.code.folder).resolve()).as_posix()
                raise InputError(
                    f"{name} is read but not listed in `files`, so a change to it would go unnoticed.",
                    f'Add files = ["{name}"], or its folder, to the class that reads it.',
                )


def _is_data_beside(path: Path, folder: Path) -> bool:
    if not (path.is_relative_to(folder) and path.is_file() and is_local(path)):
        return False
    return not any(part.startswith((".", "__pycache__")) for part in path.relative_to(folder).parts)
