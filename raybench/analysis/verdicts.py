"""Builds the document of each comparison, from what the protocol decided and what the lake holds."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import polars as pl

from raybench.analysis import findings
from raybench.analysis.detectors import detect_findings
from raybench.analysis.document import (
    BENCH_VERSIONS,
    DIRECTIONS,
    ArmReport,
    BudgetReport,
    ComparisonReport,
    Costs,
    CrossCheckReport,
    Document,
    FailureReport,
    LookReport,
    MetricSentences,
    TunedConfig,
)
from raybench.analysis.evidence import Evidence, Row, RunIds
from raybench.analysis.fields import json_value
from raybench.analysis.further_metrics import further_metrics
from raybench.analysis.scripts import script_report
from raybench.analysis.sentences import write_sentences
from raybench.analysis.signature import signature
from raybench.analysis.statistics import adjusted_statistics, cost_ratio, plain_statistics, summarise_scores
from raybench.errors import Fault
from raybench.lake import Lake
from raybench.plugins.description import Arm, TrackDescription
from raybench.plugins.locations import locate
from raybench.plugins.space import Config
from raybench.protocol.comparison import Comparison
from raybench.protocol.design import SIGNATURE_SEEDS, Design
from raybench.protocol.outcome import ROLES, Look, Outcome, Role, Tuning
from raybench.scripts.description import ScriptArm
from raybench.stats.pairs import Pairs
from raybench.stats.unpaired import Samples

_STAGES = {
    "load": "loading",
    "check": "its checks",
    "tune": "tuning",
    "confirm": "confirmation",
    "measure": "measuring its signature",
}


@dataclass(frozen=True)
class SweepContext:
    """What every document of one sweep shares: its id, design, command and allowed findings."""

    sweep_id: str
    design: Design
    command: str
    allow: frozenset[str] = frozenset()
    budget: BudgetReport | None = None
    tags: dict[str, str] = field(default_factory=dict)


def judge(
    lake: Lake, decided: Sequence[tuple[Comparison, Outcome]], context: SweepContext
) -> Generator[Document, None, None]:
    """Yield one document for each decided comparison, in the order given."""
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
    fault: Fault | None = None,
) -> Document:
    """Return the document of an idea that got no verdict.

    A track or an arm that did not load is given by its name.
    """
    document = _heading(track, arm, context)
    reason = message.strip().rstrip(".")
    if kind == "self_check_failed":
        document.summary = f"Its self-check failed: {reason}."
        advice = f"{document.summary} Fix the mathematics or the check; nothing was trained."
        document.findings = findings.ranked([findings.finding("self_check_failed", advice)], context.allow)
    elif kind == "unfit":
        document.summary = f"It does not fit this track: {reason}."
    else:
        document.summary = f"Stopped in {_STAGES.get(stage, stage)}: {reason}."
    document.verdict = f"{document.idea} on {document.bench_report.track}: not judged. {document.summary}"
    document.limitations = "This says nothing about whether the idea helps."
    document.metrics = MetricSentences(**dict.fromkeys(MetricSentences.model_fields, "Not measured."))
    located = locate(kind, detail, fault, arm)._asdict()
    document.failure = FailureReport(stage=stage, kind=kind, message=message, detail=detail, **located)
    if isinstance(arm, Arm) and arm.predictions:
        document.bench_report.mechanism_signature.status = "inconclusive"
    return document


def _heading(track: TrackDescription | str, arm: Arm | str, context: SweepContext) -> Document:
    """Start a document with what is known before any training."""
    document = Document(how_to_run=context.command)
    document.tags = {**(arm.tags if isinstance(arm, Arm) else {}), **context.tags}
    report = document.bench_report
    report.bench_version = BENCH_VERSIONS[context.design.protocol]
    report.sweep_id, report.allowed = context.sweep_id, sorted(context.allow)
    report.tuned_at, report.timed = context.design.tune_at, context.design.timed
    report.budget = context.budget
    if isinstance(track, str):
        report.track = track
    else:
        report.track, report.track_id, report.sampling = track.name, track.id, track.sampling
        report.model, report.metric = track.model_name, track.metric_name
        report.metric_direction = DIRECTIONS[track.lower_is_better]
    if isinstance(arm, str):
        document.idea = report.idea.name = arm
    else:
        sources = (source for part in arm.parts for source in (part.code.main, *part.code.modules.values()))
        document.idea, document.description = arm.name, arm.doc
        document.files = list(dict.fromkeys(source.path for source in sources))
        if isinstance(arm.parts[0], ScriptArm):
            document.files = list(arm.parts[0].changed)
        _add_identity(report.idea, arm)
    return document


def _document(
    comparison: Comparison, outcome: Outcome, ids: RunIds, evidence: Evidence, context: SweepContext
) -> Document:
    document = _heading(comparison.track, comparison.idea, context)
    document.practical_verdict = outcome.verdict
    report, seeds, design = document.bench_report, outcome.shown.seeds, context.design
    report.comparison_id, report.seeds, report.n_seeds = comparison.id, list(seeds), len(seeds)
    used = outcome.tuning_seeds[: max(outcome.baseline.seeds + outcome.idea.seeds)]
    report.tuning_seeds, report.tuned_on = list(used), comparison.split("tune")
    report.yardsticks = evidence.yardsticks(comparison.track.id)

    runs = {role: evidence.runs(ids.final[role]) for role in ROLES}
    pairs = _pairs(comparison, runs, design)
    for role in ROLES:
        arm, tuned = report.arm(role), [evidence.runs(seed_ids) for seed_ids in ids.tuning[role]]
        _add_identity(arm, comparison.arm(role))
        _add_tuning(arm, getattr(outcome, role), tuned, f"{report.tuned_on}_metric")
        _add_training(arm, runs[role], [run for config in tuned for run in config])
        arm.engine_reason = _engine_reason(comparison, role, evidence)
        arm.patched = evidence.patched(comparison.track.id, comparison.arm(role).id)
        arm.hides_schedule = evidence.hides_schedule(comparison.track.id, comparison.arm(role).id)
        report.scores(role).update(summarise_scores(getattr(pairs, role)))
        if pairs.test_set_error is not None:
            finite = pairs.finite if isinstance(pairs, Pairs) else np.isfinite(getattr(pairs, role))
            blocks = [run["test_blocks"] for run, ok in zip(runs[role], finite, strict=True) if ok]
            arm.test_blocks = json_value(np.array(blocks, dtype=float).mean(axis=0)) if any(blocks) else []
    report.cost_ratio = cost_ratio(report)
    report.further_metrics = further_metrics(runs, design.rules, outcome.shown.weight)
    report.script = script_report(comparison, [*runs["baseline"], *runs["idea"]])

    cross_check = None
    if crossed := outcome.shown.cross_check:
        cross_check = _pairs(comparison, {**runs, crossed.loser: evidence.runs(ids.cross_check)}, design)
    _add_statistics(report.comparison, pairs, cross_check, outcome, design)
    report.comparison.earlier_tests = evidence.earlier_tests(comparison, outcome, context.sweep_id)
    report.mechanism_signature = signature(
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
    evidence.refutations.add_to(report)

    document.findings = findings.ranked(detect_findings(document), context.allow)
    document.unchecked = findings.unchecked(document)
    document.derive_verdict_fields()
    write_sentences(document)
    return document


def _scores(runs: Sequence[Row], column: str) -> list[float | None]:
    return [run[column] if run["status"] == "ok" else None for run in runs]


def _pairs(comparison: Comparison, runs: dict[Role, list[Row]], design: Design) -> Pairs | Samples:
    baseline, idea = (_scores(runs[role], "test_metric") for role in ROLES)
    fixed = comparison.track.sampling == "fixed" and design.rules.exact_test
    blocks = [[run["test_blocks"] for run in runs[role]] for role in ROLES] if fixed else []
    return design.rules.test(baseline, idea, comparison.track.lower_is_better, *blocks)


def _add_identity(report: ArmReport, arm: Arm) -> None:
    report.name, report.arm_id = arm.name, arm.id
    report.hooks, report.reads_files = sorted(arm.hooks), arm.reads_files and not arm.is_script


def _add_tuning(report: ArmReport, tuning: Tuning, runs: list[list[Row]], column: str) -> None:
    for position, (config, rows) in enumerate(zip(tuning.configs, runs, strict=True)):
        error = tuning.errors.get(position)
        scores = _scores(rows, column) if error is None else [None] * tuning.seeds[position]
        report.sweep.append(_tuned_config(config, scores, error))
    report.best_cfg = json_value(dict(tuning.best))
    report.edges, report.sampled_from = list(tuning.edges), tuning.sampled_from


def _tuned_config(config: Config, scores: Sequence[float | None], error: str | None) -> TunedConfig:
    finite = [score for score in scores if score is not None]
    mean = sum(finite) / len(finite) if finite else None
    failures = len(scores) - len(finite)
    return TunedConfig(cfg=dict(config), mean=mean, failures=failures, per_seed=list(scores), error=error)


def _add_training(report: ArmReport, runs: list[Row], tuning_runs: list[Row]) -> None:
    # A diverged run stops early, so its cost is not the arm's.
    whole = [run for run in runs if run["status"] == "ok"]
    counted = [run for run in whole if run["flops"] is not None]
    # Counting arithmetic slows a run of the reference loop, so the time is taken from the others.
    timed = [run for run in whole if run["flops"] is None]
    sources = {"flops": counted, "seconds": timed or whole, "parameters": whole or runs}
    cost = {}
    for key in Costs.model_fields:
        mean = _mean_of(sources.get(key, whole), key)
        cost[key] = int(mean) if mean and key != "seconds" and mean.is_integer() else mean
    report.cost = Costs(**cost)
    typical = (whole or runs)[0]
    report.model, report.model_shape = typical["model"], typical["model_shape"]
    report.engine, report.kernel, report.device = typical["engine"], typical["kernel"], typical["device"]
    report.val_per_seed = json_value(_scores(runs, "val_metric"))
    report.run_ids = [run["run_id"] for run in runs]
    report.update_norm = json_value(_mean_of(whole, "update_norm"))
    reads = {run["read_validation"] for run in (*runs, *tuning_runs)}
    report.read_validation = True if True in reads else None if None in reads else False
    checked = [run["reads_other_rows"] for run in runs if run["reads_other_rows"] is not None]
    report.reads_other_rows = any(checked) if checked else None
    report.data_sources = sorted(
        {name for run in (*runs, *tuning_runs) for name in run["data_sources"] or ()}
    )


def _mean_of(runs: list[Row], column: str) -> float | None:
    """Return the mean, or None unless every run has a value. An amount that was not counted is zero."""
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


def _add_statistics(
    report: ComparisonReport,
    pairs: Pairs | Samples,
    cross_check: Pairs | Samples | None,
    outcome: Outcome,
    design: Design,
) -> None:
    adjusted = adjusted_statistics(
        pairs,
        outcome.verdict,
        design.rules,
        p_adjusted=outcome.p_adjusted,
        alpha=outcome.alpha_adjusted,
        comparisons=outcome.comparisons,
        replication=outcome.replication,
        claim=design.claim,
        margin=design.margin.absolute(pairs.baseline_mean) if design.margin else None,
        cross_check=cross_check,
    )
    report.update(plain_statistics(pairs, outcome.shown.seeds, design.rules), adjusted)
    report.looks = [_look(look) for look in outcome.looks]
    report.stop, report.step_size_only = outcome.stop, bool(outcome.step_size_only)
    report.tuning_luck, report.bank_ideas = outcome.tuning_luck, outcome.bank_ideas
    report.replication, report.replicated = outcome.replication, outcome.replicated


def _look(look: Look) -> LookReport:
    report = LookReport(n_seeds=len(look.seeds), weight=look.weight, p_direct=look.p_direct, p=look.p)
    report.n_baseline = len(look.baseline_seeds) if look.baseline_seeds else None
    report.cut_short = look.cut_short
    if crossed := look.cross_check:
        config = dict(crossed.config)
        report.cross_check = CrossCheckReport(
            loser=crossed.loser, cfg=config, p_value=crossed.p_value, kind=crossed.kind
        )
    return report
