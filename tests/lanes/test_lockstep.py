"""The parity check on runs in which rounding grows until two correct implementations differ as seeds do."""

import pytest
import torch
from lanes_corpus import Kind
from lanes_tracks import Mlp

from raybench import lanes
from raybench.jobs import RunSpec
from raybench.lanes.kernels import batched
from raybench.lanes.parity import REPLAYED_SEED, check_parity, difference, in_float64
from raybench.training.factory import RunFactory
from raybench.training.reference import train_run

CONFIG = {"lr": 0.01, "weight_decay": 0.0, "epochs": 30}


class Chaotic(Kind):
    """The targets follow the logistic map, which doubles an error at each step."""

    def loss(self, run, batch):
        self.x = 4 * self.x * (1 - self.x) if run.step else batch.x.exp().mean().sigmoid()
        self.x = self.x.log1p().expm1().mul(0.9999).tanh().atanh()
        return super().loss(run, batch._replace(y=batch.y + self.x))


def is_late(run):
    return run.step >= 70


def test_chaos_alone_is_no_fault(kernel):
    factory, spec = RunFactory(Mlp, Chaotic), RunSpec("", CONFIG, REPLAYED_SEED)
    assert check_parity(factory, kernel, [CONFIG], lambda: None)
    if kernel == "native":  # The other kernel may round exactly as the reference loop does.
        with in_float64(factory) as exact:
            (result,) = lanes.train_pack(
                exact, kernel, [spec], score_test=True, curve=False, tick=lambda: None
            )
            assert difference(result, train_run(exact, spec, score_test=True), 1e-4, 0.02)


class WrongLossOnce(Chaotic):
    def loss(self, run, batch):
        odd = run.generator.initial_seed() % 97 / 97
        return super().loss(run, batch) + 0.01 * odd * (run.step == run.steps - 11)


class SlightlyWrongRateLate(Chaotic):
    def lr_scale(self, run, progress):
        return 1 + 0.01 * is_late(run) * (run.generator.initial_seed() % 97) / 97


class WrongLogLate(Chaotic):
    def gradients(self, run):
        run.log("figure", run.batch.x.sum() + is_late(run) * run.generator.initial_seed() % 97)


class WrongPredictor(Chaotic):
    def predictor(self, run):
        run.model[4].bias.data += 0.1 * (run.epoch > 1) * (run.generator.initial_seed() % 97) / 97
        return run.model


class StopsByTheSeed(Chaotic):
    def gradients(self, run):
        if run.step == 30 + run.generator.initial_seed() % 47:
            run.stop()


@pytest.mark.parametrize(
    ("idea", "what"),
    [
        (WrongLossOnce, "loss by step 81"),
        (SlightlyWrongRateLate, "by step 72"),
        (WrongLogLate, "log of figure by step 72"),
        (WrongPredictor, "val_metric"),
        (StopsByTheSeed, "number of steps"),
    ],
)
def test_a_small_late_fault_is_found_amid_chaos(idea, what):
    reason = lanes.qualify(RunFactory(Mlp, idea), [CONFIG]).reason
    assert f"{what} in lanes than in the reference loop" in reason


def test_a_primitive_that_is_slightly_wrong_and_used_only_late_is_found(monkeypatch):
    class Late(Chaotic):
        def gradients(self, run):
            if is_late(run):
                run.model[2].weight.grad.sin_()

    monkeypatch.setitem(batched.PRIMITIVES, "sin", lambda a, out: torch.mul(a.sin(), 1.002, out=out))
    with pytest.raises(lanes.Refused, match=r"gave another .* by step 7\d"):
        check_parity(RunFactory(Mlp, Late), "batched", [CONFIG], lambda: None)


def test_the_reference_loop_stops_at_the_first_stretch_that_differs():
    steps = []

    class WrongEarly(Kind):
        def loss(self, run, batch):
            steps.append((run.generator.initial_seed(), run.step))
            return super().loss(run, batch) + (run.step == 4) * steps[-1][0] % 97

    assert "loss by step 6" in lanes.qualify(RunFactory(Mlp, WrongEarly), [CONFIG]).reason
    assert steps[-1][1] == 5


def test_a_step_that_hangs_on_rounding_is_excused_and_a_fault_beside_it_is_not(kernel):
    class SignOfRounding(Kind):
        """Each row of a softmax sums to 1, so the sign of what is left is all rounding."""

        fault = 0

        def gradients(self, run):
            first, last = run.model[0], run.model[4]
            first.bias.grad += (first.weight.detach().softmax(1).sum(1) - 1).sign()
            last.bias.grad += self.fault * (run.step == 7) * (run.generator.initial_seed() % 97)

    config = {**CONFIG, "epochs": 4}
    assert check_parity(RunFactory(Mlp, SignOfRounding), kernel, [config], lambda: None)
    with pytest.raises(lanes.Refused, match="gave another"):
        faulty = type("Faulty", (SignOfRounding,), {"fault": 0.1})
        check_parity(RunFactory(Mlp, faulty), kernel, [config], lambda: None)
