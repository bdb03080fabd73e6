"""The unpaired scores of two arms, and Student's t-test on them. It takes noise to be roughly normal."""

import math
from functools import cached_property

import numpy as np

from raybench.stats.blocks import standard_error
from raybench.stats.pairs import Blocks, Scores

SAME_SCORE = 2.0**-22
"""Two scores that differ by less than this share of their size differ only by float32's rounding."""


def rounding_variance(scores: np.ndarray) -> float:
    """Return the variance that rounding to the smallest step between two of the scores would add.

    A few scores that were printed with few digits, or that count right answers, can agree by chance. Their
    true spread is then still about this large.
    """
    values = np.unique(scores)
    steps = np.diff(values)
    steps = steps[steps > SAME_SCORE * np.abs(values[1:])]
    with np.errstate(over="ignore"):
        return float(steps.min() ** 2 / 12) if steps.size else 0.0


class Samples:
    """The scores of two arms, of any two numbers of runs. A score that is None or not finite has diverged.

    The noise of one run is the pooled standard deviation, or the idea's own where that is larger. An arm
    whose runs all score the same counts as one run, since its seeds may change nothing. A diverged run counts
    as the worst finite score of either arm. If an arm has no finite score, `signs_only` is true and the test
    is Fisher's, on how often each arm diverged.

    Give blocks (runs × test blocks) only for a fixed test set. P-values and intervals then also allow for the
    luck of that set.

    >>> round(Samples([3.281, 3.280, 3.282, 3.281], [3.277, 3.276], lower_is_better=True).p_value(), 4)
    0.0028
    """

    def __init__(
        self,
        baseline: Scores,
        idea: Scores,
        lower_is_better: bool,
        baseline_blocks: Blocks | None = None,
        idea_blocks: Blocks | None = None,
    ) -> None:
        self.baseline, self.idea = np.asarray(baseline, dtype=float), np.asarray(idea, dtype=float)
        self.lower_is_better = lower_is_better
        self.sign = -1.0 if lower_is_better else 1.0
        """The sign of a difference that favours the idea."""
        self.n = self.idea.size
        if not (self.n and self.baseline.size):
            raise ValueError("each arm needs a score")
        sizes = [1 if _is_constant(arm) else arm.size for arm in (self.baseline, self.idea)]
        self.freedom = max(1, sum(sizes) - 2)
        self._blocks = baseline_blocks, idea_blocks

        finite = [arm[np.isfinite(arm)] for arm in (self.baseline, self.idea)]
        self.baseline_failures = self.baseline.size - finite[0].size
        self.idea_failures = self.n - finite[1].size
        self.baseline_mean, self.idea_mean = (float(arm.mean()) if arm.size else math.nan for arm in finite)
        self.in_units = all(arm.size for arm in finite)
        """Whether `mean` is in the metric's units, so that sizes and intervals mean something."""
        self.signs_only = not self.in_units and any(arm.size for arm in finite)
        self.mean, self.sd = -self.sign * self.excess_failures, math.nan
        if self.in_units:
            both = np.concatenate(finite)
            worst = both.max() if lower_is_better else both.min()
            others, own = (np.where(np.isfinite(arm), arm, worst) for arm in (self.baseline, self.idea))
            self.mean = float(own.mean() - others.mean())
            pooled = (_squares(others) + _squares(own)) / self.freedom
            self.sd = math.sqrt(max(pooled, _squares(own) / max(1, self.n - 1), rounding_variance(both)))
            if sum(sizes) == 2 or not self.sd:
                self.sd = math.inf
        self.gain = self.sign * self.mean
        """The difference of the means, signed so that a positive one favours the idea."""
        if self._block_differences is not None:
            self.freedom = max(1, min(self.freedom, self._block_differences.size - 1))
        self.error = math.hypot(
            self.sd * math.sqrt(sum(1 / size for size in sizes)), self.test_set_error or 0.0
        )
        """The standard error of `mean`."""

    @property
    def excess_failures(self) -> float:
        """The share of the idea's runs that diverged, less that of the baseline's."""
        return self.idea_failures / self.n - self.baseline_failures / self.baseline.size

    @property
    def repeats_baseline(self) -> bool:
        """Whether each of the idea's runs scored exactly as the baseline's run in the same place did."""
        return self.in_units and np.array_equal(self.idea, self.baseline[: self.n], equal_nan=True)

    def t(self, margin: float = 0.0) -> float:
        """Return by how many standard errors the idea is better than one that is `margin` worse."""
        lead = self.gain + (margin if self.in_units else 0.0)
        if self.in_units:
            return lead / self.error
        return math.copysign(math.inf, lead) if lead else 0.0

    def p_value(self, threshold: float = 0.05) -> float:
        """Return the two-sided p-value. It is never sampled, so `threshold` does not matter."""
        return min(1.0, 2 * self._tail(abs(self.t())))

    def p_no_worse(self, margin: float, threshold: float = 0.05) -> float:
        """Return the one-sided p-value against the idea being worse by `margin` or more."""
        return self._tail(self.t(margin))

    def interval(self, alpha: float) -> tuple[float, float]:
        """Return the differences that the test at `alpha` does not reject."""
        reach = self.t_reach(alpha) if self.in_units else math.inf
        return self.mean - reach, self.mean + reach

    def t_reach(self, alpha: float) -> float:
        """Return half the width of the interval at `alpha`."""
        from scipy.special import stdtrit

        return -float(stdtrit(self.freedom, alpha / 2)) * self.error if alpha else math.inf

    def within(self, margin: float, alpha: float) -> bool:
        """Return whether `interval(alpha)` lies inside ±`margin`, and both arms diverged equally often."""
        return self.in_units and not self.excess_failures and abs(self.mean) + self.t_reach(alpha) < margin

    @cached_property
    def _block_differences(self) -> np.ndarray | None:
        if self._blocks[0] is None or self._blocks[1] is None or not self.in_units:
            return None
        rows = [
            [row for row, score in zip(blocks, arm, strict=True) if row is not None and math.isfinite(score)]
            for blocks, arm in ((self._blocks[0], self.baseline), (self._blocks[1], self.idea))
        ]
        if not all(rows):
            return np.empty(0)
        baseline, idea = (np.asarray(arm, dtype=float).mean(axis=0) for arm in rows)
        return (idea - baseline)[np.isfinite(idea - baseline)]

    @cached_property
    def test_set_error(self) -> float | None:
        """The standard error that a fixed test set adds and no runs remove, or None if there is none."""
        return None if self._block_differences is None else standard_error(self._block_differences)

    def _tail(self, t: float) -> float:
        """Return the one-sided p-value of `t`."""
        from scipy.special import stdtr

        if self.in_units:
            return float(stdtr(self.freedom, -t))
        if t <= 0:
            return 1.0
        # One arm always diverged, which is the most extreme table that has this many failures.
        size = self.n if self.idea_failures == self.n else self.baseline.size
        failures = self.idea_failures + self.baseline_failures
        return math.comb(failures, size) / math.comb(self.n + self.baseline.size, size)


def _is_constant(scores: np.ndarray) -> bool:
    return bool(np.isfinite(scores).all()) and not rounding_variance(scores)


def _squares(scores: np.ndarray) -> float:
    with np.errstate(over="ignore"):  # A run that blew up can leave a score too large to square.
        return float(((scores - scores.mean()) ** 2).sum())
