"""Reading users' Python files, and finding the local modules that they import."""

import ast
import importlib.machinery
import importlib.util
import os
import re
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from raybench import limits
from raybench.errors import InputError
from raybench.plugins.description import Source

_PARSING = threading.RLock()
"""In Python 3.11, two threads that build syntax trees at once can raise SystemError."""


def read_source(path: Path) -> Source:
    """Read a file's text as Python itself does: as UTF-8, or in the encoding that it declares."""
    try:
        limits.SOURCE_BYTES.check(path.stat().st_size, str(path))
        return Source(str(path), importlib.util.decode_source(path.read_bytes()))
    except OSError as error:
        raise InputError(
            f"{path} cannot be read: {error.strerror}.", "Check the path and its permissions.", file=str(path)
        ) from error
    except (SyntaxError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} is not in an encoding that Python reads: {error}.",
            "Save it as UTF-8 text.",
            "syntax_error",
            str(path),
        ) from error


def parse(source: Source) -> ast.Module:
    try:
        with _PARSING:
            return ast.parse(source.text, source.path)
    except (SyntaxError, ValueError) as error:
        raise syntax_mistake(error, source.path) from error


def syntax_mistake(error: Exception, path: str) -> InputError:
    if not isinstance(error, SyntaxError) or not error.lineno:
        return InputError(
            f"{path} is not Python source: {error}.", "Save it as UTF-8 text.", "syntax_error", path or None
        )
    line = f"\n    {error.text.strip()}" if error.text else ""
    return InputError(
        f"Syntax error in {error.filename or path}, line {error.lineno}: {error.msg}{line}",
        "Correct that line and run again.",
        *("syntax_error", error.filename or path, error.lineno),
    )


@cache
def installed_folders() -> tuple[Path, ...]:
    """Return the folders of Python, of the installed packages and of raybench."""
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[1])]
    # A run's id holds torch's version, so even an editable install of it is not the user's code.
    folders += getattr(importlib.util.find_spec("torch"), "submodule_search_locations", None) or ()
    return tuple(Path(folder).resolve() for folder in folders)


@cache
def _installed_into(entry: str) -> frozenset[Path]:
    """Return the packages that pip's records list in a folder of the import path, as after `--target`."""
    folder, names = Path(entry).resolve(), set[str]()
    if "site-packages" not in folder.parts and not any(map(folder.is_relative_to, installed_folders())):
        with suppress(OSError):
            for record in folder.glob("*.dist-info/RECORD"):
                names.update(re.findall(r"^[^/,\n]+", record.read_text("utf-8", "replace"), re.MULTILINE))
    return frozenset(folder / name for name in names)


def is_local(path: Path) -> bool:
    """Whether a file is the user's own, as opposed to part of Python, raybench or an installed package."""
    path = path.resolve()
    if "site-packages" in path.parts or any(map(path.is_relative_to, installed_folders())):
        return False
    installed = filter(None, (_installed_into(os.path.abspath(entry)) for entry in sys.path))
    return all(packages.isdisjoint((path, *path.parents)) for packages in installed)


def local_modules(main: Source, imported: Sequence[str], package: str = "") -> dict[str, Source]:
    """The local ones among the `imported` modules, and those that only a function would import later.

    The relative imports of `main` start from `package`.
    """
    folder = Path(main.path).parent
    found: dict[str, Source] = {}
    seen: set[str] = set()
    waiting = [*imported, package, *imports_in(parse(main), package)]
    while waiting:
        name = waiting.pop()
        if name in seen:
            continue
        seen.add(name)
        path = _locate(name, folder)
        # Built-ins lie inside the installed package, and their helpers count as local all the same.
        if path is None or not (path.parent == folder or is_local(path)):
            continue
        found[name] = read_source(path) if path.exists() else Source(str(path), "")
        package = name if path.name == "__init__.py" else name.rpartition(".")[0]
        waiting += [name.rpartition(".")[0], *imports_in(parse(found[name]), package)]
    return dict(sorted(found.items()))


def relative_imports(source: Source) -> list[ast.ImportFrom]:
    """Return the statements of a file that import from its own package."""
    return [node for node in ast.walk(parse(source)) if isinstance(node, ast.ImportFrom) and node.level]


def imports_in(tree: ast.AST, package: str) -> Iterator[str]:
    """Yield the modules that some code may import. Its relative imports start from `package`."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                parents = package.split(".")[: len(package.split(".")) - level + 1] if level else []
                base = ".".join(filter(None, [*parents, module]))
                yield from (base, *(f"{base}.{alias.name}" for alias in names))
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                yield name


def _locate(name: str, folder: Path) -> Path | None:
    """A module's source file, without importing it. A folder with no `__init__.py` counts as an empty one."""
    spec = _find(name, folder) if all(part.isidentifier() for part in name.split(".")) else None
    if spec is None:
        return None
    if spec.origin is None and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations))) / "__init__.py"
    return Path(spec.origin) if spec.origin and spec.origin.endswith(".py") else None


def _find(name: str, folder: Path) -> importlib.machinery.ModuleSpec | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent, _, last = name.rpartition(".")
    if not parent:
        beside = importlib.machinery.PathFinder.find_spec(name, [str(folder), *sys.path])
        return beside or importlib.util.find_spec(name)
    package = _find(parent, folder)
    if package is None or not package.submodule_search_locations:
        return None
    for location in package.submodule_search_locations:
        # By its last name alone, since a nested namespace package would look for its parent in sys.modules.
        loader = (importlib.machinery.SourceFileLoader, [".py"])
        # Some packages, such as transformers, list a Path here, and FileFinder takes only strings.
        if spec := importlib.machinery.FileFinder(str(location), loader).find_spec(last):
            return spec
    return None
