"""Gives knobs to the top-level constants of a Python script, by rewriting them in a run's copy of it."""

import ast
import importlib.util
import io
import tokenize
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

KNOB_WORDS = {"true": True, "false": False, "none": None, "null": None}


def constants_in(source: bytes) -> dict[str, list[ast.expr]]:
    """Return the values that the script assigns to each name at its top level.

    A later value that is computed from the name itself is left out, since it follows the first.
    """
    found: dict[str, list[ast.expr]] = {}
    for name, value in _assignments(source):
        uses_itself = any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(value))
        if not (uses_itself and name in found):
            found.setdefault(name, []).append(value)
    return found


def numbers_in(source: bytes) -> dict[str, float]:
    """Return the top-level constants that are assigned once, to a number that is written out."""
    return {
        name: value.value
        for name, (value, *later) in constants_in(source).items()
        if not later and isinstance(value, ast.Constant) and isinstance(value.value, int | float)
    }


def _assignments(source: bytes) -> Iterator[tuple[str, ast.expr]]:
    with suppress(SyntaxError, ValueError):
        for statement in ast.parse(source).body:
            match statement:
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=value)
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                ):
                    yield name, value
                case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
                    for target, value in zip(names, values, strict=False):
                        if isinstance(target, ast.Name):
                            yield target.id, value


def setting_value(text: str, old: ast.expr) -> Any:
    """Return what a setting's text means for a constant. One that was a string stays a string."""
    if isinstance(old, ast.Constant) and isinstance(old.value, str):
        return text
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return KNOB_WORDS.get(text.lower(), text)


def with_constants(source: bytes, knobs: Mapping[str, Any], settings: Mapping[str, str]) -> bytes:
    """Return the script with those constants replaced. Every line keeps its number."""
    old = constants_in(source)
    values = {**{name: setting_value(text, old[name][0]) for name, text in settings.items()}, **knobs}
    lines = importlib.util.decode_source(source).encode().split(b"\n")
    places = [(name, node) for name in values for node in old[name]]
    for name, node in sorted(places, key=lambda place: (place[1].lineno, place[1].col_offset), reverse=True):
        first, last = node.lineno - 1, (node.end_lineno or 0) - 1
        literal = (
            ascii(values[name]) if first == last else "(" + ascii(values[name]) + "\n" * (last - first) + ")"
        )
        joined = lines[first][: node.col_offset] + literal.encode() + lines[last][node.end_col_offset :]
        lines[first : last + 1] = joined.split(b"\n")
    return b"\n".join(lines).decode().encode(tokenize.detect_encoding(io.BytesIO(source).readline)[0])
