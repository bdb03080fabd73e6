"""Each seed's pair of test scores behind the standing verdicts, and idea minus baseline.

A diverged run's score is null, and its arm loses that pair by the comparison's largest difference.
A lean verdict has no pairs, and is left out.
"""

import polars as pl

import raybench as rb


def query(lake: rb.Lake) -> pl.LazyFrame:
    delta = pl.col("delta")
    return (
        rb.paired_deltas(lake.standings, lake.scan("runs"))
        .sort("idea", "track", "sweep_id", "seed")
        .select(
            *("idea", "track", "seed", "baseline_score", "idea_score", "delta"),
            idea_wins=pl.when("lower_is_better").then(delta < 0).otherwise(delta > 0),
            sweep_id="sweep_id",
        )
    )
