"""Formulas say how a run's Python numbers follow from its inputs, and guards what they must equal."""

import operator
from typing import Any

from raybench.lanes.refusal import users_line
from raybench.lanes.run_inputs import RunInputs


class Formulas:
    """The arithmetic that Python did on a run's inputs, and the guards on its results.

    A *guard* is a value that Python acted on, such as the outcome of `knob > 0`. Another run may replay the
    recording only if the same formula gives it the same value.
    """

    def __init__(self) -> None:
        self._positions: dict[tuple[Any, ...], int] = {}
        self.guards: dict[int, tuple[Any, str]] = {}
        """By formula, the value that it must have and the line that saw it."""

    def add(self, *formula: Any) -> int:
        """Add a formula if it is new, and return its position.

        A formula is ("input", key), ("constant", value, its repr), or an operator's name followed by the
        positions of earlier formulas.
        """
        return self._positions.setdefault(formula, len(self._positions))

    def guard(self, formula: int, value: Any) -> Any:
        if formula not in self.guards:
            self.guards[formula] = (value, users_line())
        return value

    def evaluate(self, inputs: RunInputs) -> list[Any] | str:
        """Return every formula's value for a run, or the line of the first guard that the run fails."""
        values: list[Any] = []
        for position, (kind, *operands) in enumerate(self._positions):
            try:
                if kind == "constant":
                    value = operands[0]
                elif kind == "input":
                    value = inputs[operands[0]]
                else:
                    value = getattr(operator, kind)(*[values[operand] for operand in operands])
            except ArithmeticError:
                return users_line()
            if position in self.guards and self.guards[position][0] != value:
                return self.guards[position][1]
            if isinstance(value, complex):
                return users_line()
            values.append(value)
        return values
