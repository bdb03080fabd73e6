"""The report on each comparison of a sweep, from what the protocol decided and what the lake holds."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from raybench.analysis import checks, findings
from raybench.analysis.document import (
    COSTS,
    DIRECTIONS,
    Document,
    blank_document,
    scores_of,
    strict,
    verdict_fields,
)
from raybench.analysis.evidence import Evidence, Row, RunIds
from raybench.analysis.figures import cost_ratio, decided_figures, plain_figures, score_figures
from raybench.analysis.sentences import write_sentences
from raybench.analysis.signature import signature
from raybench.lake import Lake
from raybench.plugins.description import Arm, TrackDescription
from raybench.protocol.comparison import Comparison
from raybench.protocol.design import SIGNATURE_SEEDS, Design
from raybench.protocol.outcome import ROLES, Look, Outcome, Role, Tuning
from raybench.stats.pairs import Pairs

_STAGES = {
    "load": "loading",
    "check": "its checks",
    "tune": "tuning",
    "confirm": "confirmation",
    "measure": "measuring its signature",
}


@dataclass(frozen=True)
class SweepContext:
    sweep_id: str
    design: Design
    command: str
    allow: frozenset[str] = frozenset()


def judge(
    lake: Lake, decided: Sequence[tuple[Comparison, Outcome]], context: SweepContext
) -> Generator[Document, None, None]:
    """One document for each decided comparison, in the order given."""
    if not decided:
        return
    evidence = Evidence(lake, decided, context.design)
    # Most of the time goes to NumPy's sorts for exact intervals, which let other threads run.
    with ThreadPoolExecutor(min(4, pl.thread_pool_size())) as pool:
        comparisons, outcomes = zip(*decided, strict=True)
        write = partial(_document, evidence=evidence, context=context)
        yield from pool.map(write, comparisons, outcomes, evidence.ids)


def not_judged(
    track: TrackDescription | str,
    arm: Arm | str,
    context: SweepContext,
    *,
    stage: str,
    kind: str,
    message: str,
    detail: str = "",
) -> Document:
    """The document of an idea that got no verdict. Give a name for a track or an arm that did not load."""
    document = _heading(track, arm, context)
    reason = message.strip().rstrip(".")
    if kind == "self_check_failed":
        document["summary"] = f"Its self-check failed: {reason}."
        advice = f"{document['summary']} Fix the mathematics or the check; nothing was trained."
        document["findings"] = findings.ranked([findings.finding("self_check_failed", advice)], context.allow)
    elif kind == "unfit":
        document["summary"] = f"It does not fit this track: {reason}."
    else:
        document["summary"] = f"Stopped in {_STAGES.get(stage, stage)}: {reason}."
    track_name = document["bench_report"]["track"]
    document["verdict"] = f"{document['idea']} on {track_name}: not judged. {document['summary']}"
    document["limitations"] = "This says nothing about whether the idea helps."
    document["metrics"] = dict.fromkeys(document["metrics"], "Not measured.")
    document["failure"] = {"stage": stage, "kind": kind, "message": message, "detail": detail}
    if isinstance(arm, Arm) and arm.predictions:
        document["bench_report"]["mechanism_signature"]["status"] = "inconclusive"
    return document


def _heading(track: TrackDescription | str, arm: Arm | str, context: SweepContext) -> Document:
    document = blank_document()
    report = document["bench_report"]
    document["how_to_run"] = context.command
    report["bench_version"] = 1 if context.design.protocol == "v1" else 2
    report["sweep_id"], report["allowed"] = context.sweep_id, sorted(context.allow)
    if isinstance(track, str):
        report["track"] = track
    else:
        report.update(track=track.name, track_id=track.id, model=track.model_name, metric=track.metric_name)
        report.update(metric_direction=DIRECTIONS[track.lower_is_better], sampling=track.sampling)
    if isinstance(arm, str):
        document["idea"] = report["idea"]["name"] = arm
    else:
        sources = (source for part in arm.parts for source in (part.code.main, *part.code.modules.values()))
        document.update(
            idea=arm.name, description=arm.doc, files=list(dict.fromkeys(s.path for s in sources))
        )
        report["idea"].update(_identity(arm))
    return document


def _identity(arm: Arm) -> dict[str, Any]:
    return {"name": arm.name, "arm_id": arm.id, "hooks": sorted(arm.hooks), "reads_files": arm.reads_files}


def _document(
    comparison: Comparison, outcome: Outcome, ids: RunIds, evidence: Evidence, context: SweepContext
) -> Document:
    document = _heading(comparison.track, comparison.idea, context)
    document["practical_verdict"] = outcome.verdict
    report, seeds = document["bench_report"], outcome.shown.seeds
    report.update(comparison_id=comparison.id, seeds=seeds, n_seeds=len(seeds))
    report.update(tuning_seeds=context.design.tuning_seeds, tuned_on=comparison.split("tune"))
    report["yardsticks"] = evidence.yardsticks(comparison.track.id)

    runs = {role: evidence.runs(ids.final[role]) for role in ROLES}
    pairs = _pairs(comparison, runs, context.design)
    for role in ROLES:
        tuned = [evidence.runs(seed_ids) for seed_ids in ids.tuning[role]]
        report[role].update(_identity(comparison.arm(role)))
        report[role].update(_search(getattr(outcome, role), tuned, f"{report['tuned_on']}_metric"))
        report[role].update(_training(runs[role], [run for config in tuned for run in config]))
        report[role]["engine_reason"] = _engine_reason(comparison, role, evidence)
        report[role]["patched"] = evidence.patched(comparison.track.id, comparison.arm(role).id)
        scores_of(document, role).update(score_figures(getattr(pairs, role)))
        if pairs.test_set_error is not None:
            blocks = [run["test_blocks"] for run, ok in zip(runs[role], pairs.finite, strict=True) if ok]
            report[role]["test_blocks"] = np.array(blocks, dtype=float).mean(axis=0) if any(blocks) else []
    report["cost_ratio"] = cost_ratio(report)

    cross_check = None
    if check := outcome.shown.cross_check:
        cross_check = _pairs(
            comparison, {**runs, check.loser: evidence.runs(ids.cross_check)}, context.design
        )
    report["comparison"].update(_statistics(pairs, cross_check, outcome, context.design))
    report["comparison"]["earlier_tests"] = evidence.earlier_tests(comparison, outcome, context.sweep_id)
    report["mechanism_signature"] = signature(
        [
            (
                p,
                evidence.readings(ids.measurements["idea"][p.name]),
                evidence.readings(ids.measurements["baseline"][p.name]),
            )
            for p in comparison.idea.predictions
        ],
        seeds[:SIGNATURE_SEEDS],
    )

    document = strict(document)
    document["findings"] = findings.ranked(checks.find(document), context.allow)
    document["unchecked"] = findings.unchecked(document)
    document.update(verdict_fields(document))
    write_sentences(document)
    return document


def _scores(runs: Sequence[Row], column: str) -> list[float | None]:
    return [run[column] if run["status"] == "ok" else None for run in runs]


def _pairs(comparison: Comparison, runs: dict[Role, list[Row]], design: Design) -> Pairs:
    baseline, idea = (_scores(runs[role], "test_metric") for role in ROLES)
    fixed = comparison.track.sampling == "fixed" and design.protocol != "v1"
    blocks = [[run["test_blocks"] for run in runs[role]] for role in ROLES] if fixed else []
    return Pairs(baseline, idea, comparison.track.lower_is_better, *blocks)


def _search(tuning: Tuning, runs: list[list[Row]], column: str) -> dict[str, Any]:
    sweep = []
    for config, rows in zip(tuning.configs, runs, strict=True):
        scores = _scores(rows, column)
        finite = [score for score in scores if score is not None]
        mean = sum(finite) / len(finite) if finite else None
        sweep.append({"cfg": config, "mean": mean, "failures": len(scores) - len(finite), "per_seed": scores})
    return {
        "best_cfg": tuning.best,
        "sweep": sweep,
        "edges": tuning.edges,
        "sampled_from": tuning.sampled_from,
    }


def _training(runs: list[Row], tuning_runs: list[Row]) -> dict[str, Any]:
    # A diverged run stops early, so its cost is not the arm's.
    whole = [run for run in runs if run["status"] == "ok"]
    cost = {}
    for key in COSTS:
        mean = _mean_of(whole or (runs if key == "parameters" else []), key)
        cost[key] = int(mean) if mean and key != "seconds" and mean.is_integer() else mean
    reads = {run["read_validation"] for run in (*runs, *tuning_runs)}
    return {
        **{key: (whole or runs)[0][key] for key in ("model", "model_shape", "engine", "kernel", "device")},
        "val_per_seed": _scores(runs, "val_metric"),
        "run_ids": [run["run_id"] for run in runs],
        "cost": cost,
        "update_norm": _mean_of(whole, "update_norm"),
        "read_validation": True if True in reads else None if None in reads else False,
    }


def _mean_of(runs: list[Row], column: str) -> float | None:
    """None unless every run has it. An arm that trains itself reports zero for what was not counted."""
    amounts = [run[column] for run in runs]
    return sum(amounts) / len(amounts) if amounts and all(amounts) else None


def _engine_reason(comparison: Comparison, role: Role, evidence: Evidence) -> str | None:
    if comparison.kernel != "reference":
        return None
    own, other = (comparison.arm(r) for r in (ROLES if role == "baseline" else ROLES[::-1]))
    if reason := evidence.reference_reason(comparison.track.id, own.id):
        return reason
    if evidence.reference_reason(comparison.track.id, other.id):
        return f"both arms share an engine, and {other.name} needs the reference loop"
    return None


def _statistics(pairs: Pairs, cross_check: Pairs | None, outcome: Outcome, design: Design) -> dict[str, Any]:
    v1, j = design.protocol == "v1", outcome.replication
    return {
        **plain_figures(pairs, outcome.shown.seeds, v1=v1),
        **decided_figures(
            pairs,
            outcome.verdict,
            p_adjusted=outcome.p_adjusted,
            alpha=outcome.alpha_adjusted,
            comparisons=outcome.comparisons,
            replication=j,
            claim=design.claim,
            margin=design.margin.absolute(pairs.baseline_mean) if design.margin else None,
            cross_check=cross_check,
            v1=v1,
        ),
        "looks": [_look(look) for look in outcome.looks],
        "stop": outcome.stop,
        "step_size_only": outcome.step_size_only,
        "replication": j,
        "replicated": outcome.replicated,
    }


def _look(look: Look) -> dict[str, Any]:
    check = look.cross_check
    return {
        "n_seeds": len(look.seeds),
        "weight": look.weight,
        "p_direct": look.p_direct,
        "p": look.p,
        "cross_check": check and {"loser": check.loser, "cfg": check.config, "p_value": check.p_value},
    }
