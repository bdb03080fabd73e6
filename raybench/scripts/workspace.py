"""The copy of an arm in which one run happens.

Making a copy is slow for a large project, so a finished run's copy is put back as it was and kept for the
next run of its arm.
"""

import os
import pickle
import re
import shutil
import stat
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from raybench.errors import InputError
from raybench.ids import digest
from raybench.plugins.description import Code
from raybench.scripts import trees
from raybench.scripts.description import ScriptTask, ScriptVersion
from raybench.scripts.trees import Tree

MOST_SPARE_COPIES = 16
NO_ATIME = getattr(os, "ST_NOATIME", 0)


class _Stamp(NamedTuple):
    """What shows that a file has been written or replaced."""

    mode: int
    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> "_Stamp":
        if stat.S_ISDIR(status.st_mode):
            return cls(status.st_mode, 0, 0)
        return cls(status.st_mode, status.st_size, status.st_mtime_ns)


def arm_files(arm: Code) -> Tree:
    """Read an arm's files from its archives. The result is shared, and must not be changed."""
    version = ScriptVersion.of(arm)
    return _read_archives(arm.folder, tuple(version.archives), frozenset(version.deleted))


@lru_cache(1)
def _read_archives(folder: str, archives: tuple[str, ...], deleted: frozenset[str]) -> Tree:
    tree = {
        name: blob for archive in archives for name, blob in trees.from_archive(Path(folder, archive)).items()
    }
    return {name: blob for name, blob in tree.items() if name not in deleted}


def _numberless(name: str) -> str:
    return re.sub(r"\d+", "0", name)


class Workspace:
    """A run's copy, inside its folder. An attempt that was cut short leaves it there for the next."""

    def __init__(self, task: Code, arm: Code, run_folder: Path, spares: Path | None) -> None:
        self._task, self._arm, self._spares = task, arm, spares
        self._spec = ScriptTask.of(task)
        self._declared = [name for name in task.files if not os.path.isabs(name)]
        self._key = digest(task.main.text, task.files, arm.main.text)
        self._top = run_folder / "work"
        # The copy lies deep enough for a declared file such as ../data.bin to stay inside the run's folder.
        depth = max((name.split("/").count("..") for name in self._declared), default=0)
        self.root = self._top.joinpath(*["parent"] * depth, Path(self._spec.root).name)
        if not (self._top / "stamps").exists():
            shutil.rmtree(self._top, ignore_errors=True)
            if not self._take_spare():
                self._build()
        self._stamps: dict[str, _Stamp] = pickle.loads((self._top / "stamps").read_bytes())
        self._shared = {name: self._target(name) for name in (*self._spec.linked, *self._declared)}

    def _take_spare(self) -> bool:
        for spare in self._spares.glob(f"{self._key}.*") if self._spares else ():
            with suppress(OSError):
                spare.rename(self._top)
                return True
        return False

    def _build(self) -> None:
        files = arm_files(self._arm)
        self._write(files)
        self._stand_in_for_git()
        (self._top / "copies").mkdir()
        for name in (*self._spec.copied, *self._spec.linked, *self._declared):
            self._add_data(name)
        for name in self._spec.empty_folders:
            with suppress(FileExistsError, NotADirectoryError):
                (self.root / name).mkdir(parents=True)
        self._save_stamps()

    def _save_stamps(self) -> None:
        stamps = {name: _Stamp.of(status) for name, status in self._walk()}
        (self._top / "stamps").write_bytes(pickle.dumps(stamps))

    def _write(self, files: Tree) -> None:
        trees.write_files(files, self.root)
        # A write in the same tick of the clock would otherwise leave the time stamp as it is.
        earlier = time.time() - 2
        for name in files:
            if (path := self.root / name).is_symlink():
                target = os.path.normpath(os.path.join(os.path.dirname(name), os.readlink(path)))
                if target.startswith("../"):  # From the copy, such a link would lead nowhere.
                    path.unlink()
                    path.symlink_to(os.path.normpath(Path(self._spec.root, target)))
            os.utime(self.root / name, (earlier, earlier), follow_symlinks=False)

    def _stand_in_for_git(self) -> None:
        """Let a script ask git for its commit, as many do for their logs, without reaching the real index."""
        git = self.root / ".git"
        for folder in ("refs", "objects/info"):
            (git / folder).mkdir(parents=True)
        (git / "HEAD").write_text(f"{ScriptVersion.of(self._arm).commit}\n")
        if (objects := Path(self._spec.root, ".git/objects")).is_dir():
            (git / "objects/info/alternates").write_bytes(os.fsencode(objects) + b"\n")

    def _add_data(self, name: str) -> None:
        original = Path(self._task.folder if name in self._task.files else self._spec.root, name)
        path = Path(os.path.normpath(self.root / name))
        # The arm's own file wins, and a node that shares no disk has only the declared files.
        if os.path.lexists(path) or not original.exists():
            return
        with suppress(FileExistsError, NotADirectoryError, PermissionError):
            path.parent.mkdir(parents=True, exist_ok=True)
            if name in self._spec.copied:
                shutil.copy2(original, path)
                # A second name keeps the time of access in view, even if the run replaces the file.
                self._second_name(name).unlink(missing_ok=True)
                os.link(path, self._second_name(name))
                os.utime(path, ns=(0, path.stat().st_mtime_ns))
            else:
                path.symlink_to(original)

    def _walk(
        self, folder: Path | str | None = None, prefix: str = ""
    ) -> Iterator[tuple[str, os.stat_result]]:
        """Yield each file, link and folder by its path from the top, less Python's caches."""
        with os.scandir(folder or self._top) as entries:
            for entry in entries:
                if entry.name != "__pycache__" and (prefix or entry.name not in ("stamps", "copies")):
                    yield prefix + entry.name, entry.stat(follow_symlinks=False)
                    if entry.is_dir(follow_symlinks=False):
                        yield from self._walk(entry.path, f"{prefix}{entry.name}/")

    def _from_top(self, name: str) -> str:
        return os.path.normpath(os.path.join(os.path.relpath(self.root, self._top), name))

    def _target(self, name: str) -> tuple[Path, _Stamp] | None:
        path = self.root / name
        return (path.resolve(), _Stamp.of(path.stat())) if path.is_symlink() and path.is_file() else None

    def check_fresh_start(self, read_links: Collection[str] | None) -> None:
        """Refuse a run that went on from an earlier one: it read an untracked file and then wrote its like.

        `read_links` names the linked files that it read, and is None if that is not known.
        """
        for name, target in self._shared.items():
            if target and target[0].exists() and _Stamp.of(target[0].stat()) != target[1]:
                raise InputError(
                    f"{name} was written while the run used it, and all runs share that file.",
                    "If it is the script's output, move it out of the project, "
                    "or give the script {dir} for it.",
                )
        now = ((name, _Stamp.of(status)) for name, status in self._walk())
        written = {_numberless(name) for name, stamp in now if stamp != self._stamps.get(name)}
        for name in (*self._spec.copied, *self._shared):
            if _numberless(self._from_top(name)) in written and self._was_read(name, read_links):
                raise InputError(
                    f"The script read {name} and then wrote it, or the next in its series. "
                    "So it may have gone on from an earlier run, which both arms would share.",
                    "Move that file out of the project, or give the script {dir} for its output.",
                )

    def _second_name(self, name: str) -> Path:
        return self._top / "copies" / digest(name)

    def _was_read(self, name: str, read_links: Collection[str] | None) -> bool:
        if (copy := self._second_name(name)).exists():
            return copy.stat().st_atime_ns > 0 or bool(os.statvfs(copy).f_flag & NO_ATIME)
        return bool(self._shared.get(name)) and (read_links is None or name in read_links)

    def _restore(self) -> None:
        now = {name: _Stamp.of(status) for name, status in self._walk()}
        for name in (name for name, stamp in now.items() if stamp != self._stamps.get(name)):
            path = self._top / name
            if stat.S_ISDIR(now[name].mode):
                shutil.rmtree(path, ignore_errors=True)
            elif os.path.lexists(path):
                path.unlink()
                if name.endswith(".py"):
                    shutil.rmtree(path.with_name("__pycache__"), ignore_errors=True)
        for copy in (self._top / "copies").iterdir():
            os.utime(copy, ns=(0, copy.stat().st_mtime_ns))
        gone = [name for name, stamp in self._stamps.items() if stamp != now.get(name)]
        if not gone:
            return
        files, data = arm_files(self._arm), {*self._spec.copied, *self._shared}
        names = [os.path.relpath(self._top / name, self.root) for name in gone]
        if not all(name in files or name in data for name in names):
            raise OSError("the run changed a folder, so the copy is not worth keeping")
        self._write({name: files[name] for name in names if name in files})
        for name in data.intersection(names):
            self._add_data(name)
        self._save_stamps()

    def give_back(self) -> None:
        """Undo what the run wrote, and keep the copy for another."""
        if self._spares is None:
            return
        self._spares.mkdir(exist_ok=True)
        with suppress(OSError):
            self._restore()
            os.utime(self._top)
            self._top.rename(self._spares / f"{self._key}.{uuid.uuid4().hex}")
            for old in sorted(self._spares.iterdir(), key=os.path.getmtime)[:-MOST_SPARE_COPIES]:
                shutil.rmtree(old.rename(self._top))
