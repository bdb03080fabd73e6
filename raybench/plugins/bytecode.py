"""Reads from a function's bytecode which names and attributes it uses."""

import dis
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from types import CodeType


@cache
def names_in(code: CodeType) -> tuple[str, ...]:
    """Return the names of the globals and attributes that a function and its inner functions use."""
    return tuple(dict.fromkeys(name for inner in nested_code(code) for name in inner.co_names))


@cache
def attribute_loads(code: CodeType) -> frozenset[tuple[str, str]]:
    """Return each `owner.attribute` that is read. Any other use of `self` has an empty attribute."""
    return frozenset(_attribute_loads(code))


def _attribute_loads(code: CodeType) -> Iterator[tuple[str, str]]:
    for inner in nested_code(code):
        owner = ""
        for step in dis.get_instructions(inner):
            if step.opname == "EXTENDED_ARG":
                continue
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                yield owner, step.argval
            elif owner == "self" and step.opname != "STORE_ATTR":
                yield owner, ""
            # Newer Pythons load two variables with one instruction.
            loaded = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            if step.opname.startswith("LOAD_FAST") and "self" in loaded[:-1]:
                yield "self", ""
            named = "LOAD" in step.opname and step.opname not in ("LOAD_CONST", "LOAD_CLOSURE")
            owner = str(loaded[-1]) if named and loaded else ""


def assigned_to_self(code: CodeType) -> Iterator[str]:
    """Yield each attribute of `self` that a function assigns, without looking into its inner functions."""
    for before, step in pairwise(dis.get_instructions(code)):
        loaded = before.argval if isinstance(before.argval, tuple) else (before.argval,)
        if step.opname == "STORE_ATTR" and loaded[-1:] == ("self",):
            yield step.argval


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and then that of its inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)
