"""Copying a backward pass from an earlier step must give the very program that making it does."""

from contextlib import suppress

import pytest
import torch
from lanes_corpus import GETS_LANES, Kind, PredictorThatUndoes
from lanes_tracks import Cnn, Gru, Mlp, Transformer
from torch.utils.checkpoint import checkpoint

from raybench import lanes
from raybench.jobs import RunSpec
from raybench.lanes.compile.compiler import compile_program
from raybench.lanes.compile.rules import RULES
from raybench.lanes.packs import stages_of
from raybench.lanes.run_inputs import RunInputs
from raybench.lanes.trace import backward
from raybench.lanes.trace.tracing import trace
from raybench.training.factory import RunFactory

CONFIG = {"lr": 0.01, "weight_decay": 0.01, "knob": 0.9, "epochs": 4, "batch_size": 10}
STEPS, LATE = 16, 9
CHANGES = []


def program_of(idea, may_repeat=True):
    factory = RunFactory(idea.on, idea)
    inputs = RunInputs(RunSpec("", CONFIG, 0), factory.seed_data(0))
    stages = stages_of(score_test=True, curve=True)
    program = compile_program(trace(factory, inputs, stages, RULES, lambda: None, may_repeat=may_repeat))
    numbers, guards = program.numbers.tobytes(), program.formulas.guards
    return program.routines, program.calls, program.constants, numbers, guards, program.outputs


@pytest.fixture(scope="module", autouse=True)
def first_optimizer_made():
    """On torch 2.8 that imports code which multiplies matrices, and a recording would count it."""
    program_of(Kind)


@pytest.fixture
def repeats(monkeypatch):
    made, repeat = [], backward.RepeatingEngine._repeat
    monkeypatch.setattr(backward.RepeatingEngine, "_repeat", lambda *args: made.append(1) or repeat(*args))
    return made


def change(idea):
    CHANGES.append(idea)
    return idea


class Penalised(Kind):
    """Each subclass changes the backward pass at a late step, and keeps the forward operations."""

    def loss(self, run, batch):
        self.late = run.step == LATE
        return super().loss(run, batch) + self.penalty(run, run.model[2].weight, run.model[0].weight)


@change
class Detaches(Penalised):
    def penalty(self, run, weight, other):
        return (weight * (weight.detach() if self.late else weight)).sum()


@change
class DetachesTheOtherFactor(Penalised):
    def penalty(self, run, weight, other):
        one, two = weight.sum(), other.sum()
        return one.detach() * two if self.late else one * two.detach()


@change
class TakesAnotherRow(Penalised):
    def penalty(self, run, weight, other):
        return weight[int(self.late)].square().sum()


@change
class ScalesByAnotherNumber(Penalised):
    def penalty(self, run, weight, other):
        return weight.sum() * (0.2 if self.late else 0.1)


@change
class ScalesByAnotherConstant(Penalised):
    def penalty(self, run, weight, other):
        return weight.sum() * torch.tensor(0.2 if self.late else 0.1)


@change
class ScalesAConstantLeaf(Penalised):
    def penalty(self, run, weight, other):
        if self.late or not run.step:
            self.factor = torch.tensor(2.0 + run.step)
        zero = torch.zeros((), requires_grad=True)
        self.zero = zero
        return (zero * self.factor) * weight.sum()

    def gradients(self, run):
        run.model[0].bias.grad += self.zero.grad


@change
class HooksATensor(Penalised):
    def penalty(self, run, weight, other):
        total = weight.sum()
        if self.late:
            total.register_hook(lambda slope: -slope)
        return total


@change
class HooksANode(Penalised):
    def penalty(self, run, weight, other):
        total = weight.sum()
        if self.late:
            total.grad_fn.register_prehook(lambda slopes: (-slopes[0],))
        return total


@change
class HooksAWeight(Penalised):
    def penalty(self, run, weight, other):
        if self.late:
            weight.register_post_accumulate_grad_hook(self.negate)
        return weight.sum()

    def negate(self, weight):
        weight.grad.neg_()


@change
class RetainsAGradient(Penalised):
    def penalty(self, run, weight, other):
        self.total = weight.sum()
        if self.late:
            self.total.retain_grad()
        return self.total.square()

    def gradients(self, run):
        if self.late:
            run.model[0].bias.grad += self.total.grad


@change
class UnpacksAnotherTensor(Penalised):
    def penalty(self, run, weight, other):
        if not self.late:
            return weight.square().sum()
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: 2 * saved):
            return weight.square().sum()


@change
class SwapsSavedData(Penalised):
    def penalty(self, run, weight, other):
        doubled, tripled = 2 * weight, 3 * weight.detach()
        total = doubled.square().sum()
        if self.late:
            doubled.data = tripled
        return total


@change
class OverwritesASavedConstant(Penalised):
    def penalty(self, run, weight, other):
        factor = torch.ones(())
        total = weight.sum() * factor
        factor.data.mul_(2 if self.late else 1)
        return total


@change
class FreezesAfterTheForwardPass(Penalised):
    def penalty(self, run, weight, other):
        other.requires_grad_(not self.late)
        return weight.sum()


@change
class CountsInItsOwnBackward(Penalised):
    def penalty(self, run, weight, other):
        class Scaled(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            backward = staticmethod(lambda ctx, slope: slope * run.step)

        return Scaled.apply(weight.sum())


@change
class Recomputes(Penalised):
    def penalty(self, run, weight, other):
        return checkpoint(lambda x: (x * run.step).sin().sum(), weight, use_reentrant=True)


@change
class KeepsTheGradients(Kind):
    def step(self, run, backward):
        backward(accumulate=run.step == LATE)
        run.optimizer.step()


@change
class GivesAnotherSlope(Kind):
    def step(self, run, backward):
        run.model.zero_grad()
        self.loss(run, run.batch).backward(torch.tensor(2.0 if run.step == LATE else 1.0))
        run.optimizer.step()


@change
class StartsFromAnotherLoss(Kind):
    def step(self, run, backward):
        run.model.zero_grad()
        both = torch.stack([self.loss(run, run.batch), run.model[0].weight.square().sum()])
        both[int(run.step == LATE)].backward()
        run.optimizer.step()


@change
class ReadsAnotherElementOfAConstant(Penalised):
    def penalty(self, run, weight, other):
        self.gates = torch.ones(2, requires_grad=True)
        return self.gates[int(self.late)] * weight.sum()

    def gradients(self, run):
        run.model[0].bias.grad[:2] += self.gates.grad


@change
class OverwritesASavedMask(Penalised):
    def penalty(self, run, weight, other):
        mask = torch.ones(12, dtype=torch.bool)
        total = (weight * mask).sum()
        mask.data[int(self.late)] = False
        return total


@change
class ChangesAViewInItsOwnFunction(Penalised):
    def penalty(self, run, weight, other):
        class Marked(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: ctx.mark_dirty(x) or x.mul_(2))
            backward = staticmethod(lambda ctx, slope: slope * run.step)

        copy = weight.clone()
        Marked.apply(copy[:2])
        return copy.sum()


@change
class FactorisesTheChangeInTheGradient(Kind):
    """Gradients that were copied from an earlier step would make the factorisation fail."""

    last = 0.0

    def gradients(self, run):
        size = run.model[2].weight.grad.norm()
        run.log("root", torch.linalg.cholesky((size - self.last).square().view(1, 1)))
        self.last = size


@change
class ReadsAValueLate(Kind):
    def gradients(self, run):
        if run.step == LATE:
            run.log("signs", int((run.model[2].weight.grad > 0).sum()))


@change
class ReadsAValueAndHidesTheError(Kind):
    def gradients(self, run):
        try:
            run.log("signs", int((run.model[2].weight.grad > 0).sum()) if run.step == LATE else 0)
        except Exception:
            return


@change
class DividesByTheChangeInTheGradient(Kind):
    """Gradients that were copied from an earlier step would make Python divide by zero."""

    last = 0.0

    def gradients(self, run):
        size = run.model[2].weight.grad.norm().item()
        with suppress(ZeroDivisionError):
            run.log("inverse", 1 / (size - self.last))
        self.last = size


# Its deep copies leave uninitialised bytes among the constants, so no two of its programs are equal.
CORPUS = [idea for idea in GETS_LANES if idea is not PredictorThatUndoes]


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("idea", [*CHANGES, *CORPUS], ids=lambda idea: idea.__name__)
def test_the_program_is_that_of_making_every_pass(idea):
    assert program_of(idea) == program_of(idea, may_repeat=False)


@pytest.mark.parametrize("track", [Mlp, Cnn, Gru, Transformer])
def test_a_plain_run_makes_only_its_first_passes(track, repeats):
    program_of(type("Plain", (Kind,), {"on": track}))
    assert len(repeats) >= STEPS - 2


def test_passes_are_copied_again_after_one_that_differs(repeats):
    program_of(Detaches)
    assert len(repeats) == STEPS - 2


def test_only_a_recording_that_is_checked_has_copied_passes(repeats):
    factory, configs = RunFactory(Mlp), [CONFIG, {**CONFIG, "batch_size": 20}]
    assert len(lanes.record_paths(factory, configs, lambda: None)) == 2
    lanes.train_pack(
        factory, "batched", [RunSpec("", CONFIG, 0)], score_test=True, curve=False, tick=lambda: None
    )
    assert len(repeats) == STEPS - 1
