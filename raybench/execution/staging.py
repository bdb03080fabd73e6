"""Copies the data files that plug-ins declare to machines that cannot see the driver's disk."""

import fcntl
import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from raybench.errors import RaybenchError
from raybench.ids import digest
from raybench.jobs import Check, Job, Measure, TrackJob, Train, plugins_of
from raybench.plugins.description import Arm, Code, Plugin

AnyPlugin = TypeVar("AnyPlugin", bound=Plugin)


def _staged(code: Code) -> dict[str, str]:
    """A file named by an absolute path is on shared storage, and is read in place."""
    return {name: checksum for name, checksum in code.files.items() if not os.path.isabs(name)}


def _folder(code: Code, root: Path) -> Path:
    # The whole path is kept, so that `../data.csv` stays under `root`.
    return root / digest(code.folder, code.files) / code.folder.lstrip("/")


def copies(code: Code, root: Path) -> dict[Path, Path]:
    """Return where each of a plug-in's files goes under `root`, with its original."""
    folder = _folder(code, root)
    return {Path(os.path.normpath(folder / name)): Path(code.folder, name) for name in _staged(code)}


def moved(plugin: AnyPlugin, root: Path) -> AnyPlugin:
    """Return the plug-in, reading its files from their copies under `root`."""
    if not _staged(plugin.code):
        return plugin
    folder = _folder(plugin.code, root)
    folder.mkdir(parents=True, exist_ok=True)
    return replace(plugin, code=replace(plugin.code, folder=str(folder)))


def moved_arm(arm: Arm, root: Path) -> Arm:
    return replace(arm, parts=tuple(moved(part, root) for part in arm.parts))


class FileStore:
    """Hands each data file to `put` once, and keeps the reference that it returns."""

    def __init__(self, put: Callable[[bytes], Any]) -> None:
        self._put = put
        self._stored: dict[str, Any] = {}

    def files_of(self, job: Job) -> dict[str, Any]:
        return {
            checksum: self._store(Path(plugin.code.folder, name), checksum)
            for plugin in plugins_of(job)
            for name, checksum in _staged(plugin.code).items()
        }

    def _store(self, path: Path, checksum: str) -> Any:
        if checksum not in self._stored:
            content = path.read_bytes() if path.is_file() else b""
            if hashlib.sha256(content).hexdigest() != checksum:
                raise RaybenchError(f"{path} changed during the sweep.", "Run the same command again.")
            self._stored[checksum] = self._put(content)
        return self._stored[checksum]


def staged_job(job: Job, files: Mapping[str, Any], get: Callable[[Any], bytes], root: Path) -> Job:
    """Fetch the files that are not yet under `root`, and return the job that reads them there."""
    for code in (plugin.code for plugin in plugins_of(job)):
        folder = _folder(code, root)
        for name, checksum in _staged(code).items():
            copy = Path(os.path.normpath(folder / name))
            if copy.exists():
                continue
            copy.parent.mkdir(parents=True, exist_ok=True)
            # The node's other workers wait here, so that the file is fetched once.
            with (root / f"{checksum}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not (root / checksum).exists():
                    draft = root / f"{checksum}.draft"
                    draft.write_bytes(get(files[checksum]))
                    draft.rename(root / checksum)
            with suppress(FileExistsError):
                os.link(root / checksum, copy)
    return _moved_job(job, root)


def _moved_job(job: Job, root: Path) -> Job:
    changes: dict[str, Any] = {}
    if isinstance(job, TrackJob):
        changes["track"] = moved(job.track, root)
    if isinstance(job, Check | Train | Measure):
        changes["arm"] = moved_arm(job.arm, root)
    if isinstance(job, Measure):
        changes["probes_of"] = moved_arm(job.probes_of, root)
    if isinstance(job, Train):
        changes["probes"] = tuple(_moved_job(probes, root) for probes in job.probes)
    return replace(job, **changes)
