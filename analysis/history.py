"""Each idea's verdicts across the versions of its code, oldest first. Try it with `--idea NAME`.

The `sources` table has each version's text, under `owner_id` = `idea_id`.
"""

import polars as pl

import raybench as rb

RESULT = ["idea", "track", "comparison_id", "protocol", "verdict", "n_seeds", "delta_mean", "replication"]


def query(lake: rb.Lake) -> pl.LazyFrame:
    return (
        lake.verdicts.sort("written_at", "sweep_id")
        .with_columns(first_seen=pl.min("written_at").over("idea", "idea_id"))
        .with_columns(version=pl.col("first_seen").rank("dense").over("idea"))
        # Running a sweep again repeats its verdicts from the cache.
        .unique(RESULT, keep="first", maintain_order=True)
        .sort("idea", "track", maintain_order=True)
        .select(
            *("idea", "track", "version", "written_at", "verdict", "gain_pct", "p_adjusted", "n_seeds"),
            *("replicated", "signature", "idea_config", "baseline", "idea_id", "sweep_id"),
        )
    )
