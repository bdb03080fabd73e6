"""Turning a file, or a snapshot of one, into classes. This runs users' code, so the driver never calls it."""

import ast
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from raybench.errors import InputError
from raybench.plugins.base import PluginBase
from raybench.plugins.description import Code, Source
from raybench.plugins.intervention import Intervention
from raybench.plugins.snapshot import import_main, import_snapshot, without_arguments
from raybench.plugins.source import imports_in, parse, read_source, relative_imports
from raybench.plugins.trainer import Trainer


def load_file(path: str | Path) -> list[type[Any]]:
    """The tracks and ideas that a file defines."""
    return list(plugins_in(import_file(read_source(Path(path).resolve()))).values())


def import_file(source: Source) -> ModuleType:
    """Import a file as `python file.py` would find its neighbours, except that it never hides a package.

    A file named `muon.py` can therefore begin with `import muon`. One with relative imports is imported
    inside its package, as by `python -m`.
    """
    folder, name = str(Path(source.path).parent), Path(source.path).stem
    statements = [node for node in parse(source).body if isinstance(node, ast.Import | ast.ImportFrom)]
    if name in (module.partition(".")[0] for node in statements for module in imports_in(node, "")):
        importlib.import_module(name)
    package = _import_package(source)
    with _first_on_the_path(folder):
        return import_main(source, source.path, package)


def _import_package(source: Source) -> str:
    """Import the package that a file's relative imports start from, and return its name.

    The name is empty if there are no such imports, or if the folder cannot be imported under its own name.
    """
    if not (relative := relative_imports(source)):
        return ""
    folders, levels = Path(source.path).parents, max(node.level for node in relative)
    above = (k for k, folder in enumerate(folders) if k >= levels and not (folder / "__init__.py").is_file())
    depth = next(above, 0)
    names = [folder.name for folder in reversed(folders[:depth])]
    if not names or not all(map(str.isidentifier, names)):
        return ""
    with _first_on_the_path(str(folders[depth])), without_arguments(source.path):
        top = importlib.util.find_spec(names[0])
        if not top or str(folders[depth - 1]) not in (top.submodule_search_locations or ()):
            return ""
        return importlib.import_module(".".join(names)).__name__


@contextmanager
def _first_on_the_path(folder: str) -> Iterator[None]:
    sys.path.insert(0, folder)
    try:
        yield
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


def load_class(code: Code) -> Any:
    """Rebuild a plug-in from its snapshot, whatever has since happened to the files on disk."""
    if os.path.isdir(code.folder):
        os.chdir(code.folder)
    return getattr(import_snapshot(code), code.class_name)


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
