import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raybench.plugins.space import Grid, IntRange, LogRange, Range
from raybench.protocol import grids
from raybench.protocol.cross_check import at_winners_step
from raybench.protocol.design import Design
from raybench.protocol.edges import beyond
from raybench.protocol.needs import Scores
from raybench.protocol.plan import Plan
from raybench.protocol.tuning import most_configs, rates_in, tune

RATES = Grid([0.003, 0.01, 0.03, 0.1])
DECAYS = Grid([0.0, 1e-3, 1e-2])
TRACK = {"lr": RATES, "weight_decay": DECAYS}


def drive(steps, score, norm=lambda role, config: config.get("lr")):
    """Run a protocol step to its end. Returns its value and the needs that it had."""
    asked, answers = [], None
    try:
        while True:
            needs = steps.send(answers)
            asked += needs
            answers = [
                Scores([score(n.role, n.config)] * len(n.seeds), [norm(n.role, n.config)] * len(n.seeds))
                for n in needs
            ]
    except StopIteration as done:
        return done.value, asked


def bowl(baseline=0.03, idea=0.03, **idea_knobs):
    def score(role, config):
        best = {"lr": baseline} if role == "baseline" else {"lr": idea, **idea_knobs}
        decay = abs(config.get("weight_decay", 1e-3) - 1e-3)
        return decay + sum(math.log(config[knob] / value) ** 2 for knob, value in best.items())

    return score


def tuned(idea_space, score, inherited=("weight_decay",), baseline=TRACK, **design):
    (first, second), _ = drive(tune(Plan(baseline, idea_space, inherited), Design(**design)), score)
    return first.result(), second.result()


@pytest.mark.parametrize(
    ("knob", "values", "above", "below"),
    [
        ("lr", [0.003, 0.01, 0.03, 0.1], 0.3, 0.001),
        ("lr", [0.1, 0.2, 0.3], 0.4, 0.05),
        ("weight_decay", [0.0, 1e-3, 1e-2], 0.1, None),
        ("clip", [0.3, 1.0, 3.0], 10.0, 0.1),
        ("penalty", [1e-3, 1e-2, 1e-1], 1.0, 1e-4),
        ("decay", [0.9, 0.99, 0.999], 0.9999, 0.81),
        ("dropout", [0.03, 0.1, 0.3], 0.65, 0.01),
        ("mix", [0.0, 0.5, 1.0], None, None),
        ("atoms", [16, 32, 64], 128, 8),
        ("depth", [1, 2, 3], 4, None),
        ("shift", [-1.0, 0.0, 1.0], 2.0, -2.0),
        ("epochs", [5, 10, 20], None, None),
        ("clip", [1.0, 3.0], None, None),
        ("kind", ["a", "b", "c"], None, None),
        ("flag", [False, True, None], None, None),
    ],
)
def test_the_step_beyond_an_edge(knob, values, above, below):
    axis = Grid(values)
    assert (beyond(knob, axis, values[-1]), beyond(knob, axis, values[0])) == (above, below)
    assert len(values) < 3 or beyond(knob, axis, values[1]) is None


def test_declared_bounds_are_ends():
    assert beyond("clip", Grid([0.3, 1.0, 3.0], high=5), 3.0) == 5
    assert beyond("clip", Grid([0.3, 1.0, 3.0], low=0.3, high=3), 3.0) is None
    assert beyond("clip", Grid([0.3, 1.0, 3.0], low=0.3, high=3), 0.3) is None


@given(st.lists(st.floats(1e-6, 1e3) | st.integers(1, 500), min_size=3, max_size=6, unique=True))
def test_a_step_goes_outward_and_stays_positive(values):
    low, high = beyond("knob", Grid(values), min(values)), beyond("knob", Grid(values), max(values))
    assert low is None or 0 < low < min(values)
    assert high is None or high > max(values)


@given(st.lists(st.floats(0, 0.999), min_size=3, max_size=6, unique=True))
def test_a_probability_never_reaches_one(values):
    assert (beyond("dropout", Grid(values), max(values)) or 0) < 1


def test_a_grid_extends_until_its_best_is_inside():
    baseline, idea = tuned({"lr": RATES}, bowl(baseline=0.3, idea=0.003))
    assert (baseline.best["lr"], baseline.edges) == (0.3, ())
    assert (idea.best["lr"], idea.edges) == (0.003, ())
    assert rates_in(idea.configs) == {0.001, *RATES.values}


def test_a_grid_extends_at_most_three_times_and_then_reports_its_edge():
    baseline, _ = tuned({"lr": RATES}, bowl(baseline=1e4))
    assert (baseline.best["lr"], baseline.edges) == (3.0, ("lr",))


def test_a_knob_that_changes_nothing_is_not_extended():
    _, idea = tuned({"lr": RATES, "dead": Grid([1, 2, 3])}, bowl())
    assert (len(idea.configs), idea.edges) == (12, ())


def test_fewer_failed_seeds_outrank_a_better_mean():
    steps = tune(Plan({"lr": Grid([0.01, 0.1])}, {"lr": Grid([0.01, 0.1])}), Design())
    answers = [Scores([5.0] * 4), Scores([1.0, 1.0, 1.0, None])]
    next(steps)
    steps.send(answers)
    with pytest.raises(StopIteration) as done:
        steps.send(answers)
    assert [search.best.config for search in done.value.value] == [{"lr": 0.01}] * 2


def test_lower_rates_are_tried_when_every_run_diverges():
    _, idea = tuned({"lr": RATES}, lambda role, c: None if role == "idea" and c["lr"] > 0.0005 else c["lr"])
    assert idea.best["lr"] < 0.0005


def test_a_higher_is_better_track_picks_the_highest():
    plan = Plan({"lr": RATES}, {"lr": RATES}, lower_is_better=False)
    (baseline, _), _ = drive(tune(plan, Design()), lambda role, config: -bowl()(role, config))
    assert baseline.best.config == {"lr": 0.03}


def test_the_idea_inherits_the_baselines_best_and_tuning_never_asks_for_the_test_seeds():
    (_, idea), asked = drive(tune(Plan(TRACK, {"lr": RATES}, ("weight_decay",)), Design()), bowl())
    assert {config["weight_decay"] for config in idea.result().configs} == {1e-3}
    assert all(need.phase == "tune" and min(need.seeds) > 10_000 for need in asked)


spaces = st.fixed_dictionaries(
    {"lr": st.sampled_from([RATES, Grid([1e-4, 3e-4, 1e-3]), LogRange(1e-4, 1.0)])},
    optional={
        "knob": st.sampled_from([Grid([0.1, 1.0, 10.0]), Grid(range(1, 30)), Range(0.5, 2), IntRange(1, 9)]),
        "other": st.just(Grid([0.5, 1.5])),
    },
)


@given(spaces, st.floats(1e-4, 10), st.floats(1e-4, 10), st.floats(0.01, 100), st.none() | st.integers(8, 40))
def test_the_baseline_gets_every_rate_and_as_many_configs(space, baseline_rate, idea_rate, knob, budget):
    score = bowl(baseline_rate, idea_rate, **({"knob": knob} if "knob" in space else {}))
    baseline, idea = tuned(space, score, budget=budget)
    assert rates_in(idea.configs) <= rates_in(baseline.configs)
    assert len(idea.configs) <= min(len(baseline.configs), most_configs(space, Design(budget=budget)))
    assert score("baseline", baseline.best) == min(score("baseline", config) for config in baseline.configs)
    if budget and space["lr"].scale == "grid":
        assert len(baseline.configs) <= budget


def test_the_baseline_is_refined_only_near_its_best():
    baseline, _ = tuned({"lr": RATES, "dead": Grid(range(20))}, bowl())
    refined = baseline.configs[12:]
    assert len(refined) == 68
    assert all(0.0173 < c["lr"] < 0.0548 and 5e-4 <= c["weight_decay"] <= 5.5e-3 for c in refined)


def test_a_grid_too_large_for_the_budget_is_sampled_and_says_so():
    baseline, idea = tuned({"lr": RATES, "dead": Grid(range(81))}, bowl(), budget=20)
    assert (idea.sampled_from, baseline.sampled_from) == (324, None)
    assert rates_in(idea.configs) == set(RATES.values)


def test_protocol_v1_keeps_the_grids_as_given():
    baseline, idea = tuned({"lr": RATES, "dead": Grid(range(9))}, bowl(baseline=10), protocol="v1")
    assert (len(baseline.configs), len(idea.configs), baseline.edges) == (12, 36, ("lr",))


def test_samples_cover_a_range_evenly_and_a_larger_one_begins_with_a_smaller():
    space = {"a": LogRange(1e-4, 1), "b": Range(0.999, 0.9999), "c": IntRange(1, 4)}
    configs = grids.first_configs(space, 64)
    assert configs[:10] == grids.first_configs(space, 10)
    decades = [math.floor(math.log10(config["a"])) for config in configs]
    assert all(14 <= decades.count(decade) <= 18 for decade in (-4, -3, -2, -1))
    assert len({config["b"] for config in configs}) > 55
    assert all(14 <= [config["c"] for config in configs].count(value) <= 18 for value in (1, 2, 3, 4))


def test_a_small_range_runs_out_instead_of_repeating():
    assert sorted(config["n"] for config in grids.first_configs({"n": IntRange(1, 3)}, 16)) == [1, 2, 3]


@pytest.mark.parametrize("factor", [0.5, 0.6, 1.7])
def test_the_cross_check_finds_the_rate_with_the_winners_step_size(factor):
    def norm(role, config):
        return (config["lr"] * (factor if role == "idea" else 1)) ** 0.7

    plan = Plan(TRACK, {"lr": RATES, "weight_decay": Grid([0.005])})
    (baseline, idea), _ = drive(tune(plan, Design()), bowl(), norm)
    config, _ = drive(at_winners_step(baseline, idea, plan), bowl(), norm)
    assert config == {"lr": pytest.approx(0.03 * factor, rel=0.03), "weight_decay": 0.005}


def test_the_cross_check_does_not_cripple_the_loser_with_another_optimizers_decay():
    plan = Plan(TRACK, {"lr": RATES, "weight_decay": Grid([1.0])})
    (baseline, idea), _ = drive(tune(plan, Design()), bowl())
    assert drive(at_winners_step(baseline, idea, plan), bowl())[0] == {"lr": 0.03, "weight_decay": 1e-3}
