"""Runs whole sweeps whose answers are known, in a temporary lake, and checks what comes out."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import polars as pl

from raybench.analysis.fields import Json
from raybench.api.launch import launch
from raybench.api.result import SweepResult

STUDY = Path(__file__).with_name("templates") / "known_answers.py"
VERDICTS = {"rectifier": "helps", "branching": "helps", "placebo": "no effect"}
ENGINES = {"rectifier": "lanes", "branching": "reference", "placebo": "lanes"}
SECONDS_FOR_A_RUN = 300
FIXED_FLAGS = {"seeds": 8, "tune_seeds": 2, "timeout": SECONDS_FOR_A_RUN, "engine": "lanes", "quiet": True}


def known_sweep(diagnosis: Json, flags: Mapping[str, Any]) -> Json:
    """Sweep with these flags on the device of a diagnosis, and return each check with what it found."""
    checks = [
        {"name": name, "passed": found == expected, "expected": expected, "found": found}
        for name, expected, found in _checks(diagnosis, flags)
    ]
    return {"device": diagnosis["device"], "passed": all(c["passed"] for c in checks), "checks": checks}


def _checks(diagnosis: Json, flags: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    device = diagnosis["device"]
    with tempfile.TemporaryDirectory(prefix="raybench-doctor-") as folder:
        study = shutil.copy(STUDY, folder)

        def sweep(lake: str, **changes: Any) -> SweepResult:
            given = {**flags, **FIXED_FLAGS, "lake": f"{folder}/{lake}", **changes}
            result = launch([study], given, keep_ray=False)
            assert isinstance(result, SweepResult)
            return result

        first = sweep("first")
        yield "The known verdicts come out", VERDICTS, {d["idea"]: _verdict(d) for d in first}
        if any(document["failure"] for document in first):
            return
        # A probe reads where the weights really are.
        measured = first.lake.measurements.collect()
        places = {{1.0: "cuda", 0.0: "cpu"}.get(value, "unknown") for value in measured["value"]}
        yield f"The weights are on {device}", [device], sorted(places)
        yield "Lanes and the reference loop both train", ENGINES, _engines(first)
        yield "The same command again trains nothing", 0, sweep("first").status.trained
        exclusive = any(gpu["exclusive"] for machine in diagnosis["machines"] for gpu in machine["gpus"])
        if device == "cuda" and not exclusive:
            name, second = "Slots that share a GPU", sweep("second", gpus_per_trial=0.5)
        else:
            name, second = "Other packs on one slot", sweep("second", workers=1)
        yield f"{name} repeat every score exactly", [], _arms_that_differ(first, second)


def _verdict(document: Json) -> str:
    failure = document["failure"]
    return f"not judged: {failure['message']}" if failure else document["practical_verdict"]


def _engines(result: SweepResult) -> dict[str, str]:
    """Return each idea's engine, with the reason for any that was refused the lanes it should have."""
    reasons = dict(result.lake.checks.select("arm", "message").collect().iter_rows())
    engines = dict(result.runs.filter(pl.col("arm").is_in(list(ENGINES))).select("arm", "engine").iter_rows())
    return {
        arm: engine if engine == ENGINES[arm] else f"{engine}: {reasons[arm] or reasons['baseline']}"
        for arm, engine in engines.items()
    }


def _arms_that_differ(*results: SweepResult) -> list[str]:
    one, other = (
        set(
            result.lake.scan("runs")
            .select("arm", "run_id", "val_metric", "test_metric")
            .collect()
            .iter_rows()
        )
        for result in results
    )
    return sorted({arm for arm, *_ in one ^ other})
