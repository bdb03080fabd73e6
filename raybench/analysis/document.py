"""The report on one idea and track: its keys, its verdict fields, and its row in the lake."""

import json
import math
from typing import Any

import numpy as np

from raybench.analysis.shape import DOCUMENT, conformed
from raybench.plugins.space import canonical
from raybench.protocol.outcome import ROLES

Document = dict[str, Any]

COSTS = ("steps", "examples", "backward_passes", "parameters", "seconds")
NOT_JUDGED = "not judged"
DIRECTIONS = {True: "lower is better", False: "higher is better"}
_V1_VERDICTS = {"helps": "idea better (significant)", "harms": "idea worse (significant)"}


def blank_document() -> Document:
    """Every key of a report, with nothing known."""
    return conformed(None, DOCUMENT)


def scores_of(document: Document, role: str) -> dict[str, Any]:
    """An arm's `mean`, `std`, `n` and `per_seed`, which the baseline keeps one level further down."""
    arm = document["bench_report"][role]
    return arm["full"] if role == "baseline" else arm


def is_lower_better(document: Document) -> bool | None:
    direction = document["bench_report"]["metric_direction"]
    return None if direction is None else direction == DIRECTIONS[True]


def comparison_verdict(verdict: str) -> dict[str, Any]:
    """A comparison's `verdict` and `system_worked`, in the words of protocol v1."""
    return {"verdict": _V1_VERDICTS.get(verdict, "no significant win"), "system_worked": verdict == "helps"}


def blocking(document: Document) -> list[str]:
    """The codes of its blocking findings."""
    return [finding["code"] for finding in document["findings"] if finding["severity"] == "blocking"]


def verdict_fields(document: Document) -> dict[str, Any]:
    """The top-level fields that follow from the verdict, the signature and the findings."""
    helps = document["practical_verdict"] == "helps"
    signature = document["bench_report"]["mechanism_signature"]["status"]
    return {
        "worked": helps and not blocking(document) and signature != "refuted",
        "system_verdict": "worked" if helps else "failed",
        "system_judged": document["practical_verdict"] != NOT_JUDGED,
        "mechanism_ok": int(signature == "confirmed"),
    }


def strict(value: Any) -> Any:
    """`value` as strict JSON would give it back: plain types, and null for what is not finite."""
    if isinstance(value, float):
        return float(value) + 0.0 if math.isfinite(value) else None  # adding zero turns -0.0 into 0.0
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [strict(item) for item in value]
    return strict(value.tolist()) if isinstance(value, np.ndarray | np.generic) else value


def verdict_row(document: Document, *, imported: bool = False) -> dict[str, Any]:
    """The document's row in the lake's `verdicts` table."""
    report = document["bench_report"]
    comparison = report["comparison"]
    row = {
        **{key: report[key] for key in ("comparison_id", "track", "track_id", "sampling", "n_seeds")},
        **{key: comparison[key] for key in ("replicated", "comparisons", "delta_mean")},
        **{key: comparison[key] for key in ("p_value", "p_adjusted", "mde80")},
        "idea": document["idea"],
        "baseline": report["baseline"]["name"],
        "metric": report["metric"],
        "replication": comparison["replication"],
        "protocol": "v1" if report["bench_version"] == 1 else "default",
        "imported": imported,
        "verdict": document["practical_verdict"],
        "lower_is_better": is_lower_better(document),
        "ci_low": comparison["ci95"][0],
        "ci_high": comparison["ci95"][1],
        "time_ratio": report["cost_ratio"]["seconds"],
        "signature": report["mechanism_signature"]["status"],
        "findings": [finding["code"] for finding in document["findings"]],
        "blocked": bool(blocking(document)),
        "document": json.dumps(document, allow_nan=False),
    }
    for role in ROLES:
        arm = report[role]
        row[f"{role}_id"] = arm["arm_id"]
        row[f"{role}_config"] = None if arm["best_cfg"] is None else canonical(arm["best_cfg"])
        row[f"{role}_run_ids"] = arm["run_ids"]
        row[f"{role}_mean"] = scores_of(document, role)["mean"]
    return row
