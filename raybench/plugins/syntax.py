"""Syntax trees as text that is the same on every version of Python."""

import ast
from typing import Any

ADDED_SINCE_3_11 = frozenset({"type_params", "default_value"})


def dump(node: Any) -> str:
    """Return what `ast.dump` gives on Python 3.11, where the first ids were hashed."""
    if isinstance(node, list):
        return f"[{', '.join(map(dump, node))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = dict(ast.iter_fields(node))
    if isinstance(node, ast.JoinedStr):
        fields["values"] = _merged_literals(node.values)
    shown = (f"{name}={dump(value)}" for name, value in fields.items() if not _is_omitted(node, name, value))
    return f"{type(node).__name__}({', '.join(shown)})"


def _is_omitted(node: ast.AST, name: str, value: Any) -> bool:
    if name in ADDED_SINCE_3_11:
        return not value
    # The class has a default of None for each of its optional fields.
    return value is None and getattr(type(node), name, ...) is None


def _merged_literals(parts: list[ast.expr]) -> list[ast.expr]:
    """Join the literal parts of an f-string, which the parser of Python 3.12 may split or leave empty."""
    merged: list[ast.expr] = []
    for part in parts:
        match merged[-1:], part:
            case _, ast.Constant(value=""):
                pass
            case [ast.Constant(value=str(before), kind=kind)], ast.Constant(value=str(text)):
                merged[-1] = ast.Constant(before + text, kind)
            case _:
                merged.append(part)
    return merged
