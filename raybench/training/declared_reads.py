"""Refuses a job that reads something which its ids do not cover, since a change to it would go unnoticed."""

import importlib.util
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from raybench.errors import InputError
from raybench.plugins import environment, packages
from raybench.plugins.commands import is_program, named_by
from raybench.plugins.description import Code, Plugin
from raybench.plugins.files import files_under, is_data, written_since
from raybench.plugins.source import is_local
from raybench.plugins.watching import Read, watching, written_variables

FILES_SAMPLED = 2000
"""This many files of a folder are looked at, to tell a folder of data from one of outputs."""
UNNOTICED = "so a change to it would go unnoticed"

_withheld: set[str] = set()
"""These variables were set on this node but not where the sweep began, and have been removed."""
_exempt: set[Path] = set()


def exempt_folder(folder: Path) -> None:
    """Let jobs read whatever lies in the sandbox's own folder, which holds only what raybench put there."""
    _exempt.add(folder.resolve())


@contextmanager
def only_declared_reads(plugins: Sequence[Plugin], since: float | None) -> Iterator[Callable[[], None]]:
    """Give a block the sweep's settings, and raise an InputError if it reads what no id covers.

    This yields a function that checks the reads so far, which must be called before a result is passed on.
    A file written after `since`, which is now by default, is taken for the plug-ins' own output.
    """
    codes = [plugin.code for plugin in plugins if plugin.code.dependencies]
    if not codes:
        yield lambda: None
        return
    declared = _Declared(codes, since or time.time())
    declared.set_variables()
    with watching() as watcher:

        def check() -> None:
            declared.check_releases()
            for read in watcher.take():
                declared.check(read)
            watcher.take()  # The check opens scripts itself.

        yield check
        check()


class _Declared:
    """All that the ids of one job's plug-ins cover."""

    def __init__(self, codes: Sequence[Code], since: float) -> None:
        self._codes = codes
        self._since = since
        self._dependencies = [code.dependencies for code in codes if code.dependencies]
        self._ignored = self._dependencies[0].ignored
        self._variables = {name for found in self._dependencies for name in found.variables}
        self._passed: set[Path] = set()

    def set_variables(self) -> None:
        """Make this process's settings those of the machine where the sweep began."""
        values = {name: value for found in self._dependencies for name, value in found.values.items()}
        for name, value in environment.settings(self._variables, os.environ, self._ignored).items():
            if name not in values and name not in written_variables and not environment.has_password(value):
                _withheld.add(name)
                del os.environ[name]
        os.environ.update({name: value for name, value in values.items() if name not in written_variables})

    def check_releases(self) -> None:
        """Refuse a node on which an imported package is not the one that the ids stand for."""
        for name, release in (item for found in self._dependencies for item in found.releases.items()):
            if sys.modules.get(name) is None or (release and not release.version):
                continue
            here = packages.version_here(release.distribution) if release else "installed"
            if release is None or here != release.version:
                raise InputError(
                    f"The package {release.distribution if release else name} is {here or 'of no version'} "
                    f"where training runs, but {release.version if release else 'missing'} where the sweep "
                    "began.",
                    f"Install one version on every machine, or set {environment.IGNORE}={name} if it cannot "
                    "change a result.",
                )

    def check(self, read: Read) -> None:
        match read.kind:
            case "variable":
                self._check_variable(read.name)
            case "package":
                self._check_package(read.name)
            case "file" if read.name not in self._files:
                self._check_path(_source_of(read.name).resolve(), "is read")
            case "command":
                folder, *words = json.loads(read.name)
                for path in sorted(named_by(words, Path(folder))):
                    if not is_program(path):
                        self._check_path(path, "is used by a command that is launched,")

    def _check_variable(self, name: str) -> None:
        ignoring = f"set {environment.IGNORE}={name} if it cannot change a result."
        if name in _withheld:
            raise InputError(
                f"The environment variable {name} is set where training runs, but not where the sweep began.",
                f"Set it there, from where it is sent to every node, or {ignoring}",
            )
        if not environment.matches(name, self._variables) and environment.counts(
            name, os.environ, self._ignored
        ):
            raise InputError(
                f"The environment variable {name} is read under a computed name, {UNNOTICED}.",
                f'Add the line os.environ.get("{name}") at the top of the file, or {ignoring}',
            )

    def _check_package(self, name: str) -> None:
        file = getattr(sys.modules.get(name), "__file__", None)
        # The source of a local module is read as any file is.
        if not file or (file.endswith(".py") and is_local(Path(file))) or name in packages.COVERED_OTHERWISE:
            return
        known = any(name in found.imports for found in self._dependencies)
        if not known and not environment.matches(name, self._ignored):
            raise InputError(
                f"The package {name} is imported under a computed name, {UNNOTICED}.",
                f'Add the line importlib.import_module("{name}") at the top of the file.',
            )

    def _check_path(self, path: Path, how: str) -> None:
        if path not in self._passed and self._is_undeclared_data(path):
            folder = next((folder for folder in self._folders if path.is_relative_to(folder)), None)
            name = path.relative_to(folder).as_posix() if folder else str(path)
            raise InputError(
                f"{name} {how} but not listed in `files`, {UNNOTICED}.",
                f'Add files = ["{name}"], or its folder, to the class or the trainer that uses it.',
            )
        self._passed.add(path)

    def _is_undeclared_data(self, path: Path) -> bool:
        if path.is_dir():
            if any(folder.is_relative_to(path) for folder in self._folders) or not self._is_data(path):
                return False
            files = list(islice(files_under(path), FILES_SAMPLED))
            is_output = any(written_since(file, self._since) for file in files)
            return not is_output and any(self._is_undeclared_data(file.resolve()) for file in files)
        return path.is_file() and self._is_data(path) and path not in self._resolved_files

    def _is_data(self, path: Path) -> bool:
        ignored = (folder / os.path.expanduser(name) for folder in self._folders for name in self._ignored)
        return (
            not written_since(path, self._since)
            and is_data(path, self._folders)
            and not any(path.is_relative_to(root.resolve()) for root in (*_exempt, *ignored))
        )

    @cached_property
    def _folders(self) -> list[Path]:
        """The plug-ins' folders, with the idea's before the track's."""
        return [Path(code.folder).resolve() for code in reversed(self._codes)]

    @cached_property
    def _files(self) -> set[str]:
        data = {os.path.normpath(os.path.join(c.folder, file)) for c in self._codes for file in c.files}
        return data | {source.path for code in self._codes for source in (code.main, *code.modules.values())}

    @cached_property
    def _resolved_files(self) -> set[Path]:
        return {Path(file).resolve() for file in self._files}


def _source_of(file: str) -> Path:
    """Return the source of a compiled module, which Python does not open if the compiled copy is fresh."""
    with suppress(ValueError):
        return Path(importlib.util.source_from_cache(file))
    return Path(file)
