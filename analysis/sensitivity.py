"""How much each knob matters: the tuning score at its best and worst values, with the other knobs tuned.

`spread_pct` is the gap between the two as a percentage of the best. Configs that diverged on any seed are
left out of the scores, and `diverged_at` lists the values at which every config did.
"""

import polars as pl

import raybench as rb

ARM = ["track", "track_id", "arm", "arm_id"]


def query(lake: rb.Lake) -> pl.LazyFrame:
    sign = pl.when("lower_is_better").then(1).otherwise(-1)
    cost = sign * pl.coalesce("val_metric", "test_metric")
    # A mean's last digits depend on the order of its terms, and polars skips a plain sort before one.
    mean_cost = cost.implode().list.sort().list.mean()
    by_value = (
        lake.scan("runs")
        .filter(phase="tune")
        .group_by(*ARM, "lower_is_better", "config")
        .agg(cost=pl.when((pl.col("status") == "ok").all()).then(mean_cost))
        .join(lake.knobs, on="config")
        .group_by(*ARM, "lower_is_better", "knob", "value", "number")
        .agg(pl.min("cost"))
        .sort("cost", "number", "value", nulls_last=True)
    )
    trained = pl.col("value").filter(pl.col("cost").is_not_null())
    return (
        by_value.group_by(*ARM, "lower_is_better", "knob")
        .agg(
            values=pl.len(),
            best_value=trained.first(),
            worst_value=trained.last(),
            best=pl.min("cost"),
            worst=pl.max("cost"),
            diverged_at=pl.col("value").filter(pl.col("cost").is_null()),
        )
        .filter(pl.col("values") > 1)
        .select(
            *("arm", "track", "knob", "values", "best_value", "worst_value"),
            best_score=sign * pl.col("best"),
            worst_score=sign * pl.col("worst"),
            spread_pct=100 * (pl.col("worst") - pl.col("best")) / pl.col("best").abs().replace(0, None),
            diverged_at="diverged_at",
            arm_id="arm_id",
        )
        .sort("arm", "track", "arm_id", -pl.col("spread_pct"), "knob", nulls_last=True)
    )
