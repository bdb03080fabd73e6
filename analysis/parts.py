"""What each part of a stack contributes, for the standing verdicts that were swept with `--ablate`.

`gain` is how much worse the metric gets when the part is left out, in the metric's units, with a plain 95%
interval. The part's `verdict` rests on a wider one, and `adds_up` is about the whole stack.
"""

import polars as pl

import raybench as rb

FIGURES = {"delta_mean": pl.Float64(), "ci95": pl.List(pl.Float64), "p_adjusted": pl.Float64()}
PART = pl.Struct({"name": pl.String, "verdict": pl.String, **FIGURES})
ABLATION = pl.Struct({"parts": pl.List(PART), "adds_up": pl.String, "baseline_mean": pl.Float64})


def query(lake: rb.Lake) -> pl.LazyFrame:
    ablation = pl.col("document").str.json_path_match("$.bench_report.ablation").str.json_decode(ABLATION)
    lower, ends = pl.col("lower_is_better"), pl.col("ci95").list
    gain = pl.when(lower).then(0 - pl.col("delta_mean")).otherwise("delta_mean")
    return (
        lake.standings.select(
            "idea", "track", "baseline", "protocol", "sweep_id", "blocked", lower, ablation=ablation
        )
        .drop_nulls("ablation")
        .sort("idea", "track", "baseline", "protocol")
        .unnest("ablation")
        .explode("parts")
        .unnest("parts")
        .select(
            *("idea", "track", pl.col("name").alias("part"), "verdict", gain.alias("gain")),
            pl.when(lower).then(0 - ends.last()).otherwise(ends.first()).alias("gain_low"),
            pl.when(lower).then(0 - ends.first()).otherwise(ends.last()).alias("gain_high"),
            (100 * gain / pl.col("baseline_mean").abs().replace(0.0, None)).alias("gain_pct"),
            *("p_adjusted", "adds_up", "blocked", "baseline", "protocol", "sweep_id"),
        )
    )
