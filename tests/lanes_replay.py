"""Records a function of tensors and replays it on other inputs, with no training loop around it."""

from types import SimpleNamespace

import numpy as np
import torch

from raybench.lanes.compile.compiler import compile_program
from raybench.lanes.compile.rules import RULES
from raybench.lanes.ir import Operation
from raybench.lanes.kernels.interpreter import Lane
from raybench.lanes.output_layout import tensor_at
from raybench.lanes.packs import replay
from raybench.lanes.trace.patches import patched
from raybench.lanes.trace.recorder import Recorder

CPU = torch.device("cpu")


def compiled(function, recorded_on):
    """The program of a function, and the places of its results."""
    recorder = Recorder({("input", k): tensor for k, tensor in enumerate(recorded_on)}, CPU, RULES)
    with patched(recorder), recorder:
        results = function(*(recorder.input(("input", k)) for k in range(len(recorded_on))))
        kept = [recorder.keep(result.detach(), result.dtype) for result in results]
    recorder.cut()
    return compile_program(recorder.recording), kept


def replayed(kernel, function, recorded_on, replayed_on):
    """The results for `replayed_on`, and the names of the operations that torch had to run."""
    program, kept = compiled(function, recorded_on)
    inputs = {("input", k): tensor for k, tensor in enumerate(replayed_on)}
    lane = Lane(inputs, np.array(program.numbers), SimpleNamespace())
    replay(kernel, program, [lane], frozenset(), CPU, lambda: None)
    if lane.error:
        raise lane.error
    left = {step.name for step in program.routines[0] if isinstance(step, Operation)}
    return [tensor_at(lane.kept, where) for where in kept], left


def with_gradients(function):
    """Also returns the gradients of a weighted sum of the result."""

    def both(*inputs):
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        result = function(*inputs)
        if not result.requires_grad:
            return [result]
        weights = torch.arange(result.numel(), dtype=result.dtype).cos().view(result.shape)
        slopes = torch.autograd.grad(
            result, [x for x in inputs if x.requires_grad], weights, allow_unused=True
        )
        return [result, *(slope for slope in slopes if slope is not None)]

    return both
