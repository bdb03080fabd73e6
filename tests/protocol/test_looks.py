"""The looks on a fixed test set, and those of a replication."""

import math

import numpy as np
import pytest
from scipy.stats import t
from statsmodels.stats.power import NormalIndPower

from benchmarks.calibration import STUDIES, inflation, run_study
from benchmarks.simulation import Idea, World, decide, run_campaign
from raybench.protocol.design import ALPHA, Design
from raybench.protocol.needs import Scores
from raybench.protocol.plan import Plan
from raybench.stats.power import smallest_p

FIXED = Plan({}, {}, fixed_test_set=True, descends=False)


def on_a_fixed_set(gain, seed_sd, replication=None):
    """The blocks' differences are `gain` ± 1, so the set's standard error is 1 / √19."""

    def scores(_, need):
        blocks = np.zeros((len(need.seeds), 20))
        if need.role == "idea":
            blocks += np.resize([1, -1], 20) + seed_sd * np.resize([1, -1], (len(blocks), 1)) - gain
        return Scores(blocks.mean(1).tolist(), (), blocks.tolist())

    return run_campaign(FIXED, Design(replicate=bool(replication)), scores, 1, replication)[0]


@pytest.mark.parametrize(("seed_sd", "seeds", "weight"), [(0.1, 16, 1.0), (0.35, 32, 0.98), (0.8, 64, 0.96)])
def test_a_fixed_set_gets_one_test_as_soon_as_more_seeds_would_not_help(seed_sd, seeds, weight):
    outcome = on_a_fixed_set(0.6, seed_sd)
    error = math.sqrt(1 / 19 + seed_sd**2 / (seeds - 1))
    assert (outcome.verdict, len(outcome.shown.seeds)) == ("helps", seeds)
    assert outcome.p_adjusted == pytest.approx(2 * t.sf(0.6 / error, min(seeds, 20) - 1) / weight)
    assert sum(look.weight for look in outcome.looks) == pytest.approx(1)


def test_an_overwhelming_gain_on_a_fixed_set_stops_early():
    outcome = on_a_fixed_set(5.0, 0.8)
    assert (outcome.verdict, len(outcome.shown.seeds), outcome.shown.weight) == ("helps", 16, 0.02)


def test_one_test_finds_more_than_a_quarter_of_the_gains_that_a_small_set_hides():
    [study] = [study for study in STUDIES if study.name == "power: dz 0.8, fixed test set with luck 0.3"]
    assert run_study(study, 150).hits > 0.3 * 150


def test_a_win_on_a_fixed_set_is_never_replicated():
    outcome = on_a_fixed_set(5.0, 0.8, replication=1)
    assert (outcome.verdict, outcome.replication, outcome.replicated) == ("helps", 1, False)


def test_a_replication_shares_no_seed_with_a_plain_sweep_or_another_replication():
    def seeds(replication):
        world = World(0)
        decide(world, [Idea("real", 1.0)], Design(replicate=bool(replication)), replication)
        phases = ("tune", "confirm")
        return [set().union(*(s for key, s in world.asked.items() if key[1] == phase)) for phase in phases]

    kinds = [*seeds(None), *seeds(1), *seeds(2), *seeds(101)]
    assert sum(map(len, kinds)) == len(set().union(*kinds))
    assert max(map(max, kinds)) < 2**31


@pytest.mark.parametrize("j", [1, 3, 10, 100, 1000])
def test_a_replication_has_the_power_of_a_plain_sweep_and_no_look_too_small_to_win(j):
    looks, plain = Design().looks(replication=j), Design().looks()[-1]
    level = ALPHA / (j * (j + 1))
    effect = NormalIndPower().solve_power(None, plain.seeds, plain.weight * ALPHA, 0.8, ratio=0)
    assert 0.8 <= NormalIndPower().power(effect, looks[-1].seeds, looks[-1].weight * level, ratio=0) < 0.87
    assert smallest_p(looks[0].seeds) <= looks[0].weight * level


def test_stopping_inflates_a_small_gain_and_not_the_lower_end_of_its_interval():
    gain, lower_end = inflation(0.2, 100)
    assert lower_end < 1 < 2 < gain
