"""Taking the data files that plug-ins declare to machines that cannot see the driver's disk."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from raybench.errors import RaybenchError
from raybench.ids import digest
from raybench.jobs import Check, Job, Measure, TrackJob, Train
from raybench.plugins.description import Arm, Code, Plugin

AnyPlugin = TypeVar("AnyPlugin", bound=Plugin)


def _plugins_of(job: Job) -> list[Plugin]:
    plugins: list[Plugin] = [job.track] if isinstance(job, TrackJob) else []
    if isinstance(job, Check | Train | Measure):
        plugins += job.arm.parts
    if isinstance(job, Measure):
        plugins += job.probes_of.parts
    return plugins


def _shipped(code: Code) -> dict[str, str]:
    """A file named by an absolute path is on shared storage, and is read in place."""
    return {name: checksum for name, checksum in code.files.items() if not os.path.isabs(name)}


def _folder(code: Code, root: Path) -> Path:
    # The whole path is kept, so that `../data.csv` stays under `root`.
    return root / digest(code.folder, code.files) / code.folder.lstrip("/")


def copies(code: Code, root: Path) -> dict[Path, Path]:
    """Where each of a plug-in's files goes under `root`, with its original."""
    folder = _folder(code, root)
    return {Path(os.path.normpath(folder / name)): Path(code.folder, name) for name in _shipped(code)}


def moved(plugin: AnyPlugin, root: Path) -> AnyPlugin:
    """The plug-in, reading its files from their copies under `root`."""
    if not _shipped(plugin.code):
        return plugin
    folder = _folder(plugin.code, root)
    folder.mkdir(parents=True, exist_ok=True)
    return replace(plugin, code=replace(plugin.code, folder=str(folder)))


def moved_arm(arm: Arm, root: Path) -> Arm:
    return replace(arm, parts=tuple(moved(part, root) for part in arm.parts))


class Cargo:
    """The driver's side: hands each file to `put` once, and keeps the reference that it returns."""

    def __init__(self, put: Callable[[bytes], Any]) -> None:
        self._put = put
        self._stored: dict[str, Any] = {}

    def files_of(self, job: Job) -> dict[str, Any]:
        return {
            checksum: self._store(Path(plugin.code.folder, name), checksum)
            for plugin in _plugins_of(job)
            for name, checksum in _shipped(plugin.code).items()
        }

    def _store(self, path: Path, checksum: str) -> Any:
        if checksum not in self._stored:
            content = path.read_bytes() if path.is_file() else b""
            if hashlib.sha256(content).hexdigest() != checksum:
                raise RaybenchError(f"{path} changed during the sweep.", "Run the same command again.")
            self._stored[checksum] = self._put(content)
        return self._stored[checksum]


def unpack(job: Job, files: Mapping[str, Any], get: Callable[[Any], bytes], root: Path) -> Job:
    """A worker's side: fetch what is not yet under `root`. Several workers of a node may do it at once."""
    for code in (plugin.code for plugin in _plugins_of(job)):
        folder = _folder(code, root)
        for name, checksum in _shipped(code).items():
            copy = Path(os.path.normpath(folder / name))
            if copy.exists():
                continue
            copy.parent.mkdir(parents=True, exist_ok=True)
            if not (root / checksum).exists():
                draft = root / f"{checksum}.{os.getpid()}"
                draft.write_bytes(get(files[checksum]))
                _link(draft, root / checksum)
                draft.unlink()
            _link(root / checksum, copy)
    if isinstance(job, Measure):
        job = replace(job, probes_of=moved_arm(job.probes_of, root))
    if isinstance(job, Check | Train | Measure):
        job = replace(job, arm=moved_arm(job.arm, root))
    return replace(job, track=moved(job.track, root)) if isinstance(job, TrackJob) else job


def _link(existing: Path, new: Path) -> None:
    with suppress(FileExistsError):
        os.link(existing, new)
