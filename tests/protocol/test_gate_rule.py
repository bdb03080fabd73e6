"""The gate's rule, against SciPy's t-test and in the simulated loops of its benchmark."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from benchmarks.gate import EARLY, LATE, NULLS, RUNS, Climb, false_keeps, race
from raybench.protocol.gate import LOOKS, Experience, Noise, judge

STEADY = [10.0, 10.9, 9.3, 10.21, 9.8]


def ruled(candidate, incumbent=STEADY, experience=None, alpha=0.05, **flags):
    judging = judge(experience or Experience(lower_is_better=False), alpha, **flags)
    try:
        wanted = next(judging)
        while True:
            wanted = judging.send((candidate[: wanted.candidate], incumbent[: wanted.incumbent]))
    except StopIteration as stop:
        return stop.value


def seasoned(bank=(10.0,)):
    """A line on which the sd of a run is known to be 1."""
    experience = Experience(False, bank, Noise(40.0, 40))
    experience.seen.extend(STEADY)
    return experience


def test_the_looks_share_alpha():
    assert sum(look.weight for look in LOOKS) == pytest.approx(1)


def test_a_first_call_is_students_test():
    ruling = ruled([11.9, 11.3, 12.4, 11.1, 12.05], alpha=1e-9)
    assert (len(ruling.candidate), len(ruling.incumbent)) == (5, 4)
    oracle = stats.ttest_ind(ruling.candidate, ruling.incumbent, alternative="greater")
    assert ruling.p_value * LOOKS[-1].weight == pytest.approx(oracle.pvalue)


scores = st.lists(st.integers(-400, 400).map(lambda n: n / 64), min_size=5, max_size=5, unique=True)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(scores, scores, st.sampled_from([-4.0, -0.25, 1024.0]))
def test_neither_units_nor_direction_matter(candidate, incumbent, scale):
    plain = ruled(candidate, incumbent)
    scaled = ruled(*([scale * s for s in arm] for arm in (candidate, incumbent)), Experience(scale < 0))
    assert (scaled.reason, len(scaled.candidate)) == (plain.reason, len(plain.candidate))
    assert plain.keep == (plain.p_value <= 0.05) and (plain.gain > 0 or not plain.keep)


def test_a_clear_gain_and_a_clear_loss_each_cost_one_run():
    assert [(r.keep, len(r.candidate)) for r in (ruled([s], experience=seasoned()) for s in (20, 9))] == [
        (True, 1),
        (False, 1),
    ]


def test_a_candidate_that_ever_diverges_is_discarded():
    assert ruled([13.0, None, 13.5], experience=seasoned()).reason == "no score"


def test_a_candidate_that_ignores_its_seed_counts_its_luck_once():
    assert not ruled([12.0] * 5, [10.0, 10.1, 10.0, 10.2], seasoned()).keep
    assert ruled([12.0, 12.1, 11.9, 12.0, 12.0], [10.0, 10.1, 10.0, 10.2], seasoned()).keep


def test_a_tie_on_the_first_seeds_is_not_a_frozen_seed():
    assert ruled([0.7], [0.8, 0.8, 0.8, 0.9, 0.8]).reason == "not better"
    assert ruled([0.7], [0.8] * 5).reason == "frozen seed"


def test_a_run_that_blows_up_does_not_end_the_climb():
    experience = seasoned()
    experience.add(ruled([13.0, -1e300], experience=experience))
    assert experience.noise.variance < 2
    experience.bank = [10.0, -1e6, 10.5, 9.5]
    kept = ruled([16.0, 16.5, 15.5, 16.2, 15.9], experience.bank, experience)
    experience.add(kept)
    assert kept.keep and experience.noise.variance < 4


@pytest.mark.parametrize("world", NULLS[:5], ids=lambda world: world.name)
def test_a_useless_edit_is_kept_at_most_at_alpha(world):
    assert false_keeps(world, 400, 0.05, 1) <= 0.05
    assert false_keeps(world, 12, 0.25, 100) <= 0.25


@pytest.mark.parametrize("world", [EARLY, LATE], ids=lambda world: world.name)
def test_the_gate_climbs_with_a_tenth_of_the_junk(world):
    plain, gate = (Climb(*np.mean(rows, axis=0)) for rows in race(world, 60, [0.05]))
    assert RUNS / gate.candidates <= 1.4
    assert gate.useless <= plain.useless / 10 and gate.gain >= 0.7 * plain.gain
