"""Every verdict's plain paired statistics, computed again from its runs.

`p_value` is the default protocol's. `stored_p_value` differs from it for protocol v1, which samples its p.
A lean verdict has no pairs, and is left out.
"""

import polars as pl

import raybench as rb


def query(lake: rb.Lake) -> pl.LazyFrame:
    keys = ["idea", "track", "sweep_id"]
    verdicts = lake.scan("verdicts")
    return (
        rb.paired_statistics(verdicts, lake.scan("runs"))
        .lazy()
        .join(verdicts.select(*keys, stored_p_value="p_value"), on=keys)
        .sort(keys)
        .select("idea", "track", pl.exclude(keys), "sweep_id")
    )
