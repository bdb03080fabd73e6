"""Speed-ups: the multiple of its length that the tuned baseline needs to match each idea, and at what cost.

`steps`, `arithmetic` and `time` divide the baseline's cost there by the idea's. A null end is open.
Each row is the latest measurement of the code whose verdict stands.
"""

import polars as pl

import raybench as rb

RATIO = pl.Struct({"estimate": pl.Float64, "ci95": pl.List(pl.Float64)})
COSTS = ("steps", "arithmetic", "time")
WORDS = dict.fromkeys(("saves", "loses"), pl.List(pl.String))
SPEEDUP = pl.Struct({**RATIO.to_schema(), **dict.fromkeys(COSTS, RATIO), **WORDS})


def query(lake: rb.Lake) -> pl.LazyFrame:
    def spread(ratio: pl.Expr, name: str) -> list[pl.Expr]:
        ends = ratio.struct.field("ci95").list
        return [
            ratio.struct.field("estimate").alias(name),
            ends.first().alias(f"{name}_low"),
            ends.last().alias(f"{name}_high"),
        ]

    found, same_code = pl.col("found"), ["track", "idea", "baseline", "protocol", "comparison_id"]
    return (
        lake.verdicts.with_columns(
            found=pl.col("document").str.json_path_match("$.bench_report.comparison.speedup")
        )
        .drop_nulls("found")
        .drop("verdict")
        .join(lake.standings.select(*same_code, "verdict"), on=same_code)
        .sort("written_at")
        .unique(["track", "idea", "baseline"], keep="last")
        .with_columns(found.str.json_decode(SPEEDUP))
        .select(
            *("idea", "track", "verdict"),
            *spread(found, "speedup"),
            *(column for cost in COSTS for column in spread(found.struct.field(cost), cost)),
            *(found.struct.field(key).list.join(", ") for key in WORDS),
        )
        .sort("track", -pl.col("speedup_low"), "idea", nulls_last=True)
    )
