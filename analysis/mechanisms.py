"""Whether ideas whose mechanism was confirmed win more often than those whose mechanism was not.

A win is a standing `helps` with no blocking finding. One idea's verdicts on several tracks are not separate
evidence, so each idea counts once in a row, by the share of its verdicts there that are wins. The interval is
Wilson's on the number of ideas. Imported reports are left out, as their mechanism was not measured.
"""

import math

import polars as pl

import raybench as rb

MECHANISMS = {"confirmed": "confirmed", "refuted": "not confirmed", "inconclusive": "not confirmed"}
Z = 1.959964


def query(lake: rb.Lake) -> pl.LazyFrame:
    rate, ideas = pl.col("win_rate"), pl.col("ideas")
    centre = (rate * ideas + Z**2 / 2) / (ideas + Z**2)
    reach = Z * (rate * (1 - rate) * ideas + Z**2 / 4).sqrt() / (ideas + Z**2)
    return (
        lake.standings.filter(~pl.col("imported"), pl.col("verdict") != "not judged")
        .with_columns(mechanism=pl.col("signature").replace_strict(MECHANISMS, default="undeclared"))
        .group_by("mechanism", "idea")
        .agg(verdicts=pl.len(), wins=((pl.col("verdict") == "helps") & ~pl.col("blocked")).sum())
        .group_by("mechanism")
        .agg(
            ideas=pl.len(),
            verdicts=pl.sum("verdicts"),
            wins=pl.sum("wins"),
            win_rate=(pl.col("wins") / pl.col("verdicts")).sort().mean(),
        )
        .with_columns(low=(centre - reach).clip(0, 1), high=(centre + reach).clip(0, 1))
        .sort("mechanism")
    )


def note(table: pl.DataFrame) -> str:
    rates = {name: ends for name, *ends in table.select("mechanism", "win_rate", "low", "high").rows()}
    if not {"confirmed", "not confirmed"} <= rates.keys():
        return "It takes ideas with a confirmed mechanism, and ideas with one that was not, to compare them."
    (yes, yes_low, yes_high), (no, no_low, no_high) = rates["confirmed"], rates["not confirmed"]
    # Newcombe's interval for the difference of two rates.
    low = yes - no - math.hypot(yes - yes_low, no_high - no)
    high = yes - no + math.hypot(yes_high - yes, no - no_low)
    answer = "goes with more wins" if low > 0 else "goes with fewer wins" if high < 0 else ""
    return (
        f"In this lake a confirmed mechanism {answer or 'is not shown to predict wins'}: the win rates "
        f"differ by {100 * (yes - no):+.0f} points (95% interval {100 * low:+.0f} to {100 * high:+.0f})."
    )
