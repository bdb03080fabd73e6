"""The paired scores of two arms, and every test made on them."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from raybench.stats import signflip
from raybench.stats.blocks import standard_error

Scores = Sequence[float | None] | np.ndarray
Blocks = Sequence[Sequence[float | None] | None] | np.ndarray

V1_PATTERNS = 20_000


def rounding_slack(baseline: np.ndarray, idea: np.ndarray) -> np.ndarray:
    """Return how far rounding alone can have moved each difference. Seeds run along the last axis.

    A sum of differences within its own members' slack of zero is a tie. One slack for all sums would let a
    single huge score turn the differences on every other seed into ties.
    """
    both = np.concatenate([baseline, idea], axis=-1)
    with np.errstate(over="ignore"):
        single = (both.astype(np.float32) == both).all(axis=-1, keepdims=True)
        if single.any():
            # Counts and short binary fractions fit float32 without having been rounded to it.
            single &= (both * 256 != np.rint(both * 256)).any(axis=-1, keepdims=True)
    epsilon = np.where(single, 2.0**-23, baseline.shape[-1] * 2.0**-52)
    return epsilon * np.abs(baseline) + epsilon * np.abs(idea)


class Pairs:
    """The scores of two arms on the same seeds. A score that is None or not finite is a diverged run.

    `d` is idea minus baseline. A diverged arm loses its pair by the largest finite |d|, and two of them tie.
    If there is no such |d| to lose by, `d` holds only signs and `signs_only` is true.

    Give blocks (seeds × test blocks) only for a fixed test set. P-values and intervals then also allow for
    the luck of that set, which is the same on every seed.

    >>> Pairs([3, 4, 5, 6, 7, 8], [2, 2, 4, 3, 5, 7], lower_is_better=True).p_value()
    0.03125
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
        if self.baseline.ndim != 1 or self.baseline.shape != self.idea.shape or not self.baseline.size:
            raise ValueError(f"scores of shapes {self.baseline.shape} and {self.idea.shape} are not pairs")
        if (baseline_blocks is None) != (idea_blocks is None):
            raise ValueError("give test blocks for both arms or for neither")
        self.lower_is_better = lower_is_better
        self.sign = -1.0 if lower_is_better else 1.0
        """The sign of a difference that favours the idea."""
        self.n = self.baseline.size
        self._blocks = baseline_blocks, idea_blocks

        baseline_ok, idea_ok = np.isfinite(self.baseline), np.isfinite(self.idea)
        self.baseline_failures = self.n - int(np.count_nonzero(baseline_ok))
        self.idea_failures = self.n - int(np.count_nonzero(idea_ok))
        self.finite = baseline_ok & idea_ok
        self.signs_only = False
        kept = self.baseline, self.idea
        if self.baseline_failures or self.idea_failures:
            kept = np.where(self.finite, self.baseline, 0.0), np.where(self.finite, self.idea, 0.0)
        self.d = kept[1] - kept[0]
        self._slack = rounding_slack(*kept)
        if (lone := baseline_ok != idea_ok).any():
            widest = int(np.abs(self.d).argmax())
            self.signs_only = not self.d[widest]
            loss = abs(self.d[widest]) or 1.0
            self.d[lone] = np.where(idea_ok[lone], self.sign * loss, -self.sign * loss)
            self._slack[lone] = self._slack[widest]
            if self.signs_only:
                self._slack[:] = 0.0
        self.mean = float(self.d.sum()) / self.n
        self.gain = self.sign * self.mean
        """The mean difference, signed so that a positive one favours the idea."""

    @property
    def baseline_mean(self) -> float:
        """The baseline's mean over the seeds that did not diverge, or NaN if all did."""
        return _finite_mean(self.baseline)

    @property
    def idea_mean(self) -> float:
        return _finite_mean(self.idea)

    @property
    def excess_failures(self) -> float:
        """The share of the idea's runs that diverged, less that of the baseline's."""
        return (self.idea_failures - self.baseline_failures) / self.n

    @property
    def all_zero(self) -> bool:
        """Whether the arms scored the same on every seed. Arms that only ever diverged show nothing."""
        return not self.d.any() and bool(self.finite.any())

    @property
    def in_units(self) -> bool:
        """Whether `d` is in the metric's units, so that sizes and intervals mean something."""
        return not self.signs_only and bool(self.finite.any())

    @property
    def wins(self) -> int:
        return int(np.count_nonzero(self.sign * self.d > 0))

    @property
    def sd(self) -> float:
        with np.errstate(over="ignore"):  # A run that blew up can leave a score too large to square.
            return float(self.d.std(ddof=1)) if self.n > 1 else math.nan

    def p_value(self, threshold: float = 0.05) -> float:
        """Return the two-sided p-value. Beyond 36 pairs it is sampled, finely enough for `threshold`."""
        return min(1.0, 2 * self._tail(math.copysign(1.0, self.mean) * self.d, threshold))

    def p_no_worse(self, margin: float, threshold: float = 0.05) -> float:
        """Return the one-sided p-value against the idea being worse by `margin` or more.

        At level α it agrees with `interval(2α)`.
        """
        # Signs have no units to measure a margin in, so they must favour the idea outright.
        return self._tail(self.sign * self.d + (0.0 if self.signs_only else margin), 2 * threshold)

    def interval(self, alpha: float) -> tuple[float, float]:
        """Return the mean differences that the test at `alpha` does not reject. An end may be infinite."""
        low, high = signflip.interval(self.d, alpha)
        if self.test_set_error is not None and self.n > 1:
            reach = self.t_reach(alpha)
            low, high = min(low, self.mean - reach), max(high, self.mean + reach)
        # An end that misses zero only by rounding is a tie, as the test counts it.
        slack = float(self._slack.max())
        if 0 < low <= slack and 2 * self._tail(self.d, alpha) > alpha:
            low = 0.0
        if 0 < -high <= slack and 2 * self._tail(-self.d, alpha) > alpha:
            high = 0.0
        return low, high

    def t_reach(self, alpha: float) -> float:
        """Return half the width of Student's interval at `alpha`, allowing for a fixed test set."""
        from scipy.special import stdtrit

        error, freedom = self._t_error()
        return -float(stdtrit(freedom, alpha / 2)) * error

    def within(self, margin: float, alpha: float) -> bool:
        """Return whether `interval(alpha)` lies inside ±`margin`, and both arms diverged equally often."""
        if not self.in_units or self.baseline_failures != self.idea_failures:
            return False
        # Two one-sided tests answer this in a fraction of the time that finding the ends takes.
        return abs(self.mean) < margin and all(
            2 * self._tail(margin + side * self.d, alpha) <= alpha for side in (1, -1)
        )

    def p_value_v1(self, ties: bool = True) -> float:
        """Return protocol v1's p-value: the share of 20,000 fixed sign patterns that reach the |mean|."""
        flipped = _v1_flips(self.n)
        x = math.copysign(1.0, self.mean) * self.d + (-self._slack if ties else self._slack)
        return int(np.count_nonzero((flipped @ x <= 0) | (~flipped @ x <= 0))) / V1_PATTERNS

    @cached_property
    def _block_differences(self) -> np.ndarray | None:
        if self._blocks[0] is None or self._blocks[1] is None or not self.in_units:
            return None
        rows = [
            np.asarray(idea, dtype=float) - np.asarray(baseline, dtype=float)
            for baseline, idea, finite in zip(self._blocks[0], self._blocks[1], self.finite, strict=True)
            if finite and baseline is not None and idea is not None
        ]
        means = np.mean(rows, axis=0) if rows else np.empty(0)
        return means[np.isfinite(means)]

    @cached_property
    def test_set_error(self) -> float | None:
        """The standard error that a fixed test set adds and no seeds remove, or None if there is none."""
        return None if self._block_differences is None else standard_error(self._block_differences)

    def _t_error(self) -> tuple[float, int]:
        if self._block_differences is None or self.test_set_error is None:
            return self.sd / math.sqrt(self.n), self.n - 1
        freedom = max(1, min(self.n, self._block_differences.size) - 1)
        return math.hypot(self.sd / math.sqrt(self.n), self.test_set_error), freedom

    def _tail(self, x: np.ndarray, threshold: float) -> float:
        """Return the one-sided p-value for a positive centre of `x`, which is `d` signed and shifted."""
        p = signflip.tail(x - self._slack, threshold)
        if self.test_set_error is None or self.n == 1:
            return p
        from scipy.special import stdtr

        error, freedom = self._t_error()
        return max(p, float(stdtr(freedom, -x.mean() / error))) if error else p


def _finite_mean(scores: np.ndarray) -> float:
    finite = scores[np.isfinite(scores)]
    return float(finite.mean()) if finite.size else math.nan


@lru_cache(maxsize=4)
def _v1_flips(n: int) -> np.ndarray:
    return np.random.default_rng(0).choice([-1, 1], size=(V1_PATTERNS, n)) < 0
