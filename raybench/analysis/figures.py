"""The figures of a comparison. Sweeps, `compare` and `audit` all get theirs here."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from raybench.analysis.document import COSTS, comparison_verdict, strict
from raybench.protocol.design import ALPHA
from raybench.protocol.outcome import WINS
from raybench.stats import power, signflip
from raybench.stats.pairs import Pairs


def score_figures(scores: Sequence[float | None] | np.ndarray) -> dict[str, Any]:
    values = np.asarray(scores, dtype=float)
    finite = values[np.isfinite(values)]
    with np.errstate(over="ignore"):
        mean, std = (finite.mean(), finite.std()) if finite.size else (None, None)
    return strict({"mean": mean, "std": std, "n": values.size, "per_seed": values})


def plain_figures(pairs: Pairs, seeds: Sequence[Any], *, v1: bool = False) -> dict[str, Any]:
    """What follows from the pairs alone, whatever else was tested."""
    # Signs have no units, so nothing that is in the metric's units can be said of them.
    unit = 1.0 if pairs.in_units else math.nan
    percent = 100 / abs(pairs.baseline_mean) if pairs.baseline_mean else math.nan
    mde = unit * power.mde(pairs.sd, pairs.n)
    worst = int((pairs.sign * pairs.d).argmin())
    if pairs.idea_failures:
        worst = int(np.isfinite(pairs.idea).argmin())
    figures = {
        "n_pairs": pairs.n,
        "per_seed_diffs": unit * pairs.d,
        "delta_mean": unit * pairs.mean,
        "delta_rel_pct": unit * pairs.mean * percent,
        "idea_wins": pairs.wins,
        "failures": {"baseline": pairs.baseline_failures, "idea": pairs.idea_failures},
        "p_value": pairs.p_value_v1() if v1 else pairs.p_value(),
        "p_exact": pairs.p_value() if v1 else None,
        "ci95": [unit * end for end in pairs.interval(ALPHA)],
        "mde": mde,
        "mde_rel_pct": mde * percent,
        "mde80": unit * _detectable(pairs, ALPHA),
        "test_set_error": pairs.test_set_error,
        "generator_seed": signflip.GENERATOR_SEED if v1 or pairs.n > signflip.EXACT_UP_TO else None,
        "worst_seed": {"seed": seeds[worst], "diff": pairs.idea[worst] - pairs.baseline[worst]},
        "failure_rate_bound": power.failure_rate_bound(pairs.idea_failures, pairs.n),
    }
    return strict(figures)


def decided_figures(
    pairs: Pairs,
    verdict: str,
    *,
    p_adjusted: float,
    alpha: float,
    comparisons: int,
    replication: int | None = None,
    claim: str = "better",
    margin: float | None = None,
    cross_check: Pairs | None = None,
    v1: bool = False,
) -> dict[str, Any]:
    """The figures that go with a verdict. `alpha` is the two-sided level that it was held to."""
    ends = (math.nan, math.nan)
    if pairs.in_units:
        ends = pairs.interval(alpha)
        if cross_check is not None:
            low, high = cross_check.interval(alpha) if cross_check.in_units else (-math.inf, math.inf)
            ends = min(ends[0], low), max(ends[1], high)
        boundary = -pairs.sign * (margin or 0.0) if claim == "no-worse" else 0.0
        ends = _agreeing(ends, pairs, verdict, boundary, sampled=v1 or pairs.n > signflip.EXACT_UP_TO)
    needed = None
    if verdict == "inconclusive" and pairs.in_units and pairs.sd > 0:
        # Another replication takes the next share of the lake's budget.
        shares = 1 if v1 else (replication + 1) * (replication + 2) if replication else comparisons
        level = (2 if claim == "no-worse" else 1) * ALPHA / shares
        needed = _seeds_needed(pairs, margin, level)
    figures = {
        "p_adjusted": p_adjusted,
        "ci_adjusted": ends,
        "alpha_adjusted": alpha,
        "mde80_adjusted": _detectable(pairs, alpha) if pairs.in_units else None,
        "comparisons": comparisons,
        "claim": claim,
        "margin": margin,
        **comparison_verdict(verdict),
        "seeds_needed": needed,
    }
    return strict(figures)


def cost_ratio(report: dict[str, Any]) -> dict[str, float | None]:
    idea, baseline = report["idea"]["cost"], report["baseline"]["cost"]
    return strict({key: idea[key] / baseline[key] if idea[key] and baseline[key] else None for key in COSTS})


def _detectable(pairs: Pairs, alpha: float) -> float:
    return power.detectable(pairs.sd, pairs.n, alpha, pairs.test_set_error or 0.0)


def _agreeing(
    ends: tuple[float, float], pairs: Pairs, verdict: str, boundary: float, sampled: bool
) -> tuple[float, float]:
    """The interval, on the verdict's side of the `boundary` that the claim had to clear."""
    low, high = ends
    if verdict == "inconclusive":
        # A rule beyond the test, such as diverging more often, can withhold a claim that the pairs support.
        if boundary == 0 or (low > boundary) == (pairs.sign > 0):
            return min(low, boundary), max(high, boundary)
    elif sampled and verdict in (*WINS, "harms") and low <= boundary <= high:
        # Two samples of sign patterns can fall on either side of a borderline p-value.
        above = pairs.mean > boundary
        nudge = 1e-9 * (high - low if math.isfinite(high - low) else pairs.sd)
        return (boundary + nudge, high) if above else (low, boundary - nudge)
    return low, high


def _seeds_needed(pairs: Pairs, margin: float | None, alpha: float) -> dict[str, Any]:
    """For the margin, unless these seeds were enough for that; and then for half of what they can find."""
    seen, error = _detectable(pairs, ALPHA), pairs.test_set_error or 0.0
    effect = (seen if math.isfinite(seen) else pairs.sd) / 2
    if margin and margin < _detectable(pairs, alpha):
        effect = margin
    return {"effect": effect, "seeds": power.seeds_needed(effect, pairs.sd, alpha, error)}
