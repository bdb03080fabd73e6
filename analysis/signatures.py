"""Each prediction across tracks: where it held, where it failed, and whether the idea helped where it held.

`not_specific` counts the tracks on which the baseline satisfies the prediction too, and `no_evidence` those
on which it has any flaw. `withdrawn_on` names the tracks on which it was refuted, and then deleted or
rewritten. A deleted one still counts as refuted there.
"""

import polars as pl

import raybench as rb

PREDICTION = pl.Struct(dict.fromkeys(["name", "kind", "status", "baseline_status", "flaw"], pl.String))


def listed(lake: rb.Lake, key: str) -> pl.LazyFrame:
    """A row for each item of one list in the signature of each standing verdict."""
    items = pl.col("document").str.json_path_match(f"$.bench_report.mechanism_signature.{key}")
    return (
        lake.standings.select(
            "sweep_id", "idea", "track", "verdict", item=items.str.json_decode(pl.List(PREDICTION))
        )
        .explode("item")
        .drop_nulls("item")
        .unnest("item")
    )


def query(lake: rb.Lake) -> pl.LazyFrame:
    key = ["sweep_id", "idea", "track", "name"]
    made, withdrawn = listed(lake, "predictions"), listed(lake, "withdrawn")
    deleted = withdrawn.join(made, on=key, how="anti").with_columns(status=pl.lit("refuted"))
    confirmed = pl.col("status") == "confirmed"
    return (
        pl.concat([made, deleted])
        .join(withdrawn.select(*key, withdrawn=pl.lit(True)), on=key, how="left")
        .group_by("idea", pl.col("name").alias("prediction"), "kind")
        .agg(
            tracks=pl.len(),
            confirmed=confirmed.sum(),
            refuted=(pl.col("status") == "refuted").sum(),
            inconclusive=(pl.col("status") == "inconclusive").sum(),
            not_specific=(confirmed & (pl.col("baseline_status") == "confirmed")).sum(),
            confirmed_and_helps=(confirmed & (pl.col("verdict") == "helps")).sum(),
            refuted_on=pl.col("track").filter(pl.col("status") == "refuted").sort(),
            no_evidence=pl.col("flaw").is_not_null().sum(),
            withdrawn_on=pl.col("track").filter("withdrawn").sort(),
        )
        .sort("idea", "prediction", "kind")
    )


def note(table: pl.DataFrame) -> str:
    tested, confirmed, refuted = table.select("tracks", "confirmed", "refuted").sum().row(0)
    return f"Across all ideas and tracks: {tested} tested, {confirmed} confirmed, {refuted} refuted."
