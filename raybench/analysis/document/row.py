"""Turns a document into its row of the lake's `verdicts` table."""

import json
from typing import Any

from raybench.analysis.document.verdict import Document
from raybench.plugins.space import canonical
from raybench.protocol.outcome import ROLES


def verdict_row(document: Document, *, imported: bool = False) -> dict[str, Any]:
    """Return the document's row for the lake's `verdicts` table."""
    report = document.bench_report
    comparison = report.comparison
    row = {
        "comparison_id": report.comparison_id,
        "track": report.track,
        "track_id": report.track_id,
        "sampling": report.sampling,
        "n_seeds": report.n_seeds,
        "idea": document.idea,
        "baseline": report.baseline.name,
        "metric": report.metric,
        "lower_is_better": report.lower_is_better,
        "protocol": report.protocol,
        "imported": imported,
        "verdict": document.practical_verdict,
        "replication": comparison.replication,
        "replicated": comparison.replicated,
        "comparisons": comparison.comparisons,
        "delta_mean": comparison.delta_mean,
        "ci_low": comparison.ci95[0],
        "ci_high": comparison.ci95[1],
        "p_value": comparison.p_value,
        "p_adjusted": comparison.p_adjusted,
        "mde80": comparison.mde80,
        "time_ratio": report.cost_ratio.seconds,
        "signature": report.mechanism_signature.status,
        "findings": [finding.code for finding in document.findings],
        "blocked": bool(document.blocking),
        "tags": json.dumps(document.tags, sort_keys=True) if document.tags else None,
        "document": json.dumps(document.as_json(), allow_nan=False),
    }
    for role in ROLES:
        arm = report.arm(role)
        row[f"{role}_id"] = arm.arm_id
        row[f"{role}_config"] = None if arm.best_cfg is None else canonical(arm.best_cfg)
        row[f"{role}_run_ids"] = arm.run_ids
        row[f"{role}_mean"] = report.scores(role).mean
    return row
