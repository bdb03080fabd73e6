"""Speed-ups and ladders in the protocol alone, on made-up curves."""

import random
from dataclasses import replace

import pytest

from benchmarks.curves import CurveWorld, follow, ladder_plans, speedup_plan
from benchmarks.simulation import Idea, World, pairings
from benchmarks.speedups import LADDERS, SPEEDUPS, WIDTHS, covers, ladder_study, speedup_study
from raybench.analysis.speedups import speedup_report
from raybench.plugins.space import Grid, LogRange
from raybench.protocol.comparison import Comparison, Platform
from raybench.protocol.design import Design
from raybench.protocol.follow_ups import FollowedCampaign
from raybench.protocol.nearby import narrowed
from raybench.protocol.needs import Scores


def speedup_of(world, design=None, scores=None, **plan):
    answer = scores or (lambda need: world.scores(*need))
    [outcome] = follow([replace(speedup_plan(world), **plan)], design or Design(), answer)
    return outcome.speedup


def test_the_interval_covers_the_truth_and_is_narrow():
    found = speedup_study(Design(), 60, **SPEEDUPS["2×, power law"])
    assert found["covered"] >= 0.9 and found["width"] < 1.3


def test_a_flat_gain_has_no_trend_and_a_fading_one_fades():
    flat = ladder_study(Design(), 40, **LADDERS["flat, 10 sd"])
    assert flat["holds"] >= 37
    assert ladder_study(Design(), 20, **LADDERS["fades from 3 sd to 0"])["fades"] >= 18


@pytest.mark.parametrize("axis", [Grid([0.003, 0.01, 0.03]), LogRange(1e-4, 1)])
def test_the_rate_follows_the_length_even_beyond_the_grid(axis):
    def scores(need):
        length = need.config.get("steps", 1000) / 1000
        miss = max(need.config["lr"] * length**2 / 0.01, 0.01 / need.config["lr"] / length**2)
        return Scores(
            [max(miss, 3) / length - 9 * (need.role == "idea") + seed % 3 / 1e3 for seed in need.seeds]
        )

    search = speedup_of(CurveWorld(0), scores=scores, baseline={"lr": axis}, descends=False)
    assert 0.3 < search.baselines[8].tuning.best["lr"] * 64 / 0.01 < 4
    assert search.estimate() == (None, 8, None)


def test_a_baseline_that_gets_worse_is_not_trained_further():
    def scores(need):
        score = abs(need.config.get("steps", 1000) - 2000) if need.role == "baseline" else -1
        return Scores([score + seed % 3 / 10 for seed in need.seeds])

    search = speedup_of(CurveWorld(0), scores=scores, descends=False)
    assert search.estimate() == (None, 4, None) and max(search.leads) == 4


def test_a_knob_that_changes_nothing_gives_no_bound_beyond_the_usual_length():
    world = CurveWorld(0, speedup=2)
    search = speedup_of(
        world, scores=lambda n: world.scores(n.role, n.phase, {"lr": n.config["lr"]}, n.seeds)
    )
    assert search.estimate() == (None, 1, None) and "changed none" in search.cut_short


def test_a_diverged_run_counts_against_its_arm():
    def scores(need):
        answer = world.scores(*need)
        diverges = need.role == "idea" and need.seeds[0] == 900_000
        return answer._replace(metrics=[None] * 4 + answer.metrics[4:]) if diverges else answer

    world = CurveWorld(0, speedup=2)
    unstable, stable = speedup_of(world, scores=scores), speedup_of(world)
    assert unstable.estimate().low < 0.7 * stable.estimate().low

    [planned] = pairings(World(0), [Idea("idea")])
    comparison = Comparison(
        planned.track, planned.baseline, planned.idea, Platform("cpu", "", 0), "reference"
    )
    reports = []
    for search in (unstable, stable):
        runs = speedup_report(comparison, search, {}, [])
        steps = dict.fromkeys(runs.idea_run_ids, 1000) | {
            run: at.value for at in runs.lengths for run in at.run_ids
        }
        costs = {run: {"steps": count, "flops": None, "seconds": None} for run, count in steps.items()}
        reports.append(speedup_report(comparison, search, costs, []))
    assert [report.saves for report in reports] == [[], ["steps"]]
    assert speedup_report(comparison, stable, costs, ["extra_data"]).saves == []


def test_higher_may_be_better():
    world = CurveWorld(1, speedup=1.7)

    def negated(need):
        answer = world.scores(*need)
        return answer._replace(metrics=[-score for score in answer.metrics])

    found = speedup_of(world, scores=negated, lower_is_better=False).estimate()
    assert found == speedup_of(world).estimate() and covers(found, 1.7)


def test_wins_only_measures_no_other_idea():
    assert speedup_of(CurveWorld(0, speedup=0.5), Design(wins_only=True)) is None


def test_a_grid_is_narrowed_around_the_best_below():
    space = {"lr": Grid([0.001, 0.01, 0.1, 1.0]), "decay": Grid([0, 0.1, 1, 10]), "kind": Grid("abcd")}
    narrow = narrowed(space, {"lr": 1e-4, "decay": 0, "kind": "a"})
    assert [axis.values for axis in narrow.values()] == [(1e-5, 1e-4, 1e-3), (0, 0.1, 1), tuple("abcd")]


def in_any_order(world, order, failing=None):
    plans = [replace(plan, length=speedup_plan(world).length) for plan in ladder_plans(world, WIDTHS)]
    campaign, shuffler = FollowedCampaign(Design(), len(plans)), random.Random(order)
    for index in shuffler.sample(range(len(plans)), len(plans)):
        campaign.fail(index) if index == failing else campaign.begin(index, plans[index])
    waiting = list(campaign.requests())
    while waiting:
        index, needs = waiting.pop(shuffler.randrange(len(waiting)))
        campaign.answer(index, [world.scores(*need) for need in needs])
        waiting += campaign.requests()
    return [outcome for outcome in campaign.outcomes() if outcome]


@pytest.mark.parametrize("failing", [None, 0, 1])
def test_rungs_start_from_the_one_below_whatever_the_order(failing):
    world = CurveWorld(2, **LADDERS["fades from 10 sd to 0"])
    first, again = (in_any_order(world, order, failing) for order in (0, 1))
    facts = [
        [(o.baseline, o.verdict, o.ladder.trend, o.speedup.estimate()) for o in run] for run in (first, again)
    ]
    assert facts[0] == facts[1]
    assert len(first[0].baseline.configs) >= 5 > len(first[1].baseline.configs)
    assert first[0].baseline.best["lr"] in [config["lr"] for config in first[1].baseline.configs]
    assert first[0].ladder.trend.shape == "fades"
