"""The statistics of a comparison, as its document holds them. Sweeps, `compare` and `audit` share these."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from raybench.analysis.document import (
    AdjustedStatistics,
    BenchReport,
    Costs,
    Divergences,
    PlainStatistics,
    ScoreSummary,
    SeedsNeeded,
    UnpairedStatistics,
    WorstSeed,
)
from raybench.protocol.design import ALPHA
from raybench.protocol.outcome import WINS
from raybench.protocol.rules import Rules
from raybench.stats import power, signflip
from raybench.stats.pairs import Pairs
from raybench.stats.unpaired import Samples

_V1_WORDS = {"helps": "idea better (significant)", "harms": "idea worse (significant)"}


def summarise_scores(scores: Sequence[float | None] | np.ndarray) -> ScoreSummary:
    """Return the mean and the standard deviation of the finite scores, beside all the scores."""
    values = np.asarray(scores, dtype=float)
    finite = values[np.isfinite(values)]
    with np.errstate(over="ignore"):
        mean, std = (finite.mean(), finite.std()) if finite.size else (None, None)
    return ScoreSummary(mean=mean, std=std, n=values.size, per_seed=values.tolist())


def plain_statistics(pairs: Pairs | Samples, seeds: Sequence[Any], rules: Rules) -> PlainStatistics:
    """Return the statistics that follow from the scores alone. `seeds` names the idea's runs, in order."""
    # Where only signs can be tested, nothing in the metric's units is known.
    unit = 1.0 if pairs.in_units else math.nan
    percent = 100 / abs(pairs.baseline_mean) if pairs.baseline_mean else math.nan
    if isinstance(pairs, Pairs):
        mde, changes = power.mde(pairs.sd, pairs.n), pairs.idea - pairs.baseline
        own = PlainStatistics(
            n_pairs=pairs.n,
            per_seed_diffs=(unit * pairs.d).tolist(),
            idea_wins=pairs.wins,
            p_value=pairs.p_value() if rules.exact_test else pairs.p_value_v1(),
            p_exact=None if rules.exact_test else pairs.p_value(),
            generator_seed=signflip.GENERATOR_SEED if _is_sampled(pairs, rules) else None,
        )
        worst = int((pairs.sign * pairs.d).argmin())
    else:
        mde, changes = pairs.t_reach(ALPHA), pairs.idea - pairs.baseline_mean
        terms = UnpairedStatistics(
            n_baseline=pairs.baseline.size,
            n_idea=pairs.n,
            sd=pairs.sd,
            error=pairs.error,
            freedom=pairs.freedom,
        )
        own = PlainStatistics(p_value=pairs.p_value(), unpaired=terms)
        worst = int((pairs.sign * pairs.idea).argmin())
    if pairs.idea_failures:
        worst = int(np.isfinite(pairs.idea).argmin())
    return PlainStatistics(
        **own.model_dump(exclude_unset=True),
        delta_mean=unit * pairs.mean,
        delta_rel_pct=unit * pairs.mean * percent,
        failures=Divergences(baseline=pairs.baseline_failures, idea=pairs.idea_failures),
        ci95=[unit * end for end in pairs.interval(ALPHA)],
        mde=unit * mde,
        mde_rel_pct=unit * mde * percent,
        mde80=unit * _detectable(pairs, ALPHA),
        test_set_error=pairs.test_set_error,
        worst_seed=WorstSeed(seed=seeds[worst], diff=changes[worst]),
        failure_rate_bound=power.failure_rate_bound(pairs.idea_failures, pairs.n),
    )


def adjusted_statistics(
    pairs: Pairs | Samples,
    verdict: str,
    rules: Rules,
    *,
    p_adjusted: float,
    alpha: float,
    comparisons: int,
    replication: int | None = None,
    claim: str | None = "better",
    margin: float | None = None,
    cross_check: Pairs | Samples | None = None,
) -> AdjustedStatistics:
    """Return the statistics that go with a verdict. `alpha` is the two-sided level that it was held to."""
    ends = (math.nan, math.nan)
    if pairs.in_units:
        ends = pairs.interval(alpha)
        if cross_check is not None:
            low, high = cross_check.interval(alpha) if cross_check.in_units else (-math.inf, math.inf)
            ends = min(ends[0], low), max(ends[1], high)
        boundary = -pairs.sign * (margin or 0.0) if claim == "no-worse" else 0.0
        ends = _agreeing(ends, pairs, verdict, boundary, _is_sampled(pairs, rules))
    needed = None
    if verdict == "inconclusive" and pairs.in_units and 0 < pairs.sd < math.inf:
        # Another replication takes the next share of the lake's budget.
        shares = rules.alpha_shares(comparisons, replication + 1 if replication else None)
        needed = _seeds_needed(pairs, margin, (2 if claim == "no-worse" else 1) * ALPHA / shares)
    return AdjustedStatistics(
        p_adjusted=p_adjusted,
        ci_adjusted=[*ends],
        alpha_adjusted=alpha,
        mde80_adjusted=_detectable(pairs, alpha) if pairs.in_units else None,
        comparisons=comparisons,
        claim=claim,
        margin=margin,
        verdict=v1_wording(verdict),
        system_worked=verdict == "helps",
        seeds_needed=needed,
    )


def v1_wording(verdict: str) -> str:
    """Return the words that protocol v1 has for a verdict."""
    return _V1_WORDS.get(verdict, "no significant win")


def cost_ratio(report: BenchReport) -> Costs:
    """Return each of the idea's costs divided by the baseline's, where both are known."""
    baseline = report.baseline.cost.amounts()
    ratios = {
        name: own / theirs
        for name, own in report.idea.cost.amounts().items()
        if own and (theirs := baseline[name])
    }
    return Costs(**ratios)


def _is_sampled(pairs: Pairs | Samples, rules: Rules) -> bool:
    return not rules.exact_test or (rules.paired and pairs.n > signflip.EXACT_UP_TO)


def _detectable(pairs: Pairs | Samples, alpha: float) -> float:
    if isinstance(pairs, Samples):
        return power.t_detectable(pairs.error, pairs.freedom, alpha)
    return power.detectable(pairs.sd, pairs.n, alpha, pairs.test_set_error or 0.0)


def _agreeing(
    ends: tuple[float, float], pairs: Pairs | Samples, verdict: str, boundary: float, sampled: bool
) -> tuple[float, float]:
    """Move the interval to the verdict's side of the `boundary` that the claim had to clear."""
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


def _seeds_needed(pairs: Pairs | Samples, margin: float | None, alpha: float) -> SeedsNeeded:
    """Aim for the margin if these seeds were too few for it, and else for half of what they can find."""
    seen, error = _detectable(pairs, ALPHA), pairs.test_set_error or 0.0
    effect = (seen if math.isfinite(seen) else pairs.sd) / 2
    if margin and margin < _detectable(pairs, alpha):
        effect = margin
    seeds = power.seeds_needed(effect, pairs.sd, alpha, error, paired=isinstance(pairs, Pairs))
    return SeedsNeeded(effect=effect, seeds=seeds)
