"""Formulas say how a run's Python numbers follow from its inputs, and guards what they must equal."""

import operator
from array import array
from collections.abc import Callable
from typing import Any

from raybench.lanes.refusal import users_line
from raybench.lanes.run_inputs import InputKey, RunInputs

MOST_REMEMBERED = 4096
"""A formula that repeats one of about this many earlier ones shares its position."""


def _real_power(base: Any, exponent: Any) -> Any:
    if isinstance(power := base**exponent, complex):
        raise ArithmeticError
    return power


def _function(name: str) -> Callable[..., Any]:
    return _real_power if name == "pow" else getattr(operator, name)


class Formulas:
    """The arithmetic that Python did on a run's inputs, and the guards on its results.

    A *guard* is a value that Python acted on, such as the outcome of `knob > 0`. Another run may replay the
    recording only if the same formula gives it the same value.
    """

    def __init__(self) -> None:
        self._recent: dict[tuple[Any, ...], int] = {}
        self._constants: list[Any] = []
        """An entry for each formula, which is None unless the formula is a constant."""
        self._inputs: list[tuple[int, InputKey]] = []
        self._functions: list[Callable[..., Any]] = []
        self._operands = array("q")
        """For each function, the positions of its result and its two operands, or -1 for the second."""
        self.guards: dict[int, tuple[Any, str]] = {}
        """By formula, the value that it must have and the line that saw it."""

    def add(self, *formula: Any) -> int:
        """Add a formula if it is new, and return its position.

        A formula is ("input", key), ("constant", value, its repr), or an operator's name followed by the
        positions of earlier formulas.
        """
        if (position := self._recent.get(formula)) is not None:
            return position
        if len(self._recent) >= MOST_REMEMBERED:
            self._recent.clear()
        position = self._recent[formula] = len(self._constants)
        kind, first = formula[:2]
        self._constants.append(first if kind == "constant" else None)
        if kind == "input":
            self._inputs.append((position, first))
        elif kind != "constant":
            self._functions.append(_function(kind))
            self._operands.extend((position, first, formula[2] if len(formula) > 2 else -1))
        return position

    def guard(self, formula: int, value: Any) -> Any:
        if formula not in self.guards:
            self.guards[formula] = (value, users_line())
        return value

    def finish(self) -> None:
        """Drop what only `add` needs."""
        self._recent.clear()

    def evaluate(self, inputs: RunInputs) -> list[Any] | str:
        """Return every formula's value for a run, or the line of a guard that the run fails."""
        values = self._constants.copy()
        for position, key in self._inputs:
            values[position] = inputs[key]
            # A later input may exist only in runs that pass this guard.
            if position in self.guards and self.guards[position][0] != values[position]:
                return self.guards[position][1]
        operands = iter(self._operands)
        try:
            for function, position, a, b in zip(self._functions, operands, operands, operands, strict=True):
                values[position] = function(values[a]) if b < 0 else function(values[a], values[b])
        except ArithmeticError:
            return users_line()
        return next((line for k, (value, line) in self.guards.items() if value != values[k]), values)
