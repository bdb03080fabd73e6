"""Each decision of `raybench gate` in turn, with the incumbent's score and any total gain that was measured.

`gain` is the lead that a candidate had when it was judged, which flatters those that were kept. `total_gain`
is the new incumbent's gain over the start, on runs that chose nothing: see `raybench incumbent --measure`.
"""

import polars as pl

import raybench as rb


def query(lake: rb.Lake) -> pl.LazyFrame:
    totals = (
        lake.totals.sort("runs", "written_at")
        .unique(["line", "incumbent"], keep="last")
        .select("line", made="incumbent", total_gain="gain", total_low="ci_low", total_high="ci_high")
    )
    return (
        lake.decisions.sort("line", pl.col("decision") != "start", "written_at")
        .with_columns(
            turn=pl.int_range(pl.len()).over("line"),
            made=pl.when(decision="keep").then(pl.col("incumbent") + 1),
            score=pl.col("scores").list.mean(),
            runs=pl.col("scores").list.len(),
            incumbent_score=pl.col("incumbent_scores").list.mean(),
        )
        .join(totals, ["line", "made"], "left", maintain_order="left")
        .select(
            *("line", "turn", "decision", "note", "score", "runs", "incumbent", "incumbent_score", "gain"),
            *("sd", "total_gain", "total_low", "total_high", "reason", "candidate", "written_at", "arm_id"),
        )
    )
