"""Records a function of tensors and replays it on other inputs, with no training loop around it."""

from types import SimpleNamespace

import numpy as np
import torch

from raybench.lanes.compiler import compile_program
from raybench.lanes.ledger import Ledger, tensor_at
from raybench.lanes.machine import Lane
from raybench.lanes.packs import replay
from raybench.lanes.patches import patched
from raybench.lanes.recorder import Recorder
from raybench.lanes.views import Operation

CPU = torch.device("cpu")


def replayed(kernel, function, recorded_on, replayed_on):
    """The results for `replayed_on`, and the names of the operations that torch had to run."""
    recorder = Recorder({("input", k): tensor for k, tensor in enumerate(recorded_on)}, CPU)
    with patched(recorder), recorder:
        results = function(*(recorder.input(("input", k)) for k in range(len(recorded_on))))
        kept = [recorder.keep(result.detach(), result.dtype) for result in results]
    recorder.cut()
    program = compile_program(recorder.recording, recorder.formulas, Ledger(), frozenset(), frozenset())
    given = {("input", k): tensor for k, tensor in enumerate(replayed_on)}
    lane = Lane(given, np.array(program.numbers), SimpleNamespace())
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
