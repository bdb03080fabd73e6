"""Records what a process reads from outside its code: files, commands, variables and packages.

The hooks cannot be removed, so they are installed once, and do nothing while no one is watching.
"""

import functools
import glob
import importlib.abc
import json
import os
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, Literal, NamedTuple

from raybench.plugins.source import installed_folders, is_local

NATIVE_READERS = {
    "polars": [f"{verb}_{kind}" for verb in ("read", "scan") for kind in ("csv", "parquet", "ipc", "ndjson")]
    + ["read_json", "read_avro", "read_excel"],
    "pyarrow": ["memory_map"],
    "pyarrow.csv": ["read_csv", "open_csv"],
    "pyarrow.dataset": ["dataset"],
    "pyarrow.feather": ["read_table", "read_feather"],
    "pyarrow.json": ["read_json"],
    "pyarrow.parquet": ["read_table", "ParquetFile.__init__", "ParquetDataset.__init__"],
    "h5py": ["File.__init__"],
    "tables": ["open_file"],
    "safetensors": ["safe_open"],
    "cv2": ["imread"],
    "soundfile": ["SoundFile.__init__"],
    "lmdb": ["open"],
    "duckdb": ["connect", "read_csv", "read_parquet"],
    "lightgbm": ["Dataset.__init__"],
    "xgboost": ["DMatrix.__init__"],
    "torch.jit": ["load"],
    "torchvision.io": ["read_file", "read_image", "decode_image"],
}
"""These functions open a path in compiled code, which raises no audit event."""
_GO_BETWEENS = frozenset({__name__, "os", "posixpath", "collections.abc", "subprocess", "importlib"})
"""The code that calls one of these modules is the one that reads."""


class Read(NamedTuple):
    """One thing that was read. The `name` of a command is the JSON of its folder and its words."""

    kind: Literal["file", "command", "variable", "package"]
    name: str


class Watcher:
    """Collects the reads of this process and of those that it forks, such as a pool's workers."""

    def __init__(self) -> None:
        self._seen: set[Read] = set()
        self._new: list[Read] = []
        self._pid = os.getpid()
        self._from_forks = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._taken = 0

    def add(self, read: Read) -> None:
        if read not in self._seen:
            self._seen.add(read)
            if os.getpid() == self._pid:
                self._new.append(read)
            else:
                self._from_forks.write(f"{json.dumps(read)}\n".encode())

    def take(self) -> list[Read]:
        """Return the reads that are new since the last call."""
        descriptor = self._from_forks.fileno()
        lines = os.pread(descriptor, os.fstat(descriptor).st_size - self._taken, self._taken)
        lines = lines[: lines.rfind(b"\n") + 1]
        self._taken += len(lines)
        new, self._new = self._new, []
        return new + [Read(*json.loads(line)) for line in lines.splitlines()]

    def close(self) -> None:
        self._from_forks.close()


_watchers: list[Watcher] = []
_copying = threading.local()
written_variables: set[str] = set()
"""This process has set these variables itself, so their values do not come from outside."""


@contextmanager
def watching() -> Iterator[Watcher]:
    """Record the reads of a block. Variables and packages count only if users' own code asks for them."""
    _install()
    _watchers.append(watcher := Watcher())
    try:
        yield watcher
    finally:
        _watchers.pop().close()


@cache
def _install() -> None:
    _installed_prefixes()  # Finding them reads variables, so it cannot be left to the hooks.
    sys.addaudithook(_hear)
    _watch_variables(os.environ)
    _watch_variables(os.environb)
    sys.meta_path.insert(0, _ImportWatcher())
    for name in NATIVE_READERS.keys() & sys.modules.keys():
        _wrap_readers(sys.modules[name])


@cache
def _installed_prefixes() -> tuple[str, ...]:
    return tuple(f"{folder}{os.sep}" for folder in installed_folders())


def _caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and (_module(frame) in _GO_BETWEENS or _module(frame).startswith("importlib.")):
        frame = frame.f_back
    return frame


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _called_by_user() -> bool:
    frame = _caller()
    return _module(frame).startswith("raybench_plugin_") or _is_users_file(frame.f_code.co_filename)


@cache
def _is_users_file(filename: str) -> bool:
    return filename.endswith(".py") and is_local(Path(filename))


def _add_file(path: Any) -> None:
    if isinstance(path, str | bytes | os.PathLike):
        name = os.path.abspath(os.fsdecode(path))
        if not name.startswith(_installed_prefixes()):
            _watchers[-1].add(Read("file", name))


def _add_variable(name: str) -> None:
    if name not in written_variables and _called_by_user():
        _watchers[-1].add(Read("variable", name))


def _opened(path: Any, mode: Any, flags: int) -> None:
    # A traceback or a warning reads source files, only to quote them.
    if not flags & os.O_WRONLY and _module(_caller()) not in ("tokenize", "linecache"):
        _add_file(path)


def _launched(words: Any, folder: Any = None) -> None:
    # raybench and torch run compilers.
    if _module(_caller()).partition(".")[0] not in ("raybench", "torch"):
        listed = [words] if isinstance(words, str | bytes | os.PathLike) else words
        command = [os.path.abspath(os.fsdecode(folder or ".")), *map(os.fsdecode, listed)]
        _watchers[-1].add(Read("command", json.dumps(command)))


_EVENTS: dict[str, Callable[..., None]] = {
    "open": _opened,
    "sqlite3.connect": _add_file,
    "ctypes.dlopen": _add_file,
    "os.system": _launched,
    "os.exec": lambda path, words, environment: _launched(words),
    "os.posix_spawn": lambda path, words, environment: _launched(words),
    "subprocess.Popen": lambda executable, words, folder, environment: _launched(words, folder),
}


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and _watchers:
        # A mistake in the arguments is for the call itself to report.
        try:
            _EVENTS[event](*arguments)
        except (OSError, TypeError, ValueError):
            return


def _watch_variables(environment: Any) -> None:
    plain: Any = type(environment)

    class WatchedEnvironment(plain):
        def __iter__(self) -> Iterator[Any]:
            # A copy of the environment, as for a subprocess, reads every variable in this order.
            names = list(super().__iter__())
            _copying.names = deque(names)
            return iter(names)

        def __getitem__(self, name: Any) -> Any:
            if (copied := getattr(_copying, "names", None)) and copied[0] == name:
                copied.popleft()
            elif _watchers and isinstance(name, str | bytes):
                _add_variable(os.fsdecode(name))
            return super().__getitem__(name)

        def __setitem__(self, name: Any, value: Any) -> None:
            super().__setitem__(name, value)
            if _watchers:
                written_variables.add(os.fsdecode(name))

    environment.__class__ = WatchedEnvironment


class _ImportWatcher(importlib.abc.MetaPathFinder):
    """Hears of each first import, and wraps a library's native readers as soon as it is loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if _watchers and path is None and _called_by_user():
            _watchers[-1].add(Read("package", name))
        if name not in NATIVE_READERS:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = _WrappingLoader(name, spec.origin)
        return spec


class _WrappingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _wrap_readers(sys.modules.get(self.name, module))


def _wrap_readers(module: ModuleType) -> None:
    for name in NATIVE_READERS.get(module.__name__, ()):
        class_name, _, function = name.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        if owner is not None and hasattr(owner, function):
            wrapper = _reporting(getattr(owner, function), position=1 if class_name else 0)
            # Pickle finds a function by these names.
            wrapper.__module__, wrapper.__qualname__ = module.__name__, name
            setattr(owner, function, wrapper)


def _reporting(reader: Callable[..., Any], position: int) -> Callable[..., Any]:
    @functools.wraps(reader, updated=())
    def read(*arguments: Any, **keywords: Any) -> Any:
        for source in (arguments[position : position + 1] or keywords.values()) if _watchers else ():
            for path in source if isinstance(source, list | tuple) else [source]:
                if not isinstance(path, str | os.PathLike):
                    break
                pattern = os.path.expanduser(os.fsdecode(path))
                for found in glob.glob(pattern, recursive=True) if "*" in pattern else [pattern]:
                    _add_file(found)
        return reader(*arguments, **keywords)

    return read
