"""One answer for each idea that stands judged on several tracks, and what that answer covers.

A gain is a percentage of the baseline's mean. `low_pct` and `high_pct` bound the mean gain over these tracks,
and the `like_tasks` columns bound it over tasks of which the tracks are a fair sample.
"""

import polars as pl

import raybench as rb


def query(lake: rb.Lake) -> pl.DataFrame:
    return rb.over_tracks(lake.standings)
