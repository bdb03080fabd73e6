"""Decides what a run sees of the files that git does not track: new source, data, or nothing."""

import os
import re
from collections import deque
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import islice
from pathlib import Path

from raybench.scripts import trees
from raybench.scripts.git import Repository
from raybench.scripts.trees import Tree

SOURCE = re.compile(
    r".*(\.(py|pyx|sh|bash|ya?ml|toml|cfg|ini|gin|json|c|cc|cpp|cu|cuh|h|hpp|rs|go|jl|r|js|mjs|ts|lua|pl|rb|java"
    r"|scala|swift|mojo|awk|jsonnet|conf|f90|m)|(^|/)Makefile)",
    re.IGNORECASE,
)
OUTPUTS = re.compile(
    r"(^|/)((out|outputs?|runs?|logs?|results?|checkpoints?|ckpts?|snapshots?|saved?)([-_.][^/]*)?|wandb|mlruns"
    r"|lightning_logs|trainer_output|multirun|ray_results|__pycache__|raybench-lake|\.git|\.\w+_cache)/"
    r"|(^|/)(ckpt|checkpoint)[^/]*$|\.(log|pyc)$",
    re.IGNORECASE,
)
"""Paths that usually hold the output of an earlier run, from which a script might resume."""
PLAIN_OUTPUTS = re.compile(r"out|(output|run|log|result|checkpoint|ckpt|snapshot)s?|saved?", re.IGNORECASE)
"""Folders of output that a script may expect to exist."""
STUDY = re.compile(rb"^(\xef\xbb\xbf)?script\s*=", re.MULTILINE)
"""A study file is no part of the arm that it names."""
FILE_NAME = re.compile(rb"[\w.-]+")
LARGEST_SOURCE = 1 << 20
LARGEST_COPY, COPIED_BYTES = 8 << 20, 64 << 20
MOST_ENTRIES = 3_000
"""Past this many files, the remaining folders are linked whole."""


def is_under(name: str, folders: Collection[str]) -> bool:
    """Return whether a path is one of these, or lies inside one."""
    return any(folder == "." or name == folder or name.startswith(f"{folder}/") for folder in folders)


def working_tree(repository: Repository, left_out: Collection[str], what: str) -> Tree:
    """Return the tracked files as they are now, with the untracked ones that are new source."""
    tracked = trees.read_files(repository.root, repository.tracked(), what)
    new = _new_source(repository.root, repository.untracked(), left_out, _Edits(repository, tracked))
    return tracked | trees.read_files(repository.root, new, what, beside=tracked)


class _Edits:
    """The uncommitted edits to a repository's tracked files. HEAD is read only if they are asked about."""

    def __init__(self, repository: Repository, tracked: Tree) -> None:
        self._repository = repository
        self._tracked = tracked

    def alone_name(self, path: str) -> bool:
        """Return whether the edits name a file, and nothing that is committed does."""
        word = os.fsencode(os.path.basename(path))
        return word in self._words and not any(word in blob.content for blob in self._committed.values())

    @cached_property
    def _committed(self) -> Tree:
        head = self._repository.commit("HEAD")
        return self._repository.tree(head, "HEAD") if head else {}

    @cached_property
    def _words(self) -> set[bytes]:
        """The words, such as file names, in the files that were edited."""
        edited = (blob for name, blob in self._tracked.items() if self._committed.get(name, blob) != blob)
        return {word for blob in edited for word in FILE_NAME.findall(blob.content)}


def _new_source(root: Path, names: Iterable[str], left_out: Collection[str], edits: _Edits) -> list[str]:
    """Return those of some untracked files that are source code or configuration.

    Text of any other kind counts if only uncommitted code refers to it.
    """
    return [
        name
        for name in names
        if not is_under(name, left_out)
        and (name.endswith(".py") or not OUTPUTS.search(name))
        and "/site-packages/" not in name
        and (SOURCE.fullmatch(name) or edits.alone_name(name))
        and (root / name).is_file()
        and (root / name).stat().st_size <= LARGEST_SOURCE
        and (SOURCE.fullmatch(name) or b"\0" not in (root / name).read_bytes())
        and not (name.endswith(".toml") and STUDY.search((root / name).read_bytes()))
    ]


def data_files(
    root: Path, names: Iterable[str], left_out: Collection[str]
) -> tuple[list[str], list[str], list[str]]:
    """Return the untracked files to copy for a run, those to link to, and the folders to make empty.

    Folders are entered breadth first, so that what a run writes near the top stays its own.
    """
    copied: list[str] = []
    linked: list[str] = []
    empty: list[str] = []
    room, waiting, skipped = COPIED_BYTES, deque(sorted(names)), set(left_out)
    while waiting:
        name = waiting.popleft()
        path = root / name
        if name in skipped:
            continue
        if OUTPUTS.search(f"{name}/" if path.is_dir() else name):
            empty += [name] * bool(path.is_dir() and PLAIN_OUTPUTS.fullmatch(path.name))
        elif path.is_file():
            small = (size := path.stat().st_size) <= min(LARGEST_COPY, room)
            room -= size * small
            (copied if small else linked).append(name)
        elif (inside := _entries(path, MOST_ENTRIES - len(copied) - len(linked) - len(waiting))) is None:
            linked.append(name)
        else:
            empty += [name] * (not inside)
            waiting += (f"{name}/{entry}" for entry in inside)
    return copied, linked, empty


def _entries(folder: Path, most: int) -> list[str] | None:
    """Return a folder's entries, or None if it has too many, cannot be listed or is a Python environment."""
    try:
        with os.scandir(folder) as entries:
            names = sorted(entry.name for entry in islice(entries, max(0, most) + 1))
    except OSError:
        return None
    return None if len(names) > most or {"pyvenv.cfg", "conda-meta"} & set(names) else names
