"""The losing arm's best shot: the search between grid points, the race, and what they do to a claim."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.stats import binom

from benchmarks.calibration import CLAIMS, STUDIES, run_study
from benchmarks.simulation import Idea, Unchecked, World, decide, run_campaign
from benchmarks.twins import Twins
from raybench.plugins.space import Grid, IntRange, LogRange, Range, canonical
from raybench.protocol.bounds import most_runs
from raybench.protocol.design import Design
from raybench.protocol.local_search import GridPositions, is_continuous
from raybench.protocol.needs import Scores
from raybench.protocol.plan import Plan
from raybench.protocol.tuning import most_configs

GRID = {"lr": Grid([0.003, 0.01, 0.03, 0.1]), "weight_decay": Grid([0.0, 1e-3, 1e-2, 1e-1])}
CHOICES = {"choice": Grid(["lucky", "good", "bad"])}
TRAINERS = Plan(CHOICES, CHOICES, descends=False)


def judged(plan, score, design=None, fails=lambda need: False):
    """One comparison's outcome and needs. Step sizes equal the rate, whatever an arm does with it."""
    asked = []

    def scores(_, need):
        asked.append(need)
        if fails(need):
            return Scores([None] * len(need.seeds), error="ValueError: no")
        metrics = [score(need.role, need.config, seed) for seed in need.seeds]
        return Scores(metrics, [need.config.get("lr")] * len(metrics))

    return run_campaign(plan, design or Design(), scores)[0], asked


def misled(arm, gain=0.0):
    """Scores on which `arm` is lucky with a worse config, on the first four tuning seeds alone."""

    def score(role, config, seed):
        cost = {"lucky": 1.0, "good": 0.0, "bad": 9.0}[config["choice"]]
        if role == arm and config["choice"] == "lucky" and seed in Design().tuning_seeds():
            cost = [-1.5, 1.0, -1.2, 0.9][seed % 4]
        return cost + seed % 7 + (role == "idea") * (0.1 * (-1) ** seed - gain)

    return score


@pytest.mark.parametrize(("arm", "false_claim"), [("baseline", "helps"), ("idea", "harms")])
def test_an_arm_that_tuning_misled_does_not_lose_for_it(arm, false_claim):
    assert judged(TRAINERS, misled(arm), Unchecked())[0].verdict == false_claim
    outcome, asked = judged(TRAINERS, misled(arm))
    assert (outcome.verdict, outcome.tuning_luck, outcome.step_size_only) == ("inconclusive", True, False)
    check = outcome.shown.cross_check
    assert (check.kind, check.loser, check.config) == ("best shot", arm, {"choice": "good"})
    assert all(len(need.seeds) == 4 for need in asked if need.config == {"choice": "bad"})
    assert all((need.phase == "tune") == (need.seeds.start > 0) for need in asked)


def test_the_race_picks_the_highest_where_higher_is_better():
    score = misled("baseline")
    outcome, _ = judged(replace(TRAINERS, lower_is_better=False), lambda *run: -score(*run))
    assert (outcome.verdict, outcome.shown.cross_check.config) == ("inconclusive", {"choice": "good"})


@pytest.mark.parametrize(("gain", "tune_seeds", "raced"), [(0.45, 4, True), (5.0, 4, False), (5.0, 2, True)])
def test_a_real_gain_survives_and_needs_no_race_if_no_config_could_close_it(gain, tune_seeds, raced):
    outcome, asked = judged(TRAINERS, misled("baseline", gain), Design(tune_seeds=tune_seeds))
    assert outcome.verdict == "helps"
    assert any(need.phase == "tune" and len(need.seeds) > tune_seeds for need in asked) == raced


@pytest.mark.parametrize("fails_beyond", [0, 4])
def test_a_config_that_fails_is_not_raced_further_or_confirmed(fails_beyond):
    def fails(need):
        return (need.role, need.config["choice"]) == ("baseline", "good") and len(need.seeds) > fails_beyond

    outcome, asked = judged(TRAINERS, misled("baseline"), fails=fails)
    assert outcome.verdict == "helps"
    assert [need.phase for need in asked if fails(need)] == ["tune"]


def test_a_matched_or_nearby_config_that_fails_is_never_confirmed():
    def fails(need):
        return need.role == "baseline" and any(need.config[k] not in axis.values for k, axis in GRID.items())

    def score(role, config, seed):
        return seed % 3 + math.log(config["lr"] / 0.01) ** 2 - (role == "idea")

    plan = Plan(GRID, {"lr": GRID["lr"], "weight_decay": Grid([0.005])})
    outcome, asked = judged(plan, score, fails=fails)
    assert outcome.verdict == "helps"
    assert {need.phase for need in asked if fails(need)} == {"tune"}


def valley(rate, decay):
    x, y = math.log(rate / 0.016), math.log((decay + 1e-5) / 0.004)
    return 1 + x**2 + 0.3 * y**2 + 0.3 * x * y


@pytest.mark.parametrize("gain", [0.6, 0.8, 1.2, 1.45, 1.7, 2.2])
def test_rescaled_weights_get_no_claim_though_no_norm_shows_them(gain):
    def score(role, config, seed):
        factor = gain if role == "idea" else 1.0
        return (1 + seed % 5) * valley(config["lr"] * factor, config["weight_decay"] / factor**2)

    outcome, _ = judged(Plan(GRID, {"lr": GRID["lr"]}, inherited=("weight_decay",)), score)
    assert outcome.looks[0].p_direct < 0.01
    assert (outcome.verdict, outcome.tuning_luck) == ("inconclusive", True)


def test_the_search_between_grid_points_nearly_reaches_the_optimum_that_scipy_finds():
    def score(role, config, seed):
        return seed % 5 + valley(config["lr"], config["weight_decay"]) - 5 * (role == "idea")

    outcome, asked = judged(Plan(GRID, GRID, descends=False), score)
    scored = [need.config for need in asked if need.role == "baseline"]
    least = minimize(lambda logs: valley(*np.exp(logs)), np.log([0.01, 0.01])).fun
    on_grid = valley(*outcome.baseline.best.values()) - least
    assert min(valley(*config.values()) for config in scored) - least < on_grid / 20


@pytest.mark.parametrize(
    ("axis", "value", "down", "up"),
    [
        (Grid([0.01, 0.1, 1.0]), 0.1, 0.0316, 0.316),
        (Grid([0.0, 0.001, 0.004]), 0.001, 0.0005, 0.002),
        (Grid([0.0, 0.001]), 0.0, 0.0, 0.0005),
        (Grid([0.999, 0.9999]), 0.9999, 0.99945, 0.9999),
        (Grid([-1.0, 0.0, 1]), 0.0, -0.5, 0.5),
        (Range(0, 1), 0.9, 0.775, 1.0),
        (LogRange(1e-8, 1), 1e-3, 1e-4, 1e-2),
    ],
)
def test_half_a_spacing_stays_inside_the_grid(axis, value, down, up):
    assert [GridPositions(axis).moved(value, by) for by in (-0.5, 0.5)] == pytest.approx([down, up], rel=1e-5)


@pytest.mark.parametrize(
    "axis", [Grid([1, 2, 4]), Grid([0.1]), Grid([None, 0.5]), Grid("ab"), IntRange(1, 9)]
)
def test_counts_choices_and_fixed_knobs_have_nothing_in_between(axis):
    assert not is_continuous(axis)


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 999), st.sampled_from([1, 3, 4, 20]), st.sampled_from([None, 6, 20]), st.booleans())
def test_no_comparison_asks_for_more_runs_than_the_bound(number, tune_seeds, seeds, trainers):
    world = World(number, costs=(0.0,) * 9, trainers=trainers, noise_by_config=True)
    design = Design(seeds=seeds, tune_seeds=tune_seeds)
    decide(world, [Idea("real", 0.7)], design)
    bound = most_runs(world.plan, design) + most_configs(world.plan.baseline, design) * tune_seeds
    assert sum(map(len, world.asked.values())) <= bound


def test_a_knob_that_does_nothing_costs_no_race():
    space = {"dead": Grid(range(9))}
    _, asked = judged(Plan(space, space, descends=False), lambda role, _, seed: seed % 3 - (role == "idea"))
    seeds = defaultdict(set)
    for need in asked:
        seeds[need.role, need.phase, canonical(need.config)].update(need.seeds)
    assert sum(map(len, seeds.values())) == 2 * (9 * 4 + 8)


@pytest.mark.parametrize("name", ["knob: 3 values 0.5 sd apart", "knob: trainers, 1 value 0.5 sd ahead of 7"])
def test_without_the_cross_check_tuning_luck_breaks_the_five_percent(name):
    [study] = [study for study in STUDIES if study.name == name]
    assert run_study(study, 60, checked=False).hits > binom.ppf(0.999, 60, 0.05)


def test_identical_trainers_get_few_claims_in_real_training():
    verdicts = []
    for twins in map(Twins, range(60)):
        verdicts.append([twins.sweep(design).verdict in CLAIMS for design in (Unchecked(), Design())])
    unchecked, checked = np.sum(verdicts, axis=0)
    assert checked <= binom.ppf(0.9, 60, 0.05) < unchecked


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("orders", [8, 200])
def test_a_config_whose_scores_blew_up_is_not_raced(orders):
    usual = misled("baseline", 0.45)

    def score(role, config, seed):
        return 10.0 ** (orders - seed % 4) if config["choice"] == "bad" else usual(role, config, seed)

    outcome, asked = judged(TRAINERS, score)
    assert outcome.verdict == "helps"
    assert any(need.phase == "tune" and len(need.seeds) > 4 for need in asked)
    assert all(len(need.seeds) == 4 for need in asked if need.config == {"choice": "bad"})
