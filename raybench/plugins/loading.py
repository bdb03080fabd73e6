"""Turning a file, or a snapshot of one, into classes. This runs users' code, so the driver never calls it."""

import importlib.abc
import importlib.util
import linecache
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from raybench.errors import InputError
from raybench.ids import digest
from raybench.plugins.base import PluginBase
from raybench.plugins.description import Code, Source
from raybench.plugins.intervention import Intervention
from raybench.plugins.source import read_source
from raybench.plugins.trainer import Trainer


def load_file(path: str | Path) -> list[type[Any]]:
    """The tracks and ideas that a file defines."""
    return list(plugins_in(import_file(read_source(Path(path).resolve()))).values())


def import_file(source: Source) -> ModuleType:
    """Import a file as `python file.py` would find its neighbours."""
    folder = str(Path(source.path).parent)
    sys.path.insert(0, folder)
    try:
        return _import_main(source, source.path)
    finally:
        sys.path.remove(folder)


def plugins_in(module: ModuleType) -> dict[str, type[Any]]:
    """Those defined in the module itself, by the name they have there."""
    found: dict[type[Any], str] = {}
    for name, value in vars(module).items():
        if isinstance(value, type) and issubclass(value, PluginBase) and value.__module__ == module.__name__:
            found.setdefault(value, name)
    return {name: cls for cls, name in found.items()}


def trainers_in(module: ModuleType) -> dict[str, Trainer]:
    found: dict[Trainer, str] = {}
    for name, value in vars(module).items():
        if isinstance(value, Trainer) and value.module == module.__name__ and not name.startswith("_"):
            found.setdefault(value, name)
    return {name: trainer for trainer, name in found.items()}


@contextmanager
def loading_apart(codes: Sequence[Code]) -> Iterator[None]:
    """For a process that lives on: its own copies of the snapshots' modules are set aside, and come back."""
    names = {name for code in codes for name in (_module_name(code.main), *code.modules)}
    own = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    folder = os.getcwd()
    try:
        yield
    finally:
        os.chdir(folder)
        _SNAPSHOT.modules.clear()
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(own)
        for source in (source for code in codes for source in (code.main, *code.modules.values())):
            linecache.cache.pop(source.path, None)


def load_class(code: Code) -> Any:
    """Rebuild a plug-in from its snapshot, whatever has since happened to the files on disk."""
    _SNAPSHOT.add(code)
    if os.path.isdir(code.folder):
        os.chdir(code.folder)
    return getattr(_import_main(code.main, _relocated(code, code.main)), code.class_name)


def stack(parts: Sequence[type[Intervention]]) -> type[Intervention]:
    """One idea made of several, in which `super()` reaches the next."""
    if len(parts) < 2:
        return parts[0] if parts else Intervention

    def initialise(self: Intervention) -> None:
        for part in reversed(parts):
            part.__init__(self)

    try:
        return type("+".join(part.__name__ for part in parts), tuple(parts), {"__init__": initialise})
    except TypeError as error:
        raise InputError(
            f"{' and '.join(part.name for part in parts)} cannot be stacked: one inherits from another.",
            "Name only the subclass, or use --against to make them rivals.",
        ) from error


def _module_name(source: Source) -> str:
    """Never the file's own name, which may be that of an installed package."""
    return f"raybench_plugin_{digest(source.path, source.text)[:12]}"


def _import_main(source: Source, file: str) -> ModuleType:
    name = _module_name(source)
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = file
        try:
            _execute(source, module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _execute(source: Source, module: ModuleType) -> None:
    # With no time stamp the entry is never checked against the disk, so tracebacks show the code that ran.
    linecache.cache[source.path] = (len(source.text), None, source.text.splitlines(True), source.path)
    exec(compile(source.text, source.path, "exec", dont_inherit=True), vars(module))


def _relocated(code: Code, source: Source) -> str:
    relative = os.path.relpath(source.path, os.path.dirname(code.main.path))
    return os.path.normpath(os.path.join(code.folder, relative))


class _Snapshot(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves the local modules of the plug-ins loaded in this process."""

    def __init__(self) -> None:
        self.modules: dict[str, tuple[Source, str]] = {}

    def add(self, code: Code) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        for name, source in code.modules.items():
            held, _ = self.modules.setdefault(name, (source, _relocated(code, source)))
            if held.text != source.text:
                raise InputError(
                    f"Two different modules named {name} meet in one run: {held.path} and {source.path}.",
                    "Rename one of them.",
                )

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.modules:
            return None
        file = self.modules[name][1]
        package = os.path.basename(file) == "__init__.py"
        return importlib.util.spec_from_file_location(
            name, file, loader=self, submodule_search_locations=[os.path.dirname(file)] if package else None
        )

    def exec_module(self, module: ModuleType) -> None:
        _execute(self.modules[module.__name__][0], module)


_SNAPSHOT = _Snapshot()
