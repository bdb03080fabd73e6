"""Cost against gain: each idea's time, backward passes and parameters as multiples of its baseline's.

`frontier` marks the wins that no faster win on the same track and baseline matches in gain.
"""

import polars as pl

import raybench as rb


def query(lake: rb.Lake) -> pl.LazyFrame:
    def ratio(key: str) -> pl.Expr:
        return pl.col("document").str.json_path_match(f"$.bench_report.cost_ratio.{key}").cast(pl.Float64)

    wins = pl.col("verdict").is_in(["helps", "no worse"]) & ~pl.col("blocked")
    gain = pl.when(wins, pl.col("time_ratio").is_not_null()).then("gain_pct")
    best_so_far = gain.fill_null(float("-inf")).cum_max().shift(fill_value=float("-inf"))
    return (
        lake.standings.filter(pl.col("verdict") != "not judged")
        .with_columns(passes_ratio=ratio("backward_passes"), parameters_ratio=ratio("parameters"))
        .drop("document")
        .sort("track", "time_ratio", -pl.col("gain_pct"), "idea", nulls_last=True)
        .select(
            *("idea", "track", "verdict", "gain_pct", "time_ratio", "passes_ratio", "parameters_ratio"),
            frontier=(gain > best_so_far.over("track", "baseline")).fill_null(False),
        )
    )
