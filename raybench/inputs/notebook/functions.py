"""A live function's syntax tree, and the values that it reads from outside."""

import ast
import copy
import dis
import linecache
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from raybench.errors import InputError


def definition(function: FunctionType) -> ast.FunctionDef:
    """A fresh copy, with no annotations. A lambda becomes a `def`."""
    code = function.__code__
    tree = _parsed("".join(linecache.getlines(code.co_filename, function.__globals__)))
    found = [node for node in ast.walk(tree) if _defines(node, code)]
    if not found:
        raise InputError(
            f"The source of {function.__qualname__} cannot be found in {code.co_filename}.",
            "Define it in a file, or in a notebook cell with no %% magic. The plain prompt keeps no source.",
        )
    node: Any = copy.deepcopy(found[-1])
    if isinstance(node, ast.Lambda):
        lambda_, node = node, ast.parse("def anonymous(): pass").body[0]
        node.args, node.body = lambda_.args, [ast.Return(lambda_.body)]
    node.returns = None
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return node


def outside_values(function: FunctionType) -> dict[str, Any]:
    """What the globals and closure variables that it names hold now."""
    scope = function.__globals__
    values = {name: scope[name] for name in _global_names(function.__code__) if name in scope}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def set_defaults(node: ast.FunctionDef, function: FunctionType, expression: Callable[[Any], str]) -> None:
    """To the values that they had when it was defined, which their names may no longer hold."""
    keywords = function.__kwdefaults__ or {}
    node.args.defaults = [_expression(expression(value)) for value in function.__defaults__ or ()]
    node.args.kw_defaults = [
        _expression(expression(keywords[a.arg])) if a.arg in keywords else None for a in node.args.kwonlyargs
    ]


def rename(tree: ast.AST, names: Mapping[str, str]) -> None:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
        elif isinstance(node, ast.arg):
            node.arg = names.get(node.arg, node.arg)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            node.names = [names.get(name, name) for name in node.names]


def lift(node: ast.FunctionDef, function: FunctionType, *, in_its_class: bool) -> None:
    """Make a nested function work at the top of a module, where its closure's variables are globals."""
    free = set(function.__code__.co_freevars)
    parameters = [*node.args.posonlyargs, *node.args.args]
    for inner in ast.walk(node):
        match inner:
            case ast.Call(func=ast.Name(id="super"), args=[]) if not in_its_class and parameters:
                inner.args = [ast.Name("__class__"), ast.Name(parameters[0].arg)]
            case ast.FunctionDef(body=body):
                body[:] = [part for statement in body for part in _as_globals(statement, free)]


def dotted_names(tree: ast.AST) -> Iterator[tuple[str, str]]:
    """`a` and `b.c` for each `a.b.c`."""
    for node in ast.walk(tree):
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if attributes and isinstance(node, ast.Name):
            yield node.id, ".".join(attributes)


def _as_globals(statement: ast.stmt, free: set[str]) -> list[ast.stmt]:
    if not isinstance(statement, ast.Nonlocal):
        return [statement]
    return [ast.Global([name]) if name in free else ast.Nonlocal([name]) for name in statement.names]


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


@lru_cache(maxsize=8)
def _parsed(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:
        return ast.parse("")


def _defines(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        return (node.name, first_line) == (code.co_name, code.co_firstlineno)
    if not isinstance(node, ast.Lambda) or (code.co_name, code.co_firstlineno) != ("<lambda>", node.lineno):
        return False
    # A line may hold several lambdas. This one's body holds the position of every instruction.
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
    return all(
        start <= (at.lineno, at.col_offset) and (at.end_lineno, at.end_col_offset) <= end
        for instruction in dis.get_instructions(code)
        if (at := instruction.positions) and at.end_col_offset and instruction.opname != "RETURN_VALUE"
    )


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)
