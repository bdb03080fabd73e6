import numpy as np
import pytest
from scipy import stats

from benchmarks.parts import metric_study
from raybench.analysis.further_metrics import further_metrics
from raybench.protocol.rules import RULES


def runs(**columns):
    rows = zip(*columns.values(), strict=True)
    listed = ([{"name": n, "value": v} for n, v in zip(columns, row, strict=True)] for row in rows)
    return [{"status": "ok", "metrics": metrics} for metrics in listed]


def test_pairing_removes_a_seeds_luck_and_a_constant_is_left_out():
    luck, noise = np.random.default_rng(0).standard_normal((2, 10))
    arms = {
        "baseline": runs(f1=50 * luck, lr=[0.1] * 10),
        "idea": runs(f1=50 * luck + 3 + noise, lr=[0.1] * 10),
    }
    [metric] = further_metrics(arms, RULES["default"], 1.0)
    assert (metric.name, metric.shift, metric.secondary) == ("f1", "higher", True)
    assert metric.ci95 == pytest.approx(stats.ttest_1samp(3 + noise, 0).confidence_interval(), abs=0.1)


def test_lean_runs_get_students_intervals_that_allow_for_looks_and_metrics():
    baseline, idea = [1.0, 1.9, 0.4, 1.2, 2.2, 0.1], [3.0, 2.6, 2.9]
    arms = {"baseline": runs(a=baseline, b=baseline), "idea": runs(a=idea, b=idea)}
    metric, _ = further_metrics(arms, RULES["lean"], 0.3)
    test = stats.ttest_ind(idea, baseline)
    assert metric.ci95 == pytest.approx(test.confidence_interval(1 - 0.05 * 0.3))
    assert metric.ci_adjusted == pytest.approx(test.confidence_interval(1 - 0.05 * 0.3 / 2))
    assert metric.ci95[0] > 0 and metric.shift == "not shown"


def test_a_missing_value_takes_its_pair_with_it():
    arms = {"baseline": runs(a=[100.0, 1, 2, 3], own=[1, 2, 3, 4]), "idea": runs(a=[np.nan, 2, 3, 4])}
    arms["idea"][1] |= {"status": "diverged", "metrics": None}
    [metric] = further_metrics(arms, RULES["default"], 1.0)
    assert (metric.n_runs, metric.delta_mean, metric.ci95) == (2, 1.0, [None, None])


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["default", "lean"])
def test_a_metric_that_shares_the_scores_luck_is_seldom_called_shifted(protocol):
    counts = metric_study(0.5, protocol, 200)
    assert counts["shifted"] <= 14 and counts["covered"] >= 186
