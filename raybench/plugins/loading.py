"""Turning a file, or a snapshot of one, into classes. This runs users' code, so the driver never calls it."""

import ast
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from raybench.errors import InputError
from raybench.plugins.base import PluginBase
from raybench.plugins.description import Code, Source
from raybench.plugins.intervention import Intervention
from raybench.plugins.snapshot import import_main, import_snapshot
from raybench.plugins.source import imports_in, parse, read_source
from raybench.plugins.trainer import Trainer


def load_file(path: str | Path) -> list[type[Any]]:
    """The tracks and ideas that a file defines."""
    return list(plugins_in(import_file(read_source(Path(path).resolve()))).values())


def import_file(source: Source) -> ModuleType:
    """Import a file as `python file.py` would find its neighbours, except that it never hides a package.

    A file named `muon.py` can therefore begin with `import muon`.
    """
    folder, name = str(Path(source.path).parent), Path(source.path).stem
    statements = [node for node in parse(source).body if isinstance(node, ast.Import | ast.ImportFrom)]
    if name in (module.partition(".")[0] for node in statements for module in imports_in(node, "")):
        importlib.import_module(name)
    sys.path.insert(0, folder)
    try:
        return import_main(source, source.path)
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
