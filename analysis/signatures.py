"""Each prediction across tracks: where it held, where it failed, and whether the idea helped where it held.

`not_specific` counts the tracks on which the baseline satisfies the prediction too.
"""

import polars as pl

import raybench as rb

PREDICTION = pl.Struct(dict.fromkeys(["name", "kind", "status", "baseline_status"], pl.String))


def query(lake: rb.Lake) -> pl.LazyFrame:
    predictions = (
        pl.col("document")
        .str.json_path_match("$.bench_report.mechanism_signature.predictions")
        .str.json_decode(pl.List(PREDICTION))
    )
    confirmed = pl.col("status") == "confirmed"
    return (
        lake.standings.filter(pl.col("signature") != "undeclared")
        .select("idea", "track", "verdict", prediction=predictions)
        .explode("prediction")
        .drop_nulls("prediction")
        .unnest("prediction")
        .group_by("idea", pl.col("name").alias("prediction"), "kind")
        .agg(
            tracks=pl.len(),
            confirmed=confirmed.sum(),
            refuted=(pl.col("status") == "refuted").sum(),
            inconclusive=(pl.col("status") == "inconclusive").sum(),
            not_specific=(confirmed & (pl.col("baseline_status") == "confirmed")).sum(),
            confirmed_and_helps=(confirmed & (pl.col("verdict") == "helps")).sum(),
            refuted_on=pl.col("track").filter(pl.col("status") == "refuted").sort(),
        )
        .sort("idea", "prediction", "kind")
    )


def note(table: pl.DataFrame) -> str:
    tested, confirmed, refuted = table.select("tracks", "confirmed", "refuted").sum().row(0)
    return f"Across all ideas and tracks: {tested} tested, {confirmed} confirmed, {refuted} refuted."
