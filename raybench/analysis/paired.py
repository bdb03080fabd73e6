"""Recomputes the paired statistics of every comparison in a lake from its runs, in batches."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl

from raybench.protocol.design import ALPHA
from raybench.protocol.outcome import ROLES
from raybench.protocol.rules import RULES
from raybench.stats import power, signflip
from raybench.stats.pairs import Pairs, rounding_slack

KEYS = ("sweep_id", "track", "idea")
_STATISTICS = ("delta_mean", "sd", "idea_wins", "p_value", "mde", "mde80")
_BATCH_CELLS = 1 << 18
_THREADED_ABOVE = 24
_EXACT_PROTOCOLS = [name for name, rules in RULES.items() if rules.exact_test]
_UNPAIRED = [name for name, rules in RULES.items() if not rules.paired]
_FIXED = pl.col("sampling").eq_missing("fixed") & pl.col("protocol").is_in(_EXACT_PROTOCOLS)


def paired_deltas(verdicts: pl.LazyFrame, runs: pl.LazyFrame) -> pl.LazyFrame:
    """Pair the two arms' test scores on each seed of each verdict.

    A diverged arm's score is null, and it loses its pair by the comparison's largest finite difference. If
    there is no such difference, that pair's `delta` is null. A lean verdict has no pairs, and is left out.

    Args:
        verdicts: Rows of a lake's `verdicts` table, such as `lake.verdicts` or `lake.standings`.
        runs: The same lake's `runs` table. A verdict is left out unless all its runs are there.

    Returns:
        A lazy frame with a row for each pair, and the columns `sweep_id`, `track`, `idea`,
        `lower_is_better`, `seed`, `baseline_score`, `idea_score` and `delta`, which is idea minus baseline.
    """
    scores = pl.col("baseline_score"), pl.col("idea_score")
    difference = scores[1] - scores[0]
    favourable = pl.when("lower_is_better").then(-1.0).otherwise(1.0)
    loss = favourable * difference.abs().max().over(KEYS).replace(0.0, None)
    delta = (
        pl.when(scores[0].is_null() == scores[1].is_null())
        .then(difference.fill_null(0.0))
        .otherwise(pl.when(scores[0].is_null()).then(loss).otherwise(-loss))
    )
    columns = (*KEYS, "lower_is_better", "seed", *scores)
    return _pairs(verdicts, runs, ["seed"]).select(*columns, delta=delta)


def paired_statistics(verdicts: pl.LazyFrame, runs: pl.LazyFrame, *, intervals: bool = False) -> pl.DataFrame:
    """Recompute the plain statistics of each verdict from its runs.

    Nothing is adjusted for looks or other comparisons, and the p-value is never protocol v1's sampled one.
    A lean verdict has no pairs, and is left out.

    Args:
        verdicts: Rows of a lake's `verdicts` table, such as `lake.verdicts` or `lake.standings`.
        runs: The same lake's `runs` table. A verdict is left out unless all its runs are there.
        intervals: Whether to add the 95% interval as `ci_low` and `ci_high`. From 21 to 36 pairs this
            takes ten times as long.

    Returns:
        A frame with a row for each verdict, and the columns `sweep_id`, `track`, `idea`, `n_pairs`,
        `baseline_failures`, `idea_failures`, `delta_mean`, `sd`, `idea_wins`, `p_value`, `mde` and `mde80`.
    """
    any_fixed = verdicts.select(_FIXED.any()).collect().item()
    pairs = _pairs(verdicts, runs, ["test_blocks"] if any_fixed else []).collect()
    groups = pairs.group_by(KEYS, maintain_order=True).agg(
        pl.first("lower_is_better"),
        pl.first("fixed"),
        n_pairs=pl.len().cast(pl.Int64),
        **{f"{role}_failures": pl.col(f"{role}_score").null_count().cast(pl.Int64) for role in ROLES},
    )
    sizes, lower = groups["n_pairs"].to_numpy(), groups["lower_is_better"].to_numpy()
    starts = np.cumsum(sizes) - sizes
    baseline, idea = (pairs[f"{role}_score"].to_numpy() for role in ROLES)
    special = groups.select(pl.col("fixed") | (pl.sum_horizontal("^.*_failures$") > 0)).to_series().to_numpy()

    names = (*_STATISTICS, "ci_low", "ci_high") if intervals else _STATISTICS
    computed = np.full((len(names), groups.height), np.nan)
    for n in np.unique(sizes).tolist():
        rows = np.flatnonzero((sizes == n) & ~special)
        cells = starts[rows, None] + np.arange(n)
        computed[: len(_STATISTICS), rows] = _batch(baseline[cells], idea[cells], lower[rows])
    for row in np.flatnonzero(special | intervals).tolist():
        start, n = int(starts[row]), int(sizes[row])
        fixed = groups["fixed"][row]
        blocks = [pairs[f"{role}_test_blocks"].slice(start, n).to_list() for role in ROLES if fixed]
        one = Pairs(baseline[start : start + n], idea[start : start + n], lower[row], *blocks)
        if special[row]:
            computed[: len(_STATISTICS), row] = _single(one)
        if intervals and one.in_units:
            computed[len(_STATISTICS) :, row] = one.interval(ALPHA)
    computed[~np.isfinite(computed)] = np.nan
    columns = (
        pl.Series(name, values, nan_to_null=True) for name, values in zip(names, computed, strict=True)
    )
    result = groups.drop("lower_is_better", "fixed").with_columns(columns)
    return result.with_columns(pl.col("idea_wins").cast(pl.Int64))


def _pairs(verdicts: pl.LazyFrame, runs: pl.LazyFrame, extra: list[str]) -> pl.LazyFrame:
    """Join each comparison's baseline and idea runs side by side, in the order of their seeds."""
    ids = [f"{role}_run_ids" for role in ROLES]
    pairs = (
        verdicts.filter(pl.col(ids[0]).list.len() > 0, ~pl.col("protocol").is_in(_UNPAIRED).fill_null(False))
        .select(*KEYS, "lower_is_better", *ids, fixed=_FIXED)
        .with_row_index("row")
        .explode(ids)
    )
    score = pl.when(pl.col("status") == "ok", pl.col("test_metric").is_finite()).then("test_metric")
    scored = runs.filter(phase="confirm").select("run_id", *extra, score=score, found=pl.lit(True))
    for role in ROLES:
        side = scored.select(pl.all().name.prefix(f"{role}_"))
        pairs = pairs.join(
            side, left_on=f"{role}_run_ids", right_on=f"{role}_run_id", how="left", maintain_order="left"
        )
    # Statistics on whichever runs happen to be left would pass for the comparison's own.
    whole = (pl.col("baseline_found") & pl.col("idea_found")).fill_null(False).all().over("row")
    return pairs.filter(whole).rename({"idea_seed": "seed"}, strict=False)


def _batch(baseline: np.ndarray, idea: np.ndarray, lower_is_better: np.ndarray) -> list[np.ndarray]:
    """Compute `_STATISTICS` for many comparisons that each have n finite pairs."""
    d, n = idea - baseline, idea.shape[1]
    mean = d.sum(axis=1) / n
    sd = d.std(axis=1, ddof=1) if n > 1 else np.full(len(d), np.nan)
    x = np.copysign(1.0, mean)[:, None] * d - rounding_slack(baseline, idea)
    if n <= signflip.SUMMED_UP_TO and len(d):
        batches = np.array_split(x, 1 + (len(x) << n) // _BATCH_CELLS)
        tails = np.concatenate([(signflip.subset_sums(batch) <= 0).mean(axis=1) for batch in batches])
    else:
        # Large tests spend their time in NumPy, which lets other threads run.
        with ThreadPoolExecutor(min(8, pl.thread_pool_size()) if n > _THREADED_ABOVE else 1) as pool:
            parts = pool.map(lambda rows: [signflip.tail(row) for row in rows], np.array_split(x, 64))
            tails = np.concatenate(list(parts))
    wins = (np.where(lower_is_better[:, None], -d, d) > 0).sum(axis=1)
    with np.errstate(invalid="ignore"):
        return [mean, sd, wins, np.minimum(1.0, 2 * tails), sd * power.mde(1.0, n), sd * power.mde80(1.0, n)]


def _single(pairs: Pairs) -> list[float]:
    sd = pairs.sd if pairs.in_units else np.nan
    mde80 = power.detectable(sd, pairs.n, ALPHA, pairs.test_set_error or 0.0)
    mean = pairs.mean if pairs.in_units else np.nan
    return [mean, sd, pairs.wins, pairs.p_value(), power.mde(sd, pairs.n), mde80]
