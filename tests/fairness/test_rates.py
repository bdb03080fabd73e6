"""The loop steps at the rates that the same code would give in plain PyTorch."""

import pytest
import torch
from fairness.kit import CONFIG, in_lanes, scores, trained
from lanes_tracks import Mlp
from torch.optim import lr_scheduler

import raybench as rb
from raybench.training.factory import RunFactory

STEPS = 12


class Constant(Mlp):
    def lr_scale(self, progress):
        return 1.0


def each_step(act):
    return lambda optimizer: lambda: act(optimizer)


def shrink(optimizer):
    optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] * 0.9


def plateau(optimizer):
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=2)
    return lambda: scheduler.step(1.0)


ADJUSTERS = {
    "by hand": each_step(shrink),
    "on a plateau": plateau,
    "in stages": lambda optimizer: lr_scheduler.StepLR(optimizer, 4, 0.5).step,
    "in one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, STEPS + 1).step,
}


def adjusting(adjuster):
    class Adjusts(rb.Intervention):
        def optimizer(self, run, model):
            optimizer = super().optimizer(run, model)
            self.adjust = adjuster(optimizer)
            return optimizer

        def step(self, run, backward):
            run.log("rate", run.optimizer.param_groups[0]["lr"])
            super().step(run, backward)
            self.adjust()

    return Adjusts


def plain_rates(adjuster, cosine):
    optimizer, rates = torch.optim.Adam([torch.zeros(1, requires_grad=True)], **CONFIG), []
    adjust = adjuster(optimizer)
    schedule = lr_scheduler.CosineAnnealingLR(optimizer, STEPS).step if cosine else lambda: None
    for _ in range(STEPS):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        adjust()
        schedule()
    return rates


@pytest.mark.parametrize(
    ("how", "track"), [*((how, Constant) for how in ADJUSTERS), ("by hand", Mlp), ("on a plateau", Mlp)]
)
def test_a_rate_that_a_hook_or_a_scheduler_sets_stands(how, track):
    rates = trained(RunFactory(track, adjusting(ADJUSTERS[how]))).curves["rate"][1]
    assert rates == pytest.approx(plain_rates(ADJUSTERS[how], cosine=track is Mlp))


def test_and_in_lanes():
    factory = RunFactory(Mlp, adjusting(ADJUSTERS["by hand"]))
    result = in_lanes(factory)
    assert result.curves["rate"][1] == pytest.approx(plain_rates(ADJUSTERS["by hand"], cosine=True))
    assert scores(result) == pytest.approx(scores(trained(factory)), rel=1e-4)


@pytest.mark.parametrize("given", [lambda run: run.hp.lr, lambda run: run.optimizer.param_groups[0]["lr"]])
def test_a_group_that_is_added_later_follows_the_schedule(given):
    class Thaws(rb.Intervention):
        def optimizer(self, run, model):
            return super().optimizer(run, model[-1])

        def step(self, run, backward):
            for name, group in zip("ab", run.optimizer.param_groups, strict=False):
                run.log(name, group["lr"])
            super().step(run, backward)
            if run.step == 5:
                run.optimizer.add_param_group({"params": run.model[0].parameters(), "lr": given(run)})

    curves = trained(RunFactory(Mlp, Thaws)).curves
    assert curves["b"][1] == pytest.approx(curves["a"][1][6:])


def test_a_schedule_may_pass_through_zero():
    class FromZero(adjusting(ADJUSTERS["by hand"])):
        def lr_scale(self, run, progress):
            return float(run.step % 2)

    rates = trained(RunFactory(Constant, FromZero)).curves["rate"][1]
    assert rates[:4] == pytest.approx([0, 0.03, 0, 0.027])
