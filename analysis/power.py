"""What each standing verdict could have seen, and the seeds that would settle it.

`mde80` is the effect that its seeds find 80% of the time at 0.05. `seeds_needed` is the `--seeds N` that
finds `for_effect` 80% of the time within the sweep's error budget; only inconclusive verdicts have one.
"""

import polars as pl

import raybench as rb


def query(lake: rb.Lake) -> pl.LazyFrame:
    def needed(key: str) -> pl.Expr:
        return pl.col("document").str.json_path_match(f"$.bench_report.comparison.seeds_needed.{key}")

    return (
        lake.standings.filter(pl.col("verdict") != "not judged")
        .select(
            *("idea", "track", "verdict", "n_seeds", "delta_mean", "mde80"),
            mde80_pct=100 * pl.col("mde80") / pl.col("baseline_mean").abs().replace(0, None),
            underpowered=pl.col("findings").list.contains("underpowered"),
            seeds_needed=needed("seeds").cast(pl.Int64),
            for_effect=needed("effect").cast(pl.Float64),
        )
        .sort("mde80_pct", "idea", "track", descending=[True, False, False], nulls_last=True)
    )
