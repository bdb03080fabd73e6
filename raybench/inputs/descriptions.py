"""Learns what a file defines from a child process, and remembers it while all that it read is unchanged."""

import ast
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TypeVar

from raybench.cache import recall, remember
from raybench.errors import InputError
from raybench.execution.executor import Executor, perform_all
from raybench.ids import digest
from raybench.jobs import Describe, Described, Failure
from raybench.plugins import environment
from raybench.plugins.description import Code, Footprint, Plugin
from raybench.plugins.files import file_hash, files_under, stamp
from raybench.plugins.locations import definition_line
from raybench.plugins.source import parse, read_source

P = TypeVar("P", bound=Plugin)


def describe_all(
    jobs: Sequence[Describe], executor: Executor, *, keep_going: bool
) -> list[Described | Failure]:
    """Describe each file. An import that fails gives a Failure, and so does a mistake under `keep_going`."""
    found: dict[Describe, Described | Failure] = {}
    for job in jobs:
        if isinstance(known := recall(_key(job)), Described) and _current(known):
            found[job] = known
            continue
        try:
            parse(read_source(Path(job.path)))
        except InputError as error:
            found[job] = Failure.of_mistake(error)
    if not keep_going:
        _raise_mistakes(found)
    new = [job for job in jobs if job not in found]
    for job, result in zip(new, perform_all(executor, new), strict=True):
        assert isinstance(result, Described | Failure)
        if isinstance(result, Failure) and result.kind == "input":
            result = _naming(job.path, result)
        if isinstance(result, Described) and not _computes_its_files(result):
            remember(_key(job), result)
        found[job] = result
    if not keep_going:
        _raise_mistakes(found)
    for result in found.values():
        for plugin in (*result.ideas, *result.tracks)[:1] if isinstance(result, Described) else ():
            _refuse_parsed_flags(plugin.code)
    return [_with_values(found[job]) for job in jobs]


def _raise_mistakes(found: Mapping[Describe, Described | Failure]) -> None:
    for result in found.values():
        if isinstance(result, Failure) and result.kind == "input":
            raise InputError(result.message, result.detail, *result.fault)


def _refuse_parsed_flags(code: Code) -> None:
    """Refuse a module that has read a flag of this process, since the workers would get its default."""
    flags = [word.partition("=")[0] for word in sys.argv[1:] if word.startswith("-")]
    for name, source in {Path(code.main.path).stem: code.main, **code.modules}.items():
        file = getattr(sys.modules.get(name), "__file__", None)
        if not file or os.path.realpath(file) != os.path.realpath(source.path):
            continue
        for node in _run_at_import(parse(source)):
            if isinstance(node, ast.Attribute) and node.attr in ("parse_args", "parse_known_args"):
                for flag in (flag for flag in flags if re.search(f"[\"']{re.escape(flag)}", source.text)):
                    raise InputError(
                        f"{source.path} parses {flag} at import, but the workers import it with no flags.",
                        "Make it a knob in `space`, or read it from an environment variable.",
                        file=source.path,
                        line=node.lineno,
                    )


def _run_at_import(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a tree's nodes, less those under `if __name__ == "__main__"`."""
    if not (isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _run_at_import(child)


def _key(job: Describe) -> str:
    interpreter = sys.executable, os.environ.get("PYTHONPATH")
    return digest("description", job.path, job.cwd, interpreter, environment.ignored_names(), _own_code())


def _with_values(described: Described | Failure) -> Described | Failure:
    """Add the values that the workers need of each plug-in's variables. The cache never holds them."""

    def completed(plugin: P) -> P:
        if not (known := plugin.code.dependencies):
            return plugin
        settings = environment.settings(known.variables, os.environ, known.ignored)
        values = {name: value for name, value in settings.items() if not environment.has_password(value)}
        return replace(plugin, code=replace(plugin.code, dependencies=replace(known, values=values)))

    if isinstance(described, Failure):
        return described
    return Described(tuple(map(completed, described.ideas)), tuple(map(completed, described.tracks)))


def with_file_hashes(plugin: P) -> P:
    """Replace the declared files and folders by every file in them, each with its hash."""
    folder, main = Path(plugin.code.folder), plugin.code.main
    hashes = {}
    for declared in plugin.code.files:
        if not (folder / declared).exists():
            raise InputError(
                f"{plugin.name} lists {declared} in `files`, but there is no {folder / declared}.",
                "Give the path relative to the file that defines the class.",
                *("not_found", main.path, definition_line(main, plugin.code.class_name, "files")),
            )
        for path in files_under(folder / declared):
            hashes[(Path(declared) / path.relative_to(folder / declared)).as_posix()] = file_hash(path)
    return replace(plugin, code=replace(plugin.code, files=dict(sorted(hashes.items()))))


def _computes_its_files(described: Described) -> bool:
    """A list made with `glob` can change while the source stays the same."""
    codes = [plugin.code for plugin in (*described.ideas, *described.tracks)[:1]]
    trees = (parse(source) for code in codes for source in (code.main, *code.modules.values()))
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case (
                ast.Assign(targets=[ast.Name(id="files")], value=value)
                | ast.AnnAssign(target=ast.Name(id="files"), value=value)
                | ast.keyword(arg="files", value=value)
            ) if value and any(isinstance(part, ast.Call | ast.Name) for part in ast.walk(value)):
                return True
    return False


def _naming(path: str, mistake: Failure) -> Failure:
    fault = mistake.fault._replace(file=mistake.fault.file or path)
    where = f"{path}, line {fault.line}" if fault.line and fault.file == path else path
    message = mistake.message if path in mistake.message else f"{where}: {mistake.message}"
    return replace(mistake, message=message, fault=fault)


def _current(described: Described) -> bool:
    plugins = [*described.ideas, *described.tracks]
    if not plugins or not _unchanged(described.footprint):
        return False
    code = plugins[0].code
    try:
        return all(
            (read_source(Path(source.path)).text if source.text or os.path.exists(source.path) else "")
            == source.text
            for source in (code.main, *code.modules.values())
        )
    except InputError:
        return False


def _unchanged(footprint: Footprint) -> bool:
    settings = environment.settings(footprint.variables, os.environ, environment.ignored_names())
    return environment.fingerprints(settings) == footprint.fingerprints and all(
        stamp(path) == known for path, known in footprint.stamps.items()
    )


@cache
def _own_code() -> str:
    """Descriptions made by another version of raybench are not reused."""
    plugins = Path(__file__).parents[1] / "plugins"
    return digest([path.read_text("utf-8") for path in sorted(plugins.glob("*.py"))])
