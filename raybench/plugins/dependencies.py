"""Finds the variables and packages on which the plug-ins of one file depend, and folds them into hashes."""

import ast
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from raybench.ids import digest
from raybench.plugins import environment, packages
from raybench.plugins.commands import is_script, script_tree
from raybench.plugins.description import Dependencies, Footprint, Source
from raybench.plugins.files import files_under, is_data, stamp, written_since
from raybench.plugins.source import imports_in, is_local, parse
from raybench.plugins.watching import Read

_READS_VARIABLES = frozenset({"environ", "environb", "getenv", "getenvb"})
_IN_A_COMMAND = re.compile(r"\$\{?([A-Za-z_]\w*)")
_SHORTEST_PREFIX = 3


class DependencyFinder:
    """Joins what a file was seen to read at import with what its source shows that it may read later.

    `inherited` is the environment as it was before the import, which `began` at that time.
    """

    def __init__(
        self,
        main: Source,
        modules: Mapping[str, Source],
        reads: Sequence[Read],
        inherited: Mapping[str, str],
        began: float,
    ) -> None:
        trees = [parse(source) for source in (main, *modules.values())]
        self._folder = Path(main.path).parent
        self._local = set(modules)
        self._ignored = environment.ignored_names()
        self._inherited = inherited
        self._reads_variables = any(map(_reads_variables, trees))
        self._variables_at_import = {read.name for read in reads if read.kind == "variable"}
        self._written_imports = _top_level_imports(trees)
        self._computed_imports = {
            read.name for read in reads if read.kind == "package"
        } - self._written_imports
        self._variables: set[str] = set()
        self._scripts: dict[str, list[ast.AST]] = {}
        opened = (Path(read.name) for read in reads if read.kind == "file")
        self._files = {
            path
            for path in opened
            if path.is_file() and not written_since(path, began)
            if path.name.startswith(".env") or is_data(path, [self._folder])
        }

    def hash(self, source_hash: str, code: Sequence[ast.AST], files: Iterable[str]) -> str:
        """Extend the hash of some code. It stays as it is if the code depends on no variable or package."""
        variables, imports = self._needs(code, files)
        # The environment is taken as the import left it, since that may have loaded a `.env` file.
        settings = environment.fingerprints(environment.settings(variables, os.environ, self._ignored))
        hashes = {name: found.hash for name in imports if (found := packages.installed(name))}
        return digest(source_hash, settings, hashes) if settings or hashes else source_hash

    def dependencies(self, code: Sequence[ast.AST], files: Iterable[str]) -> Dependencies:
        """Return what a process that runs this code may read, and must have."""
        variables, imports = self._needs(code, files)
        self._variables |= variables
        releases = {name: packages.installed(name) for name in sorted(imports)}
        self._files.update(file for found in releases.values() if found for file in found.files)
        if imports:
            # Installing or removing any package changes the time of one of these.
            self._files.update(path for path in map(Path, filter(None, sys.path)) if not is_local(path))
        return Dependencies(
            variables=frozenset(variables),
            imports=frozenset(self._written_imports | imports),
            releases={name: found.release if found else None for name, found in releases.items()},
            ignored=self._ignored,
        )

    def footprint(self) -> Footprint:
        """Return all that the descriptions made so far rest on, besides their source."""
        settings = environment.settings(self._variables, self._inherited, self._ignored)
        stamps = {str(path): stamp(path) for path in self._files}
        return Footprint(frozenset(self._variables), environment.fingerprints(settings), stamps)

    def _needs(self, code: Sequence[ast.AST], files: Iterable[str]) -> tuple[set[str], set[str]]:
        scripts = [tree for file in files for tree in self._scripts_in(file)]
        variables = self._variables_at_import.union(
            *(_variables(tree, by_name=self._reads_variables) for tree in code),
            *(_variables(tree, by_name=_reads_variables(tree)) for tree in scripts),
        )
        imports = _top_level_imports([*code, *scripts]) | self._computed_imports
        imports -= packages.COVERED_OTHERWISE | self._local
        return variables, {name for name in imports if not environment.matches(name, self._ignored)}

    def _scripts_in(self, declared: str) -> list[ast.AST]:
        """Return the scripts among declared files, whose variables and imports count as the plug-in's."""
        if declared not in self._scripts:
            root = self._folder / declared
            paths = [path for path in files_under(root) if (path.suffix or path == root) and is_script(path)]
            self._files.update(paths)
            self._local.update(path.stem for path in (root, *paths) if path.parent != root)
            self._scripts[declared] = list(map(script_tree, paths))
        return self._scripts[declared]


def _top_level_imports(trees: Collection[ast.AST]) -> set[str]:
    names = {name.partition(".")[0] for tree in trees for name in imports_in(tree, package="-.-.-")}
    return set(filter(str.isidentifier, names))


def _reads_variables(tree: ast.AST) -> bool:
    names = (getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "attr", "name"))
    return not _READS_VARIABLES.isdisjoint(names)


def _variables(tree: ast.AST, *, by_name: bool) -> Iterator[str]:
    """Yield each `$NAME` in the strings of some code and, `by_name`, each string that could be a name.

    One that ends in an underscore may be the start of a computed name, so it gives a pattern.
    """
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(text := node.value, str):
            yield from _IN_A_COMMAND.findall(text)
            if by_name and text.isidentifier():
                yield f"{text}*" if text.endswith("_") and len(text) >= _SHORTEST_PREFIX else text
