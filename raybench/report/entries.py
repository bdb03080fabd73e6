"""Gathers the verdicts and the learning curves that a report shows from the lake."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from raybench.analysis.document import BenchReport, ComparisonReport, Document
from raybench.analysis.document.scaling import SpeedupReport
from raybench.errors import InputError, suggest
from raybench.lake import Lake
from raybench.lake.standings import CONTEST, best_first, coverage_note
from raybench.lake.status import find_sweep
from raybench.protocol.outcome import ROLES, WINS, Role
from raybench.report.panels import contender

CURVE_SEEDS = 16
_SAME_ARMS = (*CONTEST, "comparison_id", "baseline_config", "idea_config", "blocked")
"""A speed-up holds for every verdict that agrees with its own on these columns."""


@dataclass(frozen=True)
class Curve:
    """The three quartiles of one logged series over an arm's seeds, at each step."""

    step: list[int]
    low: list[float]
    middle: list[float]
    high: list[float]


@dataclass
class Entry:
    """One verdict in a report: its row of `Lake.standings`, its document, and its learning curves."""

    row: dict[str, Any]
    document: Document
    curves: dict[str, dict[Role, Curve]] = field(default_factory=dict)

    @property
    def report(self) -> BenchReport:
        return self.document.bench_report

    @property
    def comparison(self) -> ComparisonReport:
        return self.report.comparison

    @property
    def seeds(self) -> Sequence[int]:
        return self.report.seeds or range(self.comparison.runs("idea"))

    @property
    def metric(self) -> str:
        return self.report.metric or "metric"

    @property
    def contender(self) -> str:
        return contender(self.document)

    @property
    def heading(self) -> str:
        return f"{self.contender} on {self.row['track']}"

    @property
    def worst_border(self) -> float:
        """The end of a vertical axis at which a diverged run is drawn."""
        return 1.0 if self.row["lower_is_better"] else 0.0

    @property
    def caveats(self) -> list[str]:
        """The qualifications that must be shown beside the verdict."""
        row = self.row
        codes = self.document.blocking
        needs = "needs new test data" if row["sampling"] == "fixed" else "needs --replicate"
        flags = {
            needs: row["needs_replicate"],
            "replicated": row["replicated"],
            "failed to replicate": row["replication"] and row["verdict"] not in WINS,
            "imported": row["imported"],
            "lean protocol": row["protocol"] == "lean",
            "protocol v1": row["protocol"] == "v1" and not row["imported"],
        }
        return [*(f"blocked: {code}" for code in codes), *(text for text, holds in flags.items() if holds)]

    def arm_name(self, role: Role) -> str:
        """Return an arm's name, or its role if it has none."""
        return self.report.arm(role).name or role

    def gain_interval(self, key: str) -> tuple[float | None, float | None]:
        """Return `ci95` or `ci_adjusted` in percent of the baseline's mean, with better above zero."""
        mean, lower_is_better = self.row["baseline_mean"], self.row["lower_is_better"]
        if not mean:
            return None, None
        scale = (-100 if lower_is_better else 100) / abs(mean)
        low, high = (None if end is None else end * scale + 0.0 for end in getattr(self.comparison, key))
        return (high, low) if lower_is_better else (low, high)


def gather(
    lake: Lake, *, sweep: str | None, ideas: Sequence[str], tracks: Sequence[str]
) -> tuple[list[Entry], str]:
    """Return the chosen verdicts, best first, and a note on how many comparisons they came from."""
    lake.check_exists()
    chosen = lake.standings if sweep is None else lake.verdicts.filter(sweep_id=find_sweep(lake, sweep))
    if chosen.select("idea").head(1).collect().is_empty():
        raise InputError(
            f"{'The lake' if sweep is None else 'That sweep in'} {lake.location} has no verdicts yet.",
            "`raybench status` shows whether a sweep is still running, and how to resume one.",
        )
    for column, names in (("track", tracks), ("idea", ideas)):
        if names:
            # A track's name also stands for its rungs and its other versions, such as `tabular(width=64)`.
            stem = pl.col(column).str.replace(r"\(\w+=.*\)$", "") if column == "track" else pl.col(column)
            known = set(chosen.select(pl.col(column).append(stem)).collect().to_series())
            if unknown := [name for name in names if name not in known]:
                raise InputError(
                    f"There is no verdict on the {column} {unknown[0]!r}.", suggest(unknown[0], known)
                )
            chosen = chosen.filter(pl.col(column).is_in(names) | stem.is_in(names))
    table = best_first(chosen).collect()
    rows = table.iter_rows(named=True)
    entries = [Entry(row, Document.model_validate(json.loads(row.pop("document")))) for row in rows]
    if sweep is None:
        _add_speedups(lake, entries)
    return entries, coverage_note(table)


def _add_speedups(lake: Lake, entries: Sequence[Entry]) -> None:
    """Give each entry that has no speed-up the latest that another sweep measured for the same arms."""
    lacking = {
        tuple(entry.row[column] for column in _SAME_ARMS): entry
        for entry in entries
        if entry.report.comparison_id and entry.comparison.speedup is None
    }
    if not lacking:
        return
    speedup = pl.col("document").str.json_path_match("$.bench_report.comparison.speedup")
    measured = (
        lake.scan("verdicts")
        .filter(pl.col("comparison_id").is_in([entry.report.comparison_id for entry in lacking.values()]))
        .select("written_at", "sweep_id", speedup.alias("speedup"), *_SAME_ARMS)
        .drop_nulls("speedup")
        .sort("written_at", "sweep_id")
    )
    for _, sweep_id, text, *arms in measured.collect().iter_rows():
        if entry := lacking.get(tuple(arms)):
            report = SpeedupReport.model_validate(json.loads(text))
            report.sentence += f" This was measured by sweep {sweep_id}."
            entry.comparison.speedup = report


def add_curves(lake: Lake, entries: Sequence[Entry]) -> None:
    """Fill in each entry's `curves` from the first `CURVE_SEEDS` runs of both arms."""
    members = pl.LazyFrame(
        [
            (index, role, run_id)
            for index, entry in enumerate(entries)
            for role in ROLES
            for run_id in entry.report.arm(role).run_ids[:CURVE_SEEDS]
        ],
        schema={"index": pl.Int32, "role": pl.Enum(ROLES), "run_id": pl.String},
        orient="row",
    )
    series, value = ("index", "role", "name"), pl.col("value")
    quartiles = (
        lake.curves.filter(pl.col("run_id").is_in(members.collect()["run_id"].unique().implode()))
        .join(members, on="run_id")
        .select(*series, "step", "value")
        .explode("step", "value")
        .filter(value.is_finite())
        .group_by(*series, "step")
        .agg(pl.len(), low=value.quantile(0.25), middle=value.median(), high=value.quantile(0.75))
        # A step that few seeds reached would show their luck, not the arm.
        .filter(2 * pl.col("len") >= pl.max("len").over(series))
        .sort("step")
        .group_by(series)
        .agg("step", "low", "middle", "high")
    )
    for index, role, name, *columns in quartiles.collect().iter_rows():
        entries[index].curves.setdefault(name, {})[role] = Curve(*columns)
