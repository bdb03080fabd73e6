"""Each kind of prediction, from real probes of real training to its status."""

import math

import numpy as np
import pytest
import torch
from science.support import SEED, Small, flat
from torch import nn

import raybench as rb
from raybench.analysis.signature import Reading, signature
from raybench.jobs import RunSpec
from raybench.training.factory import RunFactory
from raybench.training.probing import measure

SEEDS = range(8)
LR = 0.01


class Shrink(rb.Intervention):
    """Step, then set the weights' norm to 0.9 of what it was: its effects are known exactly."""

    def step(self, run, backward):
        if run.step == 0:
            self.start = norm(run)
        super().step(run, backward)
        scale = self.start * 0.9 ** (run.step + 1) / norm(run)
        for weight in run.model.parameters():
            weight.data *= scale


def norm(run):
    return flat(run.model).norm()


def norm_ratio(run):
    before = norm(run)
    yield
    return norm(run) / before


def against(factor):
    def probe(run):
        before = norm(run)
        yield
        return norm(run), factor * before

    return probe


def readings(arm, prediction):
    factory = RunFactory(Small, arm)
    measured = [measure(factory, RunSpec("", {"lr": LR}, seed), [prediction], {})[0] for seed in SEEDS]
    return [Reading(*(getattr(m, key) for key in Reading._fields)) for m in measured]


def judged(prediction):
    evidence = (prediction.describe(), readings(Shrink, prediction), readings(rb.Intervention, prediction))
    return signature([evidence], SEEDS).predictions[0].as_json()


def once(prediction, arm=rb.Intervention, on=Small, config=None):
    return measure(RunFactory(on, arm), RunSpec("", {"lr": LR}, SEED), [prediction], config or {})[0]


TRUE_AND_FALSE = {
    "bound": (rb.Bound, norm, {"at_most": 1.5}, {"at_least": 1.5}),
    "bound of a series": (rb.Bound, norm_ratio, {"at_most": 0.95}, {"at_least": 0.5, "at_most": 0.8}),
    "monotone": (rb.Monotone, norm, {"direction": "down"}, {"direction": "up"}),
    "invariant": (
        rb.Invariant,
        norm_ratio,
        {"equals": 0.9, "tolerance": 1e-5},
        {"equals": 1, "tolerance": 0.01},
    ),
    "match": (rb.Match, against(0.91), {"tolerance": 0.02}, {"tolerance": 0.005}),
    "trend": (rb.Trend, norm, {"direction": "down"}, {"direction": "up"}),
    "contrast": (rb.Contrast, norm, {"direction": "lower"}, {"direction": "higher"}),
}


def each_step(kind):
    return kind not in ("bound", "contrast")


@pytest.mark.parametrize("kind", TRUE_AND_FALSE)
def test_a_true_prediction_is_confirmed_and_a_false_one_refuted(kind):
    make, probe, true, false = TRUE_AND_FALSE[kind]
    confirmed = judged(make(kind, probe, each_step=each_step(kind), **true))
    assert confirmed["status"] == "confirmed"
    assert confirmed["baseline_status"] != "confirmed"
    assert judged(make(kind, probe, each_step=each_step(kind), **false))["status"] == "refuted"


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("kind", TRUE_AND_FALSE)
def test_values_that_are_not_finite_on_two_seeds_confirm_nothing(kind, bad):
    make, probe, true, _ = TRUE_AND_FALSE[kind]

    def spoilt(run):
        value = probe(run) if probe is norm else (yield from probe(run))
        hit = run.seed < 2 and (run.step == 4 or not each_step(kind))
        return rb.map_tensors(lambda tensor: tensor * bad, value) if hit else value

    prediction = judged(make(kind, spoilt, each_step=each_step(kind), **true))
    assert prediction["status"] == "inconclusive"
    assert [value is None for value in prediction["idea"]] == [True] * 2 + [False] * 6


def test_a_prediction_that_holds_on_any_run_is_confirmed_on_the_baseline_too():
    prediction = judged(rb.Bound("trivial", norm, at_most=100))
    assert (prediction["status"], prediction["baseline_status"]) == ("confirmed", "confirmed")


class Boasts(Shrink):
    def step(self, run, backward):
        super().step(run, backward)
        self.claim = norm(run).item()
        run.log("claim", self.claim)


def validation_loss(run):
    batch = run.val[:]
    return run.criterion(run.model(batch.x), batch.y).mean()


def on_the_idea(probe):
    return lambda run: run.logged("claim") and probe(run)


@pytest.mark.parametrize(
    ("prediction", "flaw"),
    [
        (rb.Bound("", lambda run: run.hp.lr, at_most=1), "cannot_fail"),
        (rb.Monotone("", lambda run: run.step, each_step=True, direction="up"), "cannot_fail"),
        (rb.Monotone("", on_the_idea(lambda run: [norm(run)] * 3), direction="up"), "cannot_fail"),
        (rb.Match("", on_the_idea(lambda run: (norm(run), norm(run))), tolerance=0.1), "cannot_fail"),
        (
            rb.Match("", lambda run: ([norm(run) - 50, norm(run) + 50], [norm(run)] * 2), tolerance=0.1),
            "cannot_fail",
        ),
        (rb.Monotone("", lambda run: run.logged("claim"), direction="down"), "own_log"),
        (rb.Bound("", lambda run: getattr(run.idea, "claim", None), at_most=9), "own_log"),
        (
            rb.Bound("", on_the_idea(lambda run: 10 * validation_loss(run).log()), at_most=99),
            "repeats_metric",
        ),
        (rb.Match("", on_the_idea(lambda run: (norm(run) * 1.01, run.idea.claim)), tolerance=0.1), None),
        (rb.Invariant("", on_the_idea(lambda run: (flat(run.model) == 0).sum()), tolerance=0), None),
    ],
)
def test_an_empty_prediction_keeps_its_status_but_confirms_no_signature(prediction, flaw):
    evidence = (prediction.describe(), readings(Boasts, prediction), readings(rb.Intervention, prediction))
    report = signature([evidence], SEEDS)
    assert [(p.status, p.flaw) for p in report.predictions] == [("confirmed", flaw)]
    assert report.confirmed == (flaw is None)


def test_a_probe_may_have_no_answer_on_the_baseline():
    prediction = judged(rb.Bound("own state", lambda run: getattr(run.idea, "start", None), at_least=0))
    assert (prediction["status"], prediction["baseline_status"]) == ("confirmed", "not applicable")


def test_reduce_cannot_launder_nan():
    rate = rb.Bound(
        "rate", lambda run: math.nan, each_step=True, reduce=lambda v: np.mean(v > 1), at_most=0.1
    )
    assert once(rate).status == "not_finite"


@pytest.mark.parametrize("step", [2, 8])
def test_a_run_that_diverges_gives_no_value_even_on_its_last_step(step):
    class Ruin(rb.Intervention):
        def gradients(self, run):
            if run.step == step:
                run.model[0].weight.grad.fill_(math.nan)

    assert once(rb.Bound("blind", lambda run: 0.0, at_most=1), Ruin).status == "not_finite"


def test_a_probe_that_raises_is_an_error_with_its_line():
    def broken(run):
        return 1 / 0 if run.step == 3 else 0.0

    measured = once(rb.Bound("broken", broken, each_step=True, at_most=1))
    assert (measured.status, measured.value) == ("error", None)
    assert "1 / 0" in measured.message
    assert "probing.py" not in measured.message


def yields_its_value(run):
    yield 1.0


def yields_twice(run):
    yield
    yield


@pytest.mark.parametrize(
    ("prediction", "says"),
    [
        (rb.Bound("", yields_its_value, each_step=True, at_most=1), "must `return`"),
        (rb.Bound("", yields_twice, each_step=True, at_most=1), "`yield` once"),
        (rb.Bound("", lambda run: norm_ratio(run), each_step=True, at_most=1), "generator function itself"),
        (rb.Match("", lambda run: 1.0, tolerance=0.1), "(observed, predicted)"),
        (
            rb.Match("", lambda run: 1.0 if run.step < 2 else None, each_step=True, tolerance=1),
            "(observed, pre",
        ),
    ],
)
def test_a_probe_of_the_wrong_form_says_so(prediction, says):
    measured = once(prediction)
    assert measured.status == "error"
    assert says in measured.message


@pytest.mark.parametrize(
    ("prediction", "value"),
    [
        (rb.Match("", lambda run: ([1, 3], [4, 4]), tolerance=1), -0.5),
        (rb.Match("", lambda run: ([1, 2, 3], [4, 4, 4]), each_step=True, tolerance=1, relative=False), -2),
        (rb.Monotone("", lambda run: [-run.step, 9 - run.step], each_step=True, direction="down"), -1),
        (rb.Monotone("", lambda run: [3, 2, 2.5, 1], direction="down"), 0.5),
        (rb.Trend("", lambda run: [run.step, 3 * run.step], each_step=True, direction="up"), 2),
        (rb.Trend("", lambda run: 0.1, each_step=True, direction="up"), 0),
        (rb.Trend("", lambda run: 1.0, direction="up"), None),
        (rb.Monotone("", lambda run: [], direction="up"), None),
        (rb.Bound("", lambda run: [0.5, -1, 0.7], at_least=0, at_most=1), -1),
        (rb.Bound("", lambda run: [0.5, 2, 0.7], at_least=0, at_most=1), 2),
        (
            rb.Contrast(
                "", lambda run: run.step if run.step < 3 else None, each_step=True, direction="lower"
            ),
            1,
        ),
    ],
)
def test_the_number_kept_of_a_run(prediction, value):
    measured = once(prediction)
    assert (measured.status, measured.value) == ("not_finite" if value is None else "ok", value)


@pytest.mark.parametrize(
    "prediction",
    [
        rb.Bound("", norm),
        rb.Bound("", norm, at_most=math.nan),
        rb.Bound("", norm, at_most="1e-3"),
        rb.Bound("", norm, at_least=2, at_most=1),
        rb.Invariant("", norm, tolerance=-1),
        rb.Match("", norm, tolerance=math.inf),
        rb.Trend("", norm, direction="lower"),
    ],
)
def test_a_prediction_that_means_nothing_is_refused(prediction):
    with pytest.raises(ValueError, match=r"must be|needs"):
        prediction.describe()


def test_swapped_name_and_probe_are_refused():
    with pytest.raises(rb.InputError, match="a name and then a probe"):
        rb.Bound(norm, "small", at_most=1)


def test_a_probe_reads_the_ideas_knobs_on_the_baseline_but_the_arms_own_rate():
    knobs = rb.Bound("", lambda run: run.hp.rho + run.hp.lr, at_most=9)
    assert once(knobs, config={"rho": 2, "lr": 5}).value == 2 + LR


def test_a_probe_of_the_trained_model_sees_the_predictor_and_the_optimizers_state():
    class Negated(rb.Intervention):
        def predictor(self, run):
            run.model[0].bias.data.fill_(-7)
            yield run.model

    def probe(run):
        bias = run.model[0].bias
        return bias[0] + run.optimizer.state[bias]["step"] + 100 * run.model.training

    assert once(rb.Bound("", probe, at_most=9), Negated).value == -7 + 9


class Noisy(Small):
    def model(self):
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(), nn.Linear(4, 1))
        model.register_buffer("expanded", torch.zeros(1).expand(3))
        return model


class Stateful(rb.Intervention):
    def __init__(self):
        self.calls, self.losses, self.total = 0, [], torch.zeros(())

    def loss(self, run, batch):
        loss = super().loss(run, batch)
        self.calls += 1
        self.losses.append(loss.item())
        self.total += loss.detach()
        run.log("loss", loss)
        noise = torch.rand((), generator=run.generator) + np.random.rand()
        return loss * (noise + self.calls + sum(self.losses) + self.total + len(run.logs["loss"]))

    def step(self, run, backward):
        assert torch.is_grad_enabled()
        backward(accumulate=True)
        run.optimizer.step()


def vandalise(run):
    run.model.train()
    run.idea.step(run, lambda accumulate: run.idea.loss(run, run.batch).backward())
    run.optimizer.param_groups[0]["eps"] = 1.0
    run.optimizer.zero_grad()
    run.batch.x.zero_()
    run.train[:].y.zero_()
    run.model[2] = nn.Tanh()
    run.model[3].p = 0.9
    run.model[4].bias = None
    run.model.double().eval().requires_grad_(False)
    run.stop()
    return 0.0


def vandalise_around(run):
    vandalise(run)
    with torch.no_grad():
        yield
        assert not torch.is_grad_enabled()
    return vandalise(run)


@pytest.mark.parametrize(
    ("probe", "each_step"), [(vandalise, True), (vandalise_around, True), (vandalise, False)]
)
def test_a_probe_changes_neither_training_nor_the_next_probe(probe, each_step):
    def fingerprint(run):
        return run.model(run.train[:].x).sum()

    factory, spec = RunFactory(Noisy, Stateful), RunSpec("", {"lr": LR}, SEED)
    last = rb.Bound("last", fingerprint, at_most=0)
    (alone,) = measure(factory, spec, [last], {})
    vandal, after = measure(factory, spec, [rb.Bound("", probe, each_step=each_step, at_most=0), last], {})
    assert (vandal.status, vandal.message) == ("ok", "")
    assert alone.status == "ok"
    assert after == alone
