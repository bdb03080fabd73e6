"""Reads all that a sweep's verdicts need from the lake, with one scan of each table."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import polars as pl

from raybench.analysis.document import NOT_JUDGED, YardstickReport
from raybench.analysis.signature import Reading
from raybench.analysis.withdrawn import Refutations
from raybench.errors import RaybenchError
from raybench.lake import Lake
from raybench.lake.standings import REPLICATED
from raybench.plugins.space import Config, canonical
from raybench.protocol.comparison import Comparison, Phase
from raybench.protocol.design import SIGNATURE_SEEDS, Design
from raybench.protocol.outcome import ROLES, Outcome, Role

Row = dict[str, Any]
_TUNING_COLUMNS = ("run_id", "status", "val_metric", "test_metric", "read_validation", "data_sources")


@dataclass(frozen=True)
class RunIds:
    """The ids of the runs and measurements that one comparison rests on."""

    tuning: dict[Role, list[list[str]]]
    """Each config has a run on each of its tuning seeds. A lost one has none, since some may be missing."""
    final: dict[Role, list[str]]
    cross_check: list[str]
    measurements: dict[Role, dict[str, list[str]]]
    """Each prediction has a measurement on each seed."""


class Evidence:
    """The lake's rows for a set of decided comparisons, held in memory. `ids` has an item for each."""

    def __init__(self, lake: Lake, decided: Sequence[tuple[Comparison, Outcome]], design: Design) -> None:
        self._known_ids: dict[tuple[Any, ...], list[str]] = {}
        self.ids = [self._run_ids(comparison, outcome, design) for comparison, outcome in decided]
        runs = lake.scan("runs")
        wanted: dict[str, list[str]] = {"tune": [], "confirm": []}
        for (phase, *_), ids in self._known_ids.items():
            wanted[phase] += ids
        self._runs = _by_key(runs.select(_TUNING_COLUMNS), "run_id", wanted["tune"])
        self._runs |= _by_key(runs.drop("written_at"), "run_id", wanted["confirm"])

        measured = [
            m for ids in self.ids for arm in ids.measurements.values() for ms in arm.values() for m in ms
        ]
        self._measurements = {}
        if measured:
            readings = lake.scan("measurements").select("measurement_id", *Reading._fields)
            self._measurements = _by_key(readings, "measurement_id", measured)

        tracks = {comparison.track.id: comparison.track.name for comparison, _ in decided}
        on_tracks = pl.col("track_id").is_in(list(tracks))
        yardsticks = (
            lake.scan("yardsticks")
            .filter(on_tracks, pl.col("seed") < design.rules.yardstick_seeds)
            .group_by("track_id")
            # Sorted as lists, so that the last digits do not depend on the order of the rows.
            .agg(pl.col("constant", "linear").fill_nan(None).implode().list.sort().list.mean())
        )
        self._yardsticks = _by_key(yardsticks, "track_id", tracks)
        checks = lake.scan("checks").filter(on_tracks, status="ok").sort("written_at", "revision")
        # A check that neither passed nor failed the parity check says nothing about lanes.
        tried = checks.filter((pl.col("message") != "") | (pl.col("kernels").list.len() > 1))
        self._reasons = {
            (track, arm): message
            for track, arm, message in tried.select("track_id", "arm_id", "message").collect().rows()
        }
        self._patched = {
            (track, arm): patched
            for track, arm, patched in checks.select("track_id", "arm_id", "patched").collect().rows()
        }
        self.refutations = Refutations(lake, {comparison.idea.name for comparison, _ in decided})
        self._hiding = set(checks.filter("hides_schedule").select("track_id", "arm_id").collect().rows())
        self._history = _History(lake, set(tracks.values()))

    def runs(self, ids: Iterable[str]) -> list[Row]:
        """Return the rows of these runs, which must all be in the lake."""
        try:
            return [self._runs[run_id] for run_id in ids]
        except KeyError as missing:
            raise RaybenchError(
                f"Run {missing.args[0]} has gone from the lake, so no verdict can be given.",
                "Run the same command again to train it.",
            ) from None

    def readings(self, ids: Iterable[str]) -> list[Reading]:
        """Return these measurements. One that the lake lacks has the status `missing`."""
        rows = (self._measurements.get(measurement_id) for measurement_id in ids)
        return [Reading(*(row[key] for key in Reading._fields)) if row else Reading() for row in rows]

    def yardsticks(self, track_id: str) -> YardstickReport:
        """Return the mean scores of the trivial models on a track."""
        row = self._yardsticks.get(track_id, {})
        return YardstickReport(constant=row.get("constant"), linear=row.get("linear"))

    def patched(self, track_id: str, arm_id: str) -> list[str]:
        """Return the names that the track or the arm replaced in torch or in raybench."""
        return self._patched.get((track_id, arm_id)) or []

    def hides_schedule(self, track_id: str, arm_id: str) -> bool:
        """Return whether the track has a schedule, which the arm's `lr_scale` does not use."""
        return (track_id, arm_id) in self._hiding

    def reference_reason(self, track_id: str, arm_id: str) -> str | None:
        """Return the reason that an arm cannot train as lanes, if there is one."""
        return self._reasons.get((track_id, arm_id)) or None

    def earlier_tests(self, comparison: Comparison, outcome: Outcome, sweep_id: str) -> int:
        """Count the comparisons of other sweeps that used these seeds before this one did."""
        configs = canonical(outcome.baseline.best), canonical(outcome.idea.best)
        test = (comparison.id, *configs, len(outcome.shown.seeds), outcome.verdict)
        # Only the shared seeds start at 0.
        return 0 if outcome.shown.seeds.start else self._history.before(comparison.track.name, test, sweep_id)

    def _run_ids(self, comparison: Comparison, outcome: Outcome, design: Design) -> RunIds:
        def ids(role: Role, phase: Phase, config: Config, seeds: range) -> list[str]:
            # Ideas share the baseline's runs, and hashing their ids once is much of a large sweep's time.
            arm = comparison.arm(role)
            key = (phase, comparison.track.id, arm.name, arm.id, comparison.kernel, canonical(config), seeds)
            if key not in self._known_ids:
                self._known_ids[key] = comparison.run_ids(role, phase, config, seeds)
            return self._known_ids[key]

        look, crossed = outcome.shown, outcome.shown.cross_check
        tunings = {role: getattr(outcome, role) for role in ROLES}
        final = {
            role: ids(role, "confirm", tuning.best, look.seeds_of(role)) for role, tuning in tunings.items()
        }
        return RunIds(
            tuning={
                role: [
                    []
                    if position in tuning.errors
                    else ids(role, "tune", {**config, **design.tune_at}, outcome.tuning_seeds[:count])
                    for position, (config, count) in enumerate(zip(tuning.configs, tuning.seeds, strict=True))
                ]
                for role, tuning in tunings.items()
            },
            final=final,
            cross_check=ids(crossed.loser, "confirm", crossed.config, look.seeds_of(crossed.loser))
            if crossed
            else [],
            measurements={
                role: {
                    p.name: [
                        comparison.measurement_id(run, p.name, outcome.idea.best)
                        for run in runs[: min(SIGNATURE_SEEDS, len(look.seeds))]
                    ]
                    for p in comparison.idea.predictions
                }
                for role, runs in final.items()
            },
        )


def _by_key(table: pl.LazyFrame, key: str, wanted: Iterable[str]) -> dict[str, Row]:
    keys = pl.Series(list(wanted), dtype=pl.String).implode()
    return {row[key]: row for row in table.filter(pl.col(key).is_in(keys)).collect().to_dicts()}


class _History:
    """Records when each test was first made on a track's shared seeds. A repeated command adds none."""

    def __init__(self, lake: Lake, tracks: set[str]) -> None:
        # With the verdict, so that trying again alone, or with a wider margin, counts as another test.
        test = ("comparison_id", "baseline_config", "idea_config", "n_seeds", "verdict")
        rows = (
            lake.scan("verdicts")
            .filter(pl.col("track").is_in(list(tracks)), ~pl.col("imported"), pl.col("verdict") != NOT_JUDGED)
            .group_by("track", *test)
            .agg(pl.col("written_at", "sweep_id").sort_by("written_at").first(), REPLICATED.any())
            .collect()
        )
        self._first: dict[tuple[Any, ...], str] = {}
        self._sweeps: dict[str, dict[str, list[datetime]]] = defaultdict(lambda: defaultdict(list))
        self._replicated: set[tuple[Any, ...]] = set()
        for track, *key, written_at, sweep_id, replicated in rows.rows():
            self._first[tuple(key)] = sweep_id
            self._sweeps[track][sweep_id].append(written_at)
            if replicated:
                self._replicated.add(tuple(key[:3]))

    def before(self, track: str, test: tuple[Any, ...], sweep_id: str) -> int:
        """Count the tests that other sweeps had made when this one was first made."""
        if test[:3] in self._replicated:
            return 0
        sweeps = self._sweeps[track]
        own = self._first.get(test, sweep_id)
        began = min(sweeps.get(own, ()), default=None)
        others = (times for other, times in sweeps.items() if other != own)
        return sum(len(times) for times in others if began is None or times[0] < began)
