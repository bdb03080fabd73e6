"""The lean protocol's looks and tuning, on made-up scores."""

import math
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from benchmarks.lean import FIVE_RATES, FIXED, Setting, study
from benchmarks.simulation import run_campaign
from raybench.plugins.space import Grid, LogRange, canonical
from raybench.protocol.bounds import most_runs, most_shared_runs, most_tuning_runs
from raybench.protocol.design import Bank, Design, Margin
from raybench.protocol.needs import Scores
from raybench.protocol.plan import Plan

LEAN = Design("lean", tune_seeds=2)
TUNED = Plan({"lr": FIVE_RATES}, {"lr": FIVE_RATES})
NOISE = np.random.default_rng(0).normal(size=(2, 100))


def decide(score, plan=FIXED, design=LEAN, **more):
    """Return the outcome and the runs in the order asked for. `score` is a function of a need and a seed."""
    runs = {}

    def scores(_, need):
        runs.update(dict.fromkeys((*need[:2], canonical(need.config), seed) for seed in need.seeds))
        return Scores([score(need, seed) for seed in need.seeds])

    return run_campaign(plan, design, scores, **more)[0], list(runs)


def noisy(gain, best=(0.01, 0.01)):
    def score(need, seed):
        is_idea = int(need.role == "idea")
        miss = math.log(need.config.get("lr", 0.01) / best[is_idea])
        return NOISE[is_idea, seed % 100] - gain * is_idea + 20 * miss**2

    return score


def test_the_runs_that_a_verdict_takes():
    gain, harm, gross = (study(Setting(gain=gain), 400) for gain in (3, -3, -20))
    assert gain.helps > 0.95 and gain.runs < 10.3 and gain.idea_runs < 4.2
    assert harm.idea_runs < 1.13 and not harm.helps
    assert gross.harms > 0.98 and gross.idea_runs < 2.02


def test_a_null_idea_rarely_gets_a_claim():
    null = study(Setting(), 1000)
    assert 0 < null.helps + null.harms < 0.035


def test_one_config_is_not_tuned():
    _, runs = decide(noisy(30))
    assert [(role, phase) for role, phase, *_ in runs] == [("baseline", "confirm")] * 4 + [
        ("idea", "confirm")
    ] * 2


def test_configs_race_on_seeds_and_both_arms_get_as_many():
    outcome, runs = decide(noisy(30), TUNED)
    assert sorted(outcome.baseline.seeds) == sorted(outcome.idea.seeds) == [1, 1, 1, 2, 2]
    assert (outcome.verdict, outcome.idea.best, len(runs)) == ("helps", {"lr": 0.01}, 20)


def test_the_idea_starts_from_the_baselines_best_and_finds_a_distant_one():
    wide = Grid([10.0**power for power in range(-6, 2)])
    plan = Plan({"lr": FIVE_RATES}, {"lr": wide, "knob": Grid([1, 2, 3])})
    outcome, _ = decide(noisy(0, best=(0.01, 1e-5)), plan)
    assert outcome.idea.configs[0] == {"lr": 0.01, "knob": 2} and outcome.idea.best["lr"] == 1e-5
    assert len(outcome.idea.configs) <= len(outcome.baseline.configs) < 24


def test_the_baseline_tries_what_the_idea_chose_where_its_own_search_was_cut_short():
    plan = Plan({"lr": FIVE_RATES}, {"lr": FIVE_RATES}, descends=False)
    outcome, _ = decide(noisy(0, best=(0.001, 0.001)), plan, Design("lean", tune_seeds=1, budget=2))
    assert outcome.baseline.best == outcome.idea.best == {"lr": 0.001}


def test_a_search_that_starts_among_diverged_configs_goes_on():
    def score(need, seed):
        return None if need.role == "idea" and need.config["lr"] > 1e-6 else noisy(0)(need, seed)

    wide = Grid([10.0**power for power in range(-6, 2)])
    assert decide(score, Plan({"lr": Grid([1.0, 10.0])}, {"lr": wide}))[0].idea.best["lr"] <= 1e-6


@pytest.mark.parametrize("protocol", ["lean", "default"])
def test_tune_at_shortens_tuning_runs_alone(protocol):
    outcome, runs = decide(noisy(30), TUNED, Design(protocol, tune_seeds=2, tune_at={"steps": 5}))
    assert all(("steps" in config) == (phase == "tune") for _, phase, config, _ in runs)
    assert outcome.idea.best == {"lr": 0.01}


@pytest.mark.parametrize("protocol", ["lean", "default"])
def test_timed_arms_train_in_turn_so_a_drift_is_no_gain(protocol):
    clock = defaultdict(lambda: len(clock))
    design = Design(protocol, tune_seeds=0, timed=True)
    outcome, runs = decide(
        lambda need, seed: 0.01 * noisy(0)(need, seed) - clock[need.role, seed], design=design
    )
    assert "".join(role[0] for role, *_ in runs).startswith("biib") and outcome.verdict == "inconclusive"


def test_an_idea_that_diverges_more_often_cannot_win():
    outcome, _ = decide(
        lambda need, seed: None if (need.role, seed) == ("idea", 1) else noisy(99)(need, seed)
    )
    assert (outcome.verdict, len(outcome.shown.seeds)) == ("inconclusive", 2)


def test_equal_scores_and_a_margin_give_no_effect():
    alike, _ = decide(lambda need, seed: NOISE[0, seed])
    assert (alike.verdict, alike.shown.baseline_seeds) == ("no effect", alike.shown.seeds)
    wide = Margin(10.0, relative=False)
    assert decide(noisy(0), design=Design("lean", margin=wide))[0].verdict == "no effect"
    assert decide(noisy(-2), design=Design("lean", margin=wide, claim="no-worse"))[0].verdict == "no worse"


def test_a_replication_has_its_own_bank_and_races_the_loser():
    design = Design("lean", tune_seeds=2, replicate=True)
    outcome, _ = decide(noisy(30), TUNED, design, replication=1)
    assert outcome.replicated and outcome.shown.cross_check and outcome.shown.baseline_seeds.start > 10**6


def test_the_bank_grows_with_its_ideas():
    sizes = [[look.baseline_seeds for look in LEAN.looks(bank=Bank(ideas))] for ideas in (1, 4, 16, 100)]
    assert sizes == [[4, 4, 6, 10], [4, 4, 6, 10], [8, 8, 12, 20], [20, 20, 30, 50]]


axes = st.sampled_from([Grid([0.01]), Grid([0.003, 0.03]), FIVE_RATES, LogRange(0.001, 0.1)])
knobs = st.dictionaries(st.sampled_from("ab"), st.sampled_from([Grid([1, 2, 3]), Grid(["x", "y"])]))


@settings(max_examples=80, derandomize=True, deadline=None, phases=[Phase.generate])
@given(
    st.tuples(axes, knobs, axes, knobs),
    st.sampled_from(["lean", "lean", "default"]),
    st.sampled_from([None, 2, 3, 5, 9]),
    st.integers(1, 4),
    st.booleans(),
    st.sampled_from([1e-4, 0.01, 1.0]),
    st.integers(0, 99),
)
def test_no_comparison_takes_more_runs_than_its_bound(
    spaces, protocol, budget, seeds, descends, best, number
):
    plan = Plan({"lr": spaces[0], **spaces[1]}, {"lr": spaces[2], **spaces[3]}, descends=descends)
    design = Design(protocol, tune_seeds=seeds, budget=budget)
    generator = np.random.default_rng(number)
    luck = defaultdict(generator.normal)

    def score(need, seed):
        return noisy(1, (0.01, best))(need, seed) / 20 + luck[need.role, canonical(need.config), seed]

    outcome, runs = decide(score, plan, design)
    tuning = sum(outcome.baseline.seeds + outcome.idea.seeds)
    assert tuning <= most_shared_runs(plan, design) + most_tuning_runs(plan, design)
    assert len(runs) <= most_shared_runs(plan, design) + most_runs(plan, design)
