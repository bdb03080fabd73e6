"""Puts the gate's decisions, and the state of a line, into numbers and sentences."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import polars as pl

from raybench.analysis.sentences import counted, interval, number
from raybench.lake.line import GateLine, Row, number_made_by


def mean_score(scores: Sequence[float | None] | None) -> float | None:
    """Return the mean of the scores that exist, or None if there is none."""
    known = [score for score in scores or () if score is not None]
    return math.fsum(score / len(known) for score in known) if known else None


def decision_summary(row: Row, *, stored: bool, unchanged: bool) -> str:
    """Say what the gate found. With `unchanged`, the row is the one that made the incumbent."""
    if unchanged:
        return f"The candidate is incumbent {number_made_by(row)} already."
    again = " This is the stored answer." * stored
    if row["message"]:
        message = row["message"].rstrip(".")
        return f"{message[0].upper()}{message[1:]}."
    if row["reason"] == "diverged":
        return f"Run {len(row['scores'])} of the candidate diverged.{again}"
    own, others = (number(mean_score(row[key]), digits=6) for key in ("scores", "incumbent_scores"))
    numbers = (
        f"{row['metric']} is {own} in {counted(len(row['scores']), 'run')}, against {others} for incumbent "
        f"{row['incumbent']}. The sd of a run is {number(row['sd'], digits=2)}."
    )
    if row["decision"] == "keep":
        return f"{numbers} The candidate is now incumbent {number_made_by(row)}."
    ahead = (row["gain"] or 0) > 0
    return f"{numbers} {'So small a lead can be luck.' if ahead else 'The candidate is no better.'}{again}"


def latest_totals(line: GateLine) -> list[Row]:
    """Return the largest measurement of each incumbent that has one, oldest incumbent first."""
    totals = line.lake.totals.filter(pl.col("line") == line.name).sort("incumbent", "runs", "written_at")
    return totals.unique("incumbent", keep="last", maintain_order=True).collect().to_dicts()


def line_summary(line: GateLine) -> dict[str, Any]:
    """Return what `raybench incumbent --json` prints."""
    last, counts = line.incumbents[-1], Counter(row["decision"] for row in line.rows)
    run_ids = {run for row in line.rows for key in ("run_ids", "incumbent_run_ids") for run in row[key] or ()}
    totals = latest_totals(line)
    return {
        "line": line.name,
        "metric": last["metric"],
        "lower_is_better": last["lower_is_better"],
        "incumbent": line.number,
        "settings": json.loads(last["version"])["settings"],
        "candidates": len(line.rows) - counts["start"],
        "kept": counts["keep"],
        "discarded": counts["discard"],
        "crashed": counts["crash"],
        "runs": len(run_ids),
        "incumbents": [
            {"number": number_made_by(row), "score": mean_score(row["scores"])}
            | {key: row[key] for key in ("gain", "candidate", "note", "changed", "arm_id")}
            for row in line.incumbents
        ],
        "total": _total(totals[-1]) if totals else None,
    }


def _total(row: Row) -> dict[str, Any]:
    return {
        **{key: row[key] for key in ("incumbent", "runs", "metric", "gain")},
        "ci95": [row["ci_low"], row["ci_high"]],
        "start_score": mean_score(row["start_scores"]),
        "score": mean_score(row["scores"]),
        "diverged": {"start": row["start_scores"].count(None), "incumbent": row["scores"].count(None)},
    }


def total_sentence(summary: dict[str, Any]) -> str:
    """Say what the line has gained since its start, or how to find out."""
    total, how = summary["total"], "`raybench incumbent --measure 8`"
    if not summary["incumbent"]:
        return "No candidate has been kept, so the incumbent is still the start."
    if not total:
        return f"These gains chose the incumbents, so luck flatters them. {how} measures the true total."
    diverged = (
        "{start} of the start's runs and {incumbent} of the incumbent's diverged, and count as the worst."
    )
    return " ".join(
        [
            f"Total gain of incumbent {total['incumbent']} over the start: {number(total['gain'], True)} "
            f"(95% interval {interval(total['ci95'])}). {total['metric']} went from "
            f"{number(total['start_score'], digits=6)} to {number(total['score'], digits=6)}, on "
            f"{total['runs']} runs of each that chose nothing.",
            *[diverged.format(**total["diverged"])] * any(total["diverged"].values()),
            *[f"{how} measures the present incumbent."] * (total["incumbent"] != summary["incumbent"]),
        ]
    )
