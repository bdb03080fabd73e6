"""Defines the file operations that a lake needs. Paths are relative to the lake, with forward slashes."""

import errno
import os
import shutil
import tempfile
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from stat import S_ISREG
from typing import IO, NamedTuple

import psutil

from raybench.errors import InputError, RaybenchError

UNFINISHED = ".unfinished"
"""The suffix of a file still being written, which no `*.parquet` pattern matches."""
ABANDONED_AFTER_SECONDS = 24 * 3600
NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse.")
"""On these, a file that another machine deletes may not stay readable while it is open."""


class StoredFile(NamedTuple):
    """A file in a listing: its path, its size in bytes, and its time of change in nanoseconds."""

    path: str
    size: int
    modified: int


class Storage(ABC):
    """The place that holds a lake's files. A file is written as a draft, and then published whole."""

    location: str
    """The lake's address, with no secret in it."""
    readers = 1
    """The number of files that are worth reading at once."""

    @abstractmethod
    def entries(self, folder: str) -> list[StoredFile]:
        """List the files under a folder, at any depth. A missing folder has none.

        A file deleted meanwhile stays in the list: failing to open it tells a reader to list again.
        """

    @abstractmethod
    def open(self, path: str) -> IO[bytes]:
        """Open a local file that stays readable if `path` is deleted, or raise `FileNotFoundError`."""

    @abstractmethod
    def draft(self, folder: str) -> Path:
        """Return a new local path to write to, which can then be published in `folder`."""

    @abstractmethod
    def publish(self, draft: Path, path: str) -> None:
        """Make a draft appear at `path`, whole and durable."""

    @abstractmethod
    def delete(self, path: str) -> None:
        """Delete a file, if it is still there."""

    @abstractmethod
    def check_writable(self) -> None:
        """Raise an error that names the cause unless files can be published here."""

    def create(self) -> None:  # noqa: B027 (a prefix on S3 needs no making)
        """Make the place for a new lake."""

    def reserve(self, path: str, owner: str) -> bool:
        """Return whether `owner` may have a name, where a listing could miss another's recent claim to it.

        This default suits a store whose listings show every finished write, as S3's do.
        """
        return True

    def delete_all(self, paths: Iterable[str]) -> None:
        """Delete files, as many at once as are read at once."""
        pool = ThreadPoolExecutor(self.readers)
        try:
            list(pool.map(self.delete, paths))
        finally:
            pool.shutdown(cancel_futures=True)

    def remove_abandoned_drafts(self, folder: str) -> None:
        """Delete the drafts, over a day old, that killed writers left in a folder."""
        oldest = time.time_ns() - ABANDONED_AFTER_SECONDS * 10**9
        for entry in self.entries(folder):
            if entry.path.endswith(UNFINISHED) and entry.modified < oldest:
                self.delete(entry.path)

    @contextmanager
    def writing(self, folder: str) -> Iterator[Path]:
        """Yield a draft that is removed unless it is published. A disk error becomes a `RaybenchError`."""
        draft = None
        try:
            draft = self.draft(folder)
            yield draft
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            reason = "the disk is full" if full else error.strerror or error
            raise RaybenchError(
                f"Could not write to the lake {self.location}: {reason}.",
                f"{'Free some space' if full else 'Put that right'} and run the same command again. "
                "What the lake already holds is safe.",
            ) from error
        finally:
            if draft is not None:
                with suppress(OSError):
                    draft.unlink()


class LocalStorage(Storage):
    """The `Storage` of a lake in a folder, on a local or a shared file system."""

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().absolute()
        self.location = str(self.root)

    def entries(self, folder: str) -> list[StoredFile]:
        found: list[StoredFile] = []
        try:
            with os.scandir(self.root / folder) as listing:
                for item in listing:
                    path = f"{folder}/{item.name}"
                    if item.is_dir(follow_symlinks=False):
                        found += self.entries(path)
                        continue
                    try:
                        with _stale_as_missing():
                            status = item.stat()
                    except FileNotFoundError:
                        if not item.is_symlink():
                            found.append(StoredFile(path, 0, 0))
                    else:
                        if S_ISREG(status.st_mode):
                            found.append(StoredFile(path, status.st_size, status.st_mtime_ns))
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            raise InputError(
                f"Could not read the lake {self.location}: {error.strerror}.",
                "Check the folder's permissions, or name another lake with --lake.",
            ) from error
        return found

    def open(self, path: str) -> IO[bytes]:
        if not self._on_a_network:
            return (self.root / path).open("rb", buffering=0)
        with _stale_as_missing(), (self.root / path).open("rb") as remote:
            copy = tempfile.TemporaryFile()  # noqa: SIM115
            try:
                shutil.copyfileobj(remote, copy)
                copy.seek(0)
            except BaseException:
                copy.close()
                raise
        return copy

    @cached_property
    def _on_a_network(self) -> bool:
        root = self.root.resolve()
        kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
        nearest = next((kinds[folder] for folder in (root, *root.parents) if folder in kinds), "")
        return nearest.startswith(NETWORK_FILE_SYSTEMS)

    def reserve(self, path: str, owner: str) -> bool:
        """Decide by creating a file exclusively, which NFS does on the server and not in a cache."""
        if not self._on_a_network:
            return True
        file = self.root / path
        with self.writing(os.path.dirname(path)), suppress(FileExistsError), file.open("x") as new:
            new.write(owner)
        with suppress(FileNotFoundError):
            return file.read_text() == owner
        return False

    def draft(self, folder: str) -> Path:
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        return self.root / folder / f".{uuid.uuid4().hex}{UNFINISHED}"

    def publish(self, draft: Path, path: str) -> None:
        _sync(draft)
        draft.replace(self.root / path)
        # Compaction deletes its inputs next, so the new name must outlive a power cut.
        with suppress(OSError):
            _sync(draft.parent)

    def delete(self, path: str) -> None:
        try:
            with suppress(FileNotFoundError), _stale_as_missing():
                (self.root / path).unlink()
        except OSError as error:
            raise RaybenchError(
                f"Could not delete {path} from the lake {self.location}: {error.strerror}.",
                "No row is lost. Run `raybench compact` as a user who may delete it.",
            ) from error

    def create(self) -> None:
        """Make a new lake's folder, which ignores itself in git. One that holds anything stays as it is."""
        with suppress(OSError):
            self.root.mkdir(parents=True, exist_ok=True)
            if not any(self.root.iterdir()):
                (self.root / ".gitignore").write_text("*\n")

    def check_writable(self) -> None:
        fix = "Name a folder that you can write to with --lake or RAYBENCH_LAKE."
        nearest = next(path for path in (self.root, *self.root.parents) if os.path.exists(path))
        if not nearest.is_dir():
            raise InputError(f"The lake {self.location} cannot be written: {nearest} is a file.", fix)
        probe = nearest / f".{uuid.uuid4().hex}{UNFINISHED}"
        try:
            probe.write_bytes(b"raybench")
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                fix = "Free some space, or name a folder on another disk with --lake."
            raise InputError(f"The lake {self.location} cannot be written: {error.strerror}.", fix) from error
        finally:
            with suppress(OSError):
                probe.unlink()


@contextmanager
def _stale_as_missing() -> Iterator[None]:
    """Turn NFS's error for a file that another machine has deleted into the usual one."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
        raise FileNotFoundError(errno.ENOENT, error.strerror, error.filename) from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
