"""Finds the file and the line of users' code that an error is about."""

import ast
import re
from functools import cache
from pathlib import Path

from raybench.builtin_files import PACKAGE, is_engine
from raybench.errors import Fault
from raybench.plugins.description import Arm, Source
from raybench.plugins.source import is_local, parse

_FRAME = re.compile(r'^[ |]*File "([^<].*)", line (\d+)( in )?', re.MULTILINE)
"""The last group tells a stack of `faulthandler`, which has the innermost call first."""


@cache
def is_users(filename: str) -> bool:
    """Return whether a file holds a track, an idea or a module of theirs. The built-in ones count."""
    path = Path(filename).resolve()
    if path.is_relative_to(PACKAGE):
        return not is_engine(path)
    return not filename.startswith("<") and is_local(path)


def locate(kind: str, detail: str, known: Fault | None, arm: Arm | str) -> Fault:
    """Complete what is `known` of an arm's failure from its kind and its traceback.

    A script's traceback is left alone, since it names the files of a copy that is gone.
    """
    code, file, line = known or Fault()
    if not file and not (isinstance(arm, Arm) and arm.is_script):
        file, line = innermost_own_line(detail)
    return Fault(code or kind, file, line)


def innermost_own_line(traceback: str) -> tuple[str | None, int | None]:
    """Return the file and the line of the innermost call in users' code that a printed traceback shows."""
    frames = [frame for frame in _FRAME.findall(traceback) if is_users(frame[0])]
    if not frames:
        return None, None
    file, line, _ = frames[0 if frames[0][2] else -1]
    return file, int(line)


def definition_line(source: Source, name: str, member: str = "", *, or_class: bool = True) -> int | None:
    """Return the line that defines a member of a class, or of a base of it in the same file.

    If there is none, `or_class` gives the line of the class or the function itself.
    """
    kinds = ast.ClassDef, ast.FunctionDef
    defined = {node.name: node for node in parse(source).body if isinstance(node, kinds)}
    owners = [defined.pop(name)] if name in defined else []
    for owner in owners:
        if lines := [node.lineno for node in owner.body if member in _bound_by(node)]:
            return lines[-1]
        owners += [
            defined.pop(base) for base in map(ast.unparse, getattr(owner, "bases", ())) if base in defined
        ]
    return owners[0].lineno if owners and or_class else None


def _bound_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
        return {statement.name}
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, ast.Store)}
