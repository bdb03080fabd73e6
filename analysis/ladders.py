"""Ladders: the gain at each rung of every `--across`, with the ladder's trend and its shape.

Gains are in the metric's units, and positive if the idea is better. The trend is for each doubling or unit.
"""

import polars as pl

import raybench as rb

ESTIMATE = pl.Struct({"estimate": pl.Float64, "ci95": pl.List(pl.Float64)})
RUNG = pl.Struct({"value": pl.Float64, "verdict": pl.String, "gain": ESTIMATE, "gain_pct": ESTIMATE})
WORDS = dict.fromkeys(("track", "knob", "shape", "per"), pl.String)
LADDER = pl.Struct({**WORDS, "trend": ESTIMATE, "rungs": pl.List(RUNG)})


def query(lake: rb.Lake) -> pl.LazyFrame:
    def spread(name: str) -> list[pl.Expr]:
        ends = pl.col(name).struct.field("ci95").list
        estimate = pl.col(name).struct.field("estimate")
        return [estimate.alias(name), ends.first().alias(f"{name}_low"), ends.last().alias(f"{name}_high")]

    ladder = pl.col("document").str.json_path_match("$.bench_report.ladder")
    return (
        lake.verdicts.join(lake.standings, on=["track", "idea", "comparison_id"], how="semi")
        .select("idea", "baseline", "written_at", ladder=ladder)
        .drop_nulls("ladder")
        .with_columns(pl.col("ladder").str.json_decode(LADDER))
        .unnest("ladder")
        .sort("written_at")
        .unique(["idea", "baseline", "track", "knob"], keep="last")
        .explode("rungs")
        .unnest("rungs")
        .sort("track", "idea", "baseline", "knob", "value")
        .select(
            *("idea", "track", "knob", "value", "verdict"),
            *spread("gain"),
            pl.col("gain_pct").struct.field("estimate").alias("gain_pct"),
            "shape",
            *spread("trend"),
            "per",
        )
    )
