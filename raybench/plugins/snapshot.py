"""Imports a plug-in from the snapshot of its source, whatever has since happened to the files on disk.

This module imports no torch, because the workers of a user's process pool import it too.
"""

import importlib
import importlib.abc
import importlib.util
import linecache
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from raybench.errors import InputError
from raybench.ids import digest
from raybench.plugins.description import Code, Source

STUB = "from raybench.plugins.snapshot import replace_stub\n\nreplace_stub(__name__, __file__)\n"


def import_snapshot(code: Code) -> ModuleType:
    """Return the plug-in's own module, and serve its local modules from now on."""
    _FINDER.add(code)
    return import_main(code.main, _relocated(code, code.main), _package_of(code))


def import_main(source: Source, file: str, package: str) -> ModuleType:
    """Execute a source once, as a module whose `__file__` is `file`. `package` may be empty."""
    name = _module_name(source)
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__, module.__package__ = file, package or None
        try:
            _execute(source, module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def without_arguments(file: str) -> Iterator[None]:
    """Show the command line of `python file`, so that `parse_args()` gives its defaults in every process."""
    given, sys.argv = sys.argv, [file]
    try:
        yield
    finally:
        sys.argv = given


@contextmanager
def loading_apart(codes: Sequence[Code]) -> Iterator[None]:
    """Set aside this process's own copies of the snapshots' modules, and bring them back afterwards."""
    names = {name for code in codes for name in (_module_name(code.main), *code.modules)}
    own = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    folder = os.getcwd()
    try:
        with (
            tempfile.TemporaryDirectory() as stubs,
            importable_in_pools(codes, Path(stubs)),
            without_arguments(codes[-1].main.path),
        ):
            yield
    finally:
        os.chdir(folder)
        _FINDER.modules.clear()
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(own)
        for source in (source for code in codes for source in (code.main, *code.modules.values())):
            linecache.cache.pop(source.path, None)


@contextmanager
def importable_in_pools(codes: Sequence[Code], root: Path) -> Iterator[None]:
    """Let the workers of spawn, forkserver and joblib pools import these plug-ins.

    Such a worker is a new interpreter that inherits only `sys.path`. So a folder under `root` is put on that
    path, with a stub for each module, which loads the snapshot in its place.
    """
    folders = [str(_stubs_folder(code, root)) for code in codes]
    sys.path[:0] = folders
    try:
        yield
    finally:
        sys.path[:] = [entry for entry in sys.path if entry not in folders]


def replace_stub(name: str, stub_file: str) -> None:
    """Replace the stub that is being imported by the module that it stands for."""
    code = pickle.loads(Path(stub_file).with_name("code.pickle").read_bytes())
    del sys.modules[name]
    _FINDER.add(code)
    if name == _module_name(code.main):
        import_snapshot(code)
    else:
        importlib.import_module(name)


def _stubs_folder(code: Code, root: Path) -> Path:
    content = pickle.dumps(replace(code, dependencies=None))  # The values of variables stay off the disk.
    sources = [source.text for source in (code.main, *code.modules.values())]
    folder = root / digest(code.main.path, code.folder, sources)
    if not folder.exists():
        root.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=root))
        (draft / "code.pickle").write_bytes(content)
        for name in {_module_name(code.main), *(name.partition(".")[0] for name in code.modules)}:
            (draft / f"{name}.py").write_text(STUB)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # Otherwise another process wrote the same folder first.
                raise
    return folder


def _module_name(source: Source) -> str:
    """Return a name for a plug-in's module. The file's own name may be that of an installed package."""
    return f"raybench_plugin_{digest(source.path, source.text)[:12]}"


def _package_of(code: Code) -> str:
    """Return the package in which a plug-in's file lies, if the snapshot holds it."""
    marker = os.path.join(os.path.dirname(code.main.path), "__init__.py")
    return max((name for name, source in code.modules.items() if source.path == marker), key=len, default="")


def _execute(source: Source, module: ModuleType) -> None:
    # With no time stamp the entry is never checked against the disk, so tracebacks show the code that ran.
    linecache.cache[source.path] = (len(source.text), None, source.text.splitlines(True), source.path)
    with without_arguments(source.path):
        exec(compile(source.text, source.path, "exec", dont_inherit=True), vars(module))


def _relocated(code: Code, source: Source) -> str:
    relative = os.path.relpath(source.path, os.path.dirname(code.main.path))
    return os.path.normpath(os.path.join(code.folder, relative))


class _SnapshotFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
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


_FINDER = _SnapshotFinder()
