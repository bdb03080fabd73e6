"""Taking the data files that plug-ins declare to nodes that cannot see the driver's disk."""

import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import ray

from raybench.errors import RaybenchError
from raybench.plugins.description import Arm, Code, Plugin, digest
from raybench.training.jobs import Check, Job, Measure, TrackJob, Train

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


class Cargo:
    """The driver's side: puts each file in Ray's object store once."""

    def __init__(self) -> None:
        self._stored: dict[str, ray.ObjectRef] = {}

    def files_of(self, job: Job) -> dict[str, ray.ObjectRef]:
        return {
            checksum: self._store(Path(plugin.code.folder, name), checksum)
            for plugin in _plugins_of(job)
            for name, checksum in _shipped(plugin.code).items()
        }

    def _store(self, path: Path, checksum: str) -> ray.ObjectRef:
        if checksum not in self._stored:
            content = path.read_bytes() if path.is_file() else b""
            if hashlib.sha256(content).hexdigest() != checksum:
                raise RaybenchError(f"{path} changed during the sweep.", "Run the same command again.")
            self._stored[checksum] = ray.put(content)
        return self._stored[checksum]


def unpack(job: Job, files: dict[str, ray.ObjectRef], root: Path) -> Job:
    """A worker's side: the job, with each plug-in's folder swapped for a copy under `root`."""

    def moved(plugin: AnyPlugin) -> AnyPlugin:
        code = plugin.code
        if not _shipped(code):
            return plugin
        # The whole path is kept, so that `../data.csv` stays under `root`.
        folder = root / digest(code.folder, code.files) / code.folder.lstrip("/")
        folder.mkdir(parents=True, exist_ok=True)
        for name, checksum in _shipped(code).items():
            _fetch(files[checksum], Path(os.path.normpath(folder / name)), root / checksum)
        return replace(plugin, code=replace(code, folder=str(folder)))

    def moved_arm(arm: Arm) -> Arm:
        return replace(arm, parts=tuple(map(moved, arm.parts)))

    try:
        if isinstance(job, Measure):
            job = replace(job, probes_of=moved_arm(job.probes_of))
        if isinstance(job, Check | Train | Measure):
            job = replace(job, arm=moved_arm(job.arm))
        return replace(job, track=moved(job.track)) if isinstance(job, TrackJob) else job
    except OSError as error:
        raise RaybenchError(
            f"Cannot copy data files to node {ray.util.get_node_ip_address()}: {error}.",
            "Free some space there, or list the files by their absolute path on shared storage.",
        ) from None


def _fetch(content: ray.ObjectRef, target: Path, only_copy: Path) -> None:
    """Safe when several workers of a node do it at once."""
    if target.exists():
        return
    if not only_copy.exists():
        draft = only_copy.with_suffix(f".{os.getpid()}")
        draft.write_bytes(ray.get(content))
        # Older than any job, so that it is not taken for a file that the idea wrote itself.
        os.utime(draft, (0, 0))
        with suppress(FileExistsError):
            os.link(draft, only_copy)
        draft.unlink()
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        os.link(only_copy, target)
