"""Adds reports that were made elsewhere to a lake."""

import os
import shlex
from collections.abc import Iterable
from typing import Any

import polars as pl

from raybench.analysis import findings
from raybench.analysis.document import Document, Finding, verdict_row
from raybench.analysis.fields import Bool, Json, JsonModel, Str
from raybench.external.audit import Audit, audit_report
from raybench.external.reports import read_reports
from raybench.ids import digest
from raybench.lake import Lake
from raybench.plugins.space import canonical
from raybench.protocol.outcome import ROLES

ENGINE = "imported"


class ImportResult(JsonModel):
    """The outcome of importing one report. `added` is false if the lake held it already."""

    source: Str
    idea: Str | None
    track: Str | None
    verdict: Str
    findings: list[Finding]
    sweep_id: Str | None
    added: Bool


def import_reports(
    *reports: str | os.PathLike[str],
    lake: str | os.PathLike[str] | Lake | None = None,
    allow: Iterable[str] = (),
) -> list[Json]:
    """Audit reports, and add their verdicts and final runs to a lake, marked as imported.

    A report that the lake already holds is not added again. If any report cannot be read, none is added.

    Args:
        *reports: Files, or folders of files, as `audit` takes them.
        lake: A `Lake`, a folder or an `s3://` address. The default is `RAYBENCH_LAKE`, or `./raybench-lake`.
        allow: The codes of blocking findings to lower to warnings.

    Returns:
        A dict for each report, with `source`, `idea`, `track`, `verdict`, `findings`, `sweep_id` and `added`.
    """
    allowed = findings.known_codes(allow)
    audited = [
        (f"import-{report.id[:16]}", audit_report(report, allowed)) for report in read_reports(*reports)
    ]
    destination = Lake(lake)
    destination.check_writable()
    held = destination.scan("verdicts").select("sweep_id", "track", "idea", "imported").collect()
    imports, made_here = set(held["sweep_id"]), set(held.filter(~pl.col("imported")).drop("imported").rows())

    rows: dict[str, list[dict[str, Any]]] = {"runs": [], "sweeps": [], "verdicts": []}
    results = []
    for import_id, audit in audited:
        document, bench = audit.document, audit.document.bench_report
        is_native = (bench.sweep_id, bench.track, document.idea) in made_here
        if added := not is_native and import_id not in imports:
            imports.add(import_id)
            for table, new in _rows(audit, import_id).items():
                rows[table] += ({**row, "sweep_id": import_id} for row in new)
        result = ImportResult(
            source=audit.source,
            idea=document.idea,
            track=bench.track,
            verdict=document.practical_verdict,
            findings=document.findings,
            sweep_id=bench.sweep_id if is_native else import_id,
            added=added,
        )
        results.append(result.as_json())
    # Verdicts last: an import that is cut short is then done again, and readers take one row for each key.
    for table, new in rows.items():
        if new:
            destination.append(table, new, new[0]["sweep_id"])
    return results


def _rows(audit: Audit, import_id: str) -> dict[str, list[dict[str, Any]]]:
    # The stored document keeps the audit's `source` and `mismatches`.
    document = Document.model_validate(audit.as_json())
    bench, runs = document.bench_report, []
    bench.sweep_id = import_id
    bench.comparison_id = bench.comparison_id or digest(import_id)
    bench.track_id = bench.track_id or digest(ENGINE, bench.track)
    for role in ROLES:
        arm, scores = bench.arm(role), bench.scores(role).per_seed
        arm.arm_id = arm.arm_id or digest(import_id, role)
        # Never the report's own ids: a sweep would take such rows for runs that it need not train.
        arm.run_ids = [digest(ENGINE, import_id, role, position) for position in range(len(scores))]
        runs += [
            {
                "run_id": run_id,
                "track": bench.track,
                "track_id": bench.track_id,
                "arm": arm.name,
                "arm_id": arm.arm_id,
                "phase": "confirm",
                "seed": seed,
                "config": canonical(arm.best_cfg or {}),
                "status": "diverged" if score is None else "ok",
                "test_metric": score,
                # The average over seeds, which is all that the rule for a fixed test set uses.
                "test_blocks": None if score is None else arm.test_blocks,
                "lower_is_better": bench.lower_is_better,
                "engine": ENGINE,
            }
            for run_id, seed, score in zip(arm.run_ids, bench.seeds_of(role), scores, strict=False)
        ]
    sweep = {
        "command": shlex.join(["raybench", "import", audit.source.partition("#")[0]]),
        "ideas": [document.idea],
        "tracks": [bench.track],
    }
    return {"runs": runs, "sweeps": [sweep], "verdicts": [verdict_row(document, imported=True)]}
