"""Budgets in steps, and knobs that reach the track."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import raybench as rb
from raybench import lanes
from raybench.errors import InputError
from raybench.inputs.pinning import pinned
from raybench.jobs import RunSpec
from raybench.lanes.parity import difference
from raybench.plugins.describe import describe_file
from raybench.plugins.description import BASELINE, Arm
from raybench.plugins.snapshot import loading_apart
from raybench.plugins.track_knobs import budget_in_steps, settable, task_knobs, with_attributes
from raybench.protocol.comparison import Comparison, Platform
from raybench.protocol.plan import Grids, make_plan
from raybench.training.factory import RunFactory
from raybench.training.loop import load_arm
from raybench.training.reference import train, train_run
from raybench.training.results import CURVE_POINTS


def noisy(track, x):
    return x + track.noise * torch.randn_like(x)


class Line(rb.Track):
    epochs, batch_size, width, examples, noise, unread = 3, 8, 4, 30, 0.1, 1

    def data(self, seed):
        return rb.Data(*(self._draw() for _ in range(3)))

    def _draw(self):
        x = torch.randn(self.examples, 2)
        return x, noisy(self, x.sum(1))

    def model(self):
        return nn.Sequential(nn.Linear(2, self.width), nn.Tanh(), nn.Linear(self.width, 1))

    def criterion(self, output, y):
        return (output[:, 0] - y) ** 2

    def lr_scale(self, progress):
        return 1 - progress


class InSteps(Line):
    steps = 10


def result(track, idea=rb.Intervention, curve=True, **config):
    spec = RunSpec("", {"lr": 0.03, **config}, 1)
    return train_run(RunFactory(track, idea), spec, score_test=True, curve=curve)


def test_a_budget_in_steps_of_whole_epochs_is_the_same_run():
    assert result(Line, steps=12).test_metric == result(Line).test_metric
    assert result(InSteps, epochs=3).test_metric == result(Line).test_metric


@pytest.mark.parametrize("steps", [1, 3, 10, 103])
def test_the_schedule_spans_the_steps(steps):
    factory, rates = RunFactory(InSteps), []
    run = factory.start({"lr": 1.0, "steps": steps}, 0)
    run.optimizer.register_step_pre_hook(lambda one, *_: rates.append(one.param_groups[0]["lr"]))
    meter = train(run, factory.seed_data(0))
    assert rates == pytest.approx([1 - step / steps for step in range(steps)])
    assert meter.curves["train_loss"][-1][0] == steps


def test_validation_along_the_way_changes_nothing():
    class Often(InSteps):
        validate_every = 3

    assert result(InSteps).curves["val_metric"][0] == [2, 4, 6, 8, 10]
    assert result(Often).curves["val_metric"][0] == [3, 6, 9, 10]
    assert result(Often).test_metric == result(InSteps, curve=False).test_metric


def test_an_idea_with_short_epochs_still_gets_its_steps_and_one_with_none_ends():
    class Short(rb.Intervention):
        def batches(self, run):
            yield run.train[run.order()[:8]]

    class Empty(rb.Intervention):
        def batches(self, run):
            return []

    assert [result(InSteps, idea).steps for idea in (Short, Empty)] == [10, 0]


def test_steps_that_mean_something_else_are_no_budget():
    class Iterating(rb.Intervention):
        space = {"steps": [5], "width": [9]}

    class Sequences(Line):
        epochs, steps = 3, 5

    assert result(Line, Iterating, steps=5, width=9).test_metric == result(Line).test_metric
    assert budget_in_steps(Sequences) is None and result(Sequences).steps == 12


def test_a_knob_reaches_the_model_for_one_run():
    factory = RunFactory(Line)
    widths = [factory.start({"lr": 0.1, **knobs}, 0).model[0].out_features for knobs in ({"width": 64}, {})]
    assert widths == [64, 4]


def test_the_knobs_of_the_data_are_found_through_methods_and_helpers():
    assert settable(Line) == {"examples": 30, "noise": 0.1, "width": 4}
    assert task_knobs(Line) == ("examples", "noise")
    with pytest.raises(InputError, match="was not drawn with examples=5"):
        result(Line, examples=5)


def test_a_knob_of_the_criterion_is_found_through_the_default_metric():
    class Scaled(Line):
        scale = 2

        def criterion(self, output, y):
            return self.scale * super().criterion(output, y)

        def metric(self, output, y):
            return super().metric(output, y).sqrt()

    class ScoredApart(Scaled):
        def metric(self, output, y):
            return (output[:, 0] - y).abs()

    assert "scale" in task_knobs(Scaled) and "scale" not in task_knobs(ScoredApart)


def test_a_thinned_curve_ends_with_the_final_score():
    found = result(with_attributes(Line, {"validate_every": 1}), steps=2 * CURVE_POINTS)
    steps, values = found.curves["val_metric"]
    assert len(steps) <= CURVE_POINTS and (steps[-1], values[-1]) == (2 * CURVE_POINTS, found.val_metric)


def test_lanes_agree_on_a_budget_in_steps_and_a_width():
    factory, config = RunFactory(InSteps), {"lr": 0.03, "width": 6}
    found = lanes.qualify(factory, [config])
    assert found.kernels, found.reason
    wanted = {"score_test": True, "curve": True, "tick": lambda: None}
    [got] = lanes.train_pack(factory, found.kernels[0], [RunSpec("", config, 1)], **wanted)
    assert got.parameters == 25 and difference(got, result(InSteps, width=6), 1e-4, 1e-3) is None


SIZED = """
import torch, raybench as rb
class Sized(rb.Track):
    steps, examples, width = 5, 16, 2
    def data(self, seed): return rb.Data(*[(torch.ones(self.examples, 2), torch.ones(self.examples))] * 3)
    def model(self): return torch.nn.Linear(2, self.width)
    def criterion(self, output, y): return (output[:, 0] - y) ** 2
"""


def planned(tmp_path, text=SIZED, **grids):
    (tmp_path / "sized.py").write_text(text)
    [track] = describe_file(str(tmp_path / "sized.py"))[1]
    arms = Arm(BASELINE), Arm("idea")
    return track, pinned(track, *arms, make_plan(track, *arms, Grids(**grids)))


def test_a_data_knob_makes_another_task(tmp_path):
    plain, track = planned(tmp_path, both={"examples": rb.Grid([40]), "width": rb.Grid([2, 3])})
    assert (track.name, track.pinned) == ("sized(examples=40)", {"examples": 40}) and track.id != plain.id
    with loading_apart([track.code]):
        assert len(load_arm([track.code], "cpu", track.pinned).factory.seed_data(0).train) == 40
    assert replace(plain, code=None) == replace(
        planned(tmp_path, both={"examples": rb.Grid([16])})[1], code=None
    )


@pytest.mark.parametrize(
    ("grids", "message"),
    [
        ({"both": {"examples": rb.Grid([16, 40])}}, "two tasks"),
        ({"idea": {"examples": rb.Grid([40])}}, "two tasks"),
        ({"baseline": {"steps": rb.Grid([0.5])}}, "not a count"),
    ],
)
def test_arms_on_different_data_are_refused(tmp_path, grids, message):
    with pytest.raises(InputError, match=message):
        planned(tmp_path, **grids)


def test_a_runs_id_says_whether_a_knob_reached_the_track(tmp_path):
    track, _ = planned(tmp_path)

    def arm_and_run(space):
        (tmp_path / "wide.py").write_text(
            f"import raybench as rb\nclass Wide(rb.Intervention): space = {space}"
        )
        arm = Arm("wide", tuple(describe_file(str(tmp_path / "wide.py"))[0]))
        comparison = Comparison(track, Arm(BASELINE), arm, Platform("cpu", "2.13", 0), "reference")
        return arm.id, comparison.run_ids("idea", "tune", {"lr": 0.1, "width": 64}, [0])

    (arm, own), (same_arm, reaching) = arm_and_run({"width": [64]}), arm_and_run({})
    assert arm == same_arm and own != reaching


def test_two_budgets_are_refused(tmp_path):
    with pytest.raises(InputError, match="both `epochs` and `steps`"):
        planned(tmp_path, SIZED.replace("steps, examples, width = ", "epochs, steps, examples, width = 1, "))


@pytest.mark.parametrize("track", [InSteps, with_attributes(Line, {"grid": {"lr": [0.1], "steps": [10]}})])
def test_an_ideas_own_steps_never_become_the_budget(track):
    class Iterating(rb.Intervention):
        space = {"steps": [50]}

    with pytest.raises(InputError, match="has a knob `steps`"):
        result(track, Iterating, steps=50)


OLD = """
import torch, raybench as rb
def helper(track): return track.steps
class Old(rb.Track):
    def data(self, seed): return rb.Data(*[(torch.ones(8, 2), torch.ones(8))] * 3)
    def model(self): return torch.nn.Linear(2, 1)
    def criterion(self, output, y): return (output[:, 0] - y) ** 2
    {}
    def optimizer(self, run, model):
        {}
"""


@pytest.mark.parametrize(
    ("name", "member", "use"),
    [
        *(("steps", "steps = 5", use) for use in ("self.steps", "helper(self)", "Old.steps")),
        *(("steps", "steps = 5", use) for use in ("type(self).steps", "getattr(self, 'steps')")),
        ("steps", "grid = {'lr': [0.1], 'steps': [5]}", "run.hp.steps"),
        ("steps", "grid = {'lr': [0.1], 'steps': [5]}", "run.hp['steps']"),
        ("compile", "compile = True", "self.compile"),
        ("autocast", "autocast = 'bf16'", "self.autocast"),
        ("autocast", "autocast = True", "self.autocast"),
        ("micro_batch_size", "micro_batch_size = 2", "self.micro_batch_size"),
        ("loader_workers", "loader_workers = 2", "self.loader_workers"),
        ("counted", "def counted(self, y): return y > 0", "self.counted(1)"),
        ("further_metrics", "def further_metrics(self, a, b): return 1", "self.further_metrics(1, 2)"),
        *((name, "", f"self.{name} = 1") for name in ("counted", "micro_batch_size", "validate_every")),
    ],
)
def test_a_tracks_own_attribute_is_never_taken_for_a_setting(tmp_path, name, member, use):
    with pytest.raises(InputError, match=f"Old uses `{name}` itself"):
        planned(tmp_path, OLD.format(member, use))


@pytest.mark.parametrize(
    ("member", "use", "budget"),
    [
        ("epochs, steps = None, 5", "self.steps", 5),
        ("steps, compile = 5, True", "run.steps, torch.compile, print(self)", 5),
        ("epochs, steps = 2, 5", "self.steps", None),
        ("", "self.steps = 5; self.steps", None),
        ("eval_batch_size = 4", "self.eval_batch_size", None),
    ],
)
def test_a_name_with_one_meaning_is_accepted(tmp_path, member, use, budget):
    assert planned(tmp_path, OLD.format(member, use))[0].steps == budget


def test_a_subclass_keeps_the_meaning_of_steps():
    sequences = with_attributes(Line, {"epochs": 3, "steps": 5})
    assert result(with_attributes(sequences, {"steps": 7})).steps == 12
    assert result(with_attributes(InSteps, {"epochs": None})).steps == 10
