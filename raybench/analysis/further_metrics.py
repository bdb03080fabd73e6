"""Compares the two arms on the metrics that their runs reported beside the one that decides."""

from collections.abc import Mapping, Sequence

import numpy as np

from raybench.analysis.document.further_metrics import FurtherMetric
from raybench.analysis.evidence import Row
from raybench.protocol.design import ALPHA
from raybench.protocol.outcome import ROLES, Role
from raybench.protocol.rules import Rules


def further_metrics(runs: Mapping[Role, Sequence[Row]], rules: Rules, weight: float) -> list[FurtherMetric]:
    """Compare each metric that both arms have, unless it is one number in all runs, as a setting is.

    `weight` is the share of the error budget of the look that these runs belong to. A metric that moves with
    the deciding one inherits the luck that ended the comparison there, so a plain interval would cover it
    too seldom.
    """
    values = {role: _by_name(runs[role]) for role in ROLES}
    both = {
        name: (own, values["idea"][name])
        for name, own in values["baseline"].items()
        if name in values["idea"]
    }
    varying = {name: arms for name, arms in both.items() if np.unique(np.concatenate(arms)).size > 1}
    return [_compared(name, *arms, rules, weight, len(varying)) for name, arms in varying.items()]


def _by_name(runs: Sequence[Row]) -> dict[str, np.ndarray]:
    """Return each metric's value in every run, which is NaN where a run diverged or gave none."""
    values: dict[str, np.ndarray] = {}
    for position, run in enumerate(runs):
        for metric in (run["metrics"] or ()) if run["status"] == "ok" else ():
            values.setdefault(metric["name"], np.full(len(runs), np.nan))[position] = metric["value"]
    return values


def _compared(
    name: str, baseline: np.ndarray, idea: np.ndarray, rules: Rules, weight: float, metrics: int
) -> FurtherMetric:
    # With no direction there is no worst value for a missing one to count as.
    kept = np.isfinite(baseline), np.isfinite(idea)
    if rules.paired:
        kept = (kept[0] & kept[1],) * 2
    baseline, idea = baseline[kept[0]], idea[kept[1]]
    metric = FurtherMetric(name=name, n_runs=idea.size)
    if not (idea.size and baseline.size > 1):
        return metric
    test = rules.test(baseline, idea, False)
    return FurtherMetric(
        name=name,
        baseline_mean=test.baseline_mean,
        idea_mean=test.idea_mean,
        delta_mean=test.mean,
        ci95=[*test.interval((weight or 1.0) * ALPHA)],
        ci_adjusted=[*test.interval(weight * ALPHA / metrics)],
        n_runs=idea.size,
    )
