"""Jitter rounds a program's arithmetic at random, to measure how much a result depends on rounding.

This is Monte Carlo arithmetic. Each inexact result is multiplied by 1 or by one of its two neighbours.
"""

import numpy as np
import torch
from torch import Tensor

from raybench.lanes.compile.compiler import NOISE_BYTES
from raybench.lanes.ir import FIXED, Instruction, Routine, View
from raybench.lanes.kernels.interpreter import Interpreter

INEXACT = {
    *("sum", "dot", "matmul", "fma", "lerp", "blend", "lerp_square", "div_root"),
    *("exp", "expm1", "log", "log1p", "pow", "sin", "cos", "tanh", "sigmoid", "erf"),
    *("gelu", "gelu_backward", "sigmoid_backward", "tanh_backward"),
}
"""The primitives that two correct libraries may round differently."""
FACTORS = NOISE_BYTES // 12
SHIFTS = 64
BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


class Jitter:
    """A second interpreter on the memory of a first, whose rounding changes with each call of `draw`."""

    def __init__(self, plain: Interpreter) -> None:
        program = plain.program
        self._tables = {
            dtype: View(FIXED, program.noise_at + skipped, (FACTORS,), (1,), dtype)
            for dtype, skipped in ((torch.float64, 0), (torch.float32, 8 * FACTORS))
        }
        self._factors = [plain.tensor(view, 0, 0) for view in self._tables.values()]
        self._random = np.random.default_rng(0)
        self.interpreter = plain.with_routines([self._jittered(routine) for routine in program.routines])

    def _jittered(self, routine: Routine) -> Routine:
        steps: Routine = []
        for step in routine:
            steps.append(step)
            if isinstance(step, Instruction) and step.name in INEXACT:
                steps.append(Instruction("mul", step.out, (step.out, self._noise(step.out, len(steps)))))
        return steps

    def _noise(self, out: View, shift: int) -> View:
        """Return overlapping windows on a table of factors. An axis too long for it shares one factor."""
        room, strides = FACTORS - SHIFTS, []
        for size in out.shape:
            strides.append(int(size <= room))
            room -= size * strides[-1]
        table = self._tables[out.dtype]
        offset = table.offset + shift % SHIFTS * out.dtype.itemsize
        return View(FIXED, offset, out.shape, tuple(strides), out.dtype)

    def draw(self, state: list[Tensor], units: int) -> None:
        """Choose another rounding, and move each number of `state` by up to `units` in its last place."""
        for factors in self._factors:
            steps = torch.from_numpy(self._random.integers(-1, 2, FACTORS))
            factors.copy_(1 + steps.double() * torch.finfo(factors.dtype).eps)
        moves = self._random.integers(-units, units + 1, 256)
        # The move follows from the last byte, so equal numbers stay equal, and round ones stay as they are.
        moves[0] = 0
        for tensor in state:
            if tensor.dtype in BITS:
                bits = tensor.view(BITS[tensor.dtype])
                last = bits & 255
                moved = (last + torch.from_numpy(moves).to(bits)[last]).clamp(0, 255)
                bits += moved - last
