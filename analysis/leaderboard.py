"""The standing verdict on each idea and track, best first.

A gain is the change in the metric as a percentage of the baseline's mean, positive when the idea is better.
Within a verdict, ideas are ranked by the lower end of its interval, since stopping early inflates the gain.
"""

import polars as pl
import polars.selectors as cs

import raybench as rb

ORDER = ["helps", "no worse", "inconclusive", "no effect", "harms", "not judged"]


def query(lake: rb.Lake) -> pl.LazyFrame:
    rank = pl.col("verdict").replace_strict(ORDER, range(len(ORDER)), default=len(ORDER))
    gains = -pl.col("gain_low_pct"), -pl.col("gain_pct")
    return lake.standings.sort(rank, "blocked", *gains, "idea", "track", "baseline", nulls_last=True).select(
        *("idea", "track", "verdict", "gain_pct", "gain_low_pct", "needs_replicate", "blocked", "p_adjusted"),
        *("n_seeds", "gain_high_pct", "signature", "baseline", "protocol", "imported", "replicated"),
        *("baseline_mean", "idea_mean", "delta_mean", "comparisons_covered", "sweep_id", "sampling"),
        cs.starts_with("tag_"),
    )


def note(table: pl.DataFrame) -> str:
    return rb.coverage_note(table)
