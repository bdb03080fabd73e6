"""The secondary metrics of each standing verdict. None of them decides a verdict.

`delta_mean` is idea minus baseline, with a 95% interval that allows for the verdict's looks. `shift` rests on
a wider one, which allows for the number of metrics too.
"""

import polars as pl

import raybench as rb

ENDS = pl.List(pl.Float64)
MEANS = dict.fromkeys(["baseline_mean", "idea_mean", "delta_mean"], pl.Float64)
METRIC = pl.Struct({"name": pl.String, **MEANS, "ci95": ENDS, "ci_adjusted": ENDS, "n_runs": pl.Int64})


def query(lake: rb.Lake) -> pl.LazyFrame:
    listed = pl.col("document").str.json_path_match("$.bench_report.further_metrics")
    plain, adjusted = pl.col("ci95").list, pl.col("ci_adjusted").list
    shift = (
        pl.when(adjusted.first() > 0).then(pl.lit("higher")).when(adjusted.last() < 0).then(pl.lit("lower"))
    )
    return (
        lake.standings.select(
            *("idea", "track", "verdict", "baseline", "protocol", "sweep_id"),
            item=listed.str.json_decode(pl.List(METRIC)),
        )
        .explode("item")
        .drop_nulls("item")
        .unnest("item")
        .select(
            *("idea", "track", "verdict", pl.col("name").alias("further_metric")),
            shift.otherwise(pl.lit("not shown")).alias("shift"),
            *MEANS,
            plain.first().alias("ci_low"),
            plain.last().alias("ci_high"),
            *("n_runs", "baseline", "protocol", "sweep_id"),
        )
        .sort("idea", "track", "baseline", "protocol", "further_metric")
    )


def note(table: pl.DataFrame) -> str:
    return "These metrics are secondary. Each verdict rests on its declared metric alone."
