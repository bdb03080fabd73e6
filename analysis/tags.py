"""The standing verdicts, grouped by each tag and value: how many won, lost and could not be judged.

`wins` leaves out those with a blocking finding. The median gain is in percent of each baseline's score.
"""

import polars as pl
import polars.selectors as cs

import raybench as rb


def query(lake: rb.Lake) -> pl.LazyFrame:
    verdict, tags = pl.col("verdict"), cs.starts_with("tag_")
    wins = verdict.is_in(["helps", "no worse"]) & ~pl.col("blocked")
    facts = ["idea", "verdict", "blocked", "replicated", "gain_pct"]
    return (
        lake.standings.select(*facts, tags, none=pl.lit(None, pl.String))
        .unpivot(index=facts, variable_name="tag")
        .drop_nulls("value")
        .group_by(pl.col("tag").str.strip_prefix("tag_"), "value")
        .agg(
            ideas=pl.n_unique("idea"),
            verdicts=pl.len(),
            wins=wins.sum(),
            replicated=(wins & pl.col("replicated")).sum(),
            harms=(verdict == "harms").sum(),
            not_judged=(verdict == "not judged").sum(),
            median_gain_pct=pl.median("gain_pct"),
        )
        .sort("tag", "value")
    )
