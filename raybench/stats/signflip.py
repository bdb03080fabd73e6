"""The sign-flip test and its inversion, on plain differences.

Flipping the signs of a subset leaves the sum at least as large exactly when that subset's own sum is at
most zero. So every question here is one about subset sums: the one-sided p-value is the share of subsets
whose sum is at most zero, and the interval's lower end is the k-th smallest subset mean.
"""

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from statistics import NormalDist

import numpy as np

EXACT_UP_TO = 36
SUMMED_UP_TO = 12
"""The largest n at which a p-value adds up every subset, and does not meet in the middle."""
LISTED_UP_TO = 20
"""The largest n at which an interval lists every subset mean."""
GENERATOR_SEED = 0
"""The seed of the random sign patterns used beyond `EXACT_UP_TO`."""
FEWEST_PATTERNS = 99_999
_ENOUGH_HITS = 1_000
"""This many patterns in the tail fix a p-value to 3%, so drawing can stop (Besag and Clifford, 1991)."""
_BITS = 13
_BLOCK_CELLS = 1_000_000
_EPSILON = 2.0**-52

# Once glibc has freed a block this large it stops handing smaller ones back to the kernel. Without that,
# page faults are half the time of an exact test on 32 pairs.
np.empty(16 << 20, dtype=np.uint8)


def patterns_needed(threshold: float) -> int:
    """Return how many random sign patterns resolve a p-value near `threshold`."""
    return max(FEWEST_PATTERNS, math.ceil(20 / threshold))


def tail(x: np.ndarray, threshold: float = 0.05) -> float:
    """Return the one-sided p-value for a positive centre. Ties count against it."""
    if x.size <= EXACT_UP_TO:
        return _count_not_positive(x) / 2.0**x.size
    total, hits, drawn = x.sum(), 0, 0
    for sums, _ in _random_subset_sums(x, patterns_needed(threshold)):
        # Each pattern stands for itself and its negative, which makes twice this the two-sided p-value.
        hits += int(np.count_nonzero(sums <= 0) + np.count_nonzero(sums >= total))
        drawn += sums.size
        if hits >= _ENOUGH_HITS and drawn >= FEWEST_PATTERNS:
            break
    return min(1.0, (hits + 1 + int(total <= 0)) / (2 * (drawn + 1)))


def interval(d: np.ndarray, alpha: float) -> tuple[float, float]:
    """Return the centres that the two-sided test at `alpha` does not reject. An end may be infinite."""
    if d.size > EXACT_UP_TO:
        return _sampled_interval(d, alpha)
    k = rank(d.size, alpha)
    if k == 0:
        return -math.inf, math.inf
    if d.size > LISTED_UP_TO:
        return _search_lower_end(d, k), -_search_lower_end(-d, k)
    means = subset_sums(d)[1:] / subset_sizes(d.size)[1:]
    means.partition((k - 1, means.size - k))
    return float(means[k - 1]), float(means[-k])


def rank(n: int, alpha: float) -> int:
    """Return how many of the 2ⁿ sign patterns each tail of the test at `alpha` may hold."""
    return math.floor(min(alpha, 1.0) * 2.0 ** (n - 1))


def subset_sums(x: np.ndarray) -> np.ndarray:
    """Return the sums of all subsets of the last axis. Bit i of a position says whether x[i] is in."""
    n = x.shape[-1]
    if n <= 8:
        return x @ _membership(n)
    low, high = subset_sums(x[..., : n // 2]), subset_sums(x[..., n // 2 :])
    return (high[..., :, None] + low[..., None, :]).reshape(*x.shape[:-1], -1)


@lru_cache(maxsize=8)
def subset_sizes(n: int) -> np.ndarray:
    return subset_sums(np.ones(n))


@cache
def _membership(n: int) -> np.ndarray:
    return ((np.arange(2**n) >> np.arange(n)[:, None]) & 1).astype(float)


def _count_not_positive(x: np.ndarray) -> int:
    """Count the subsets of `x`, the empty one included, whose sum is at most zero."""
    if x.size <= SUMMED_UP_TO:
        return int(np.count_nonzero(subset_sums(x) <= 0))
    # The same count as of subsets of |x| that fit in the negatives' total, where what is too large drops out.
    room = -x[x < 0].sum() * (1 + x.size * _EPSILON)
    sizes = np.sort(np.abs(x))
    sizes = sizes[: sizes.searchsorted(room, "right")]
    left, spare = _sorted_sums(sizes[::2], room), room - _sorted_sums(sizes[1::2], room)[::-1]
    # Count the pairs with left <= spare by one merge: such floats order as their bits do, and a last bit
    # says which side each came from.
    merged = np.concatenate([left, spare]).view(np.uint64)
    merged <<= 1
    merged[left.size :] |= 1
    merged.sort(kind="stable")
    return int(np.flatnonzero((merged & 1).astype(bool)).sum()) - spare.size * (spare.size - 1) // 2


def _sorted_sums(sizes: np.ndarray, most: float) -> np.ndarray:
    """Return the subset sums of `sizes`, none of which is negative, in order and up to `most`.

    NumPy's stable sort merges runs that are in order. That takes a third of the time that one sort of all the
    sums does on some processors.
    """
    sums = np.sort(subset_sums(sizes[:8]))
    sums = sums[: sums.searchsorted(most, "right")]
    for size in sizes[8:]:
        more = sums + size
        sums = np.concatenate([sums, more[: more.searchsorted(most, "right")]])
        sums.view(np.uint64).sort(kind="stable")
    return sums


def _search_lower_end(d: np.ndarray, k: int) -> float:
    """Find the k-th smallest subset mean from below, to within 1e-6 of the distance from the median to it."""
    normal, patterns = NormalDist(), 2.0**d.size

    def probit(count: float) -> float:
        return normal.inv_cdf(min(count, patterns - 0.5) / patterns)

    def excess(centre: float) -> float:
        # On the probit scale the count is nearly straight in the centre, so secants converge in a few steps.
        return probit(_count_not_positive(d - centre)) - probit(k + 0.5)

    low, high = float(d.min()), float(d.mean())
    if low >= high or (below := excess(low)) > 0:
        return low
    z = max(-probit(k + 0.5), 1e-9)
    above, moved, median = z, 0, float(np.median(d))
    # Begin on either side of where a normal approximation puts it.
    reach = z * float(d.std()) / math.sqrt(max(d.size - z * z, 1.0))
    guesses = [high - 1.02 * reach, high - 0.9 * reach]
    for step in range(2_000):
        if high - low <= max(1e-6 * abs(median - low), 4 * math.ulp(low)):
            break
        # Tied scores make the count a staircase, on which only halving is sure to close in.
        share = 0.5 if step >= 12 else min(max(below / (below - above), 1e-4), 1 - 1e-4)
        centre = guesses[step] if step < 2 and low < guesses[step] < high else low + share * (high - low)
        if (found := excess(centre)) > 0:
            high, above, below, moved = centre, found, below / 2 if moved > 0 else below, 1
        else:
            low, below, above, moved = centre, found, above / 2 if moved < 0 else above, -1
    return low


def _sampled_interval(d: np.ndarray, alpha: float) -> tuple[float, float]:
    patterns = patterns_needed(alpha)
    k = min(math.floor(alpha * (patterns + 1)), patterns)
    total, lowest, highest = d.sum(), np.empty(0), np.empty(0)
    for sums, sizes in _random_subset_sums(d, patterns):
        with np.errstate(divide="ignore", invalid="ignore"):
            inside, outside = sums / sizes, (total - sums) / (d.size - sizes)
        # A subset and its complement lie on opposite sides of the mean.
        lowest = _smallest(np.concatenate([lowest, np.fmin(inside, outside)]), k)
        highest = _smallest(np.concatenate([highest, -np.fmax(inside, outside)]), k)
    return float(lowest.max()), -float(highest.max())


def _smallest(values: np.ndarray, k: int) -> np.ndarray:
    return values if values.size <= k else np.partition(values, k - 1)[:k]


def _random_subset_sums(x: np.ndarray, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of the sums and sizes of `count` random subsets, looked up `_BITS` members at a time."""
    tables = [subset_sums(x[start : start + _BITS]) for start in range(0, x.size, _BITS)]
    block = 0
    while count > 0:
        # Later blocks are not kept: there can be thousands, and they would push the first ones out.
        picks, sizes = (_kept_subsets if block < 4 else _draw_subsets)(x.size, block)
        sums = tables[0].take(picks[0, :count], mode="wrap")
        for table, pick in zip(tables[1:], picks[1:], strict=True):
            sums += table.take(pick[:count], mode="wrap")
        yield sums, sizes[:count]
        count, block = count - sums.size, block + 1


def _draw_subsets(n: int, block: int) -> tuple[np.ndarray, np.ndarray]:
    widths = [min(_BITS, n - start) for start in range(0, n, _BITS)]
    size = min(FEWEST_PATTERNS, max(1_000, _BLOCK_CELLS // len(widths)))
    # The raw stream, since NumPy promises that it alone stays the same between versions.
    raw = np.random.PCG64([GENERATOR_SEED, block]).random_raw(len(widths) * size).reshape(len(widths), size)
    picks = (raw >> (64 - np.array(widths, dtype=np.uint64))[:, None]).view(np.int64)
    return picks, np.bitwise_count(picks).sum(axis=0, dtype=float)


_kept_subsets = lru_cache(maxsize=8)(_draw_subsets)
