"""Turns a finished sweep's decisions into verdict documents, and stores them."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

from raybench.analysis.ablation import ablation_report
from raybench.analysis.document import Document, verdict_row
from raybench.analysis.fields import Json
from raybench.analysis.ladders import ladder_report
from raybench.analysis.pooling import add_over_tracks
from raybench.analysis.speedups import run_costs, speedup_report
from raybench.analysis.verdicts import SweepContext, judge, not_judged
from raybench.errors import Fault
from raybench.inputs.comparisons import Planned, PlannedComparison
from raybench.lake import Lake
from raybench.protocol.comparison import Comparison
from raybench.protocol.outcome import Outcome


class Unjudged(NamedTuple):
    """The reason that a comparison got no verdict."""

    stage: str
    kind: str
    message: str
    detail: str = ""
    fault: Fault | None = None


Decision = tuple[Comparison, Outcome] | Unjudged


def write_verdicts(
    planned: Planned,
    decisions: list[Decision],
    lake: Lake,
    context: SweepContext,
    heartbeat: Callable[[], None],
) -> list[Json]:
    """Build one document for each planned comparison, add them to the lake, and return them as JSON."""
    built = []
    # Thousands of verdicts take minutes, and a silent sweep is taken for dead.
    for document in _documents(planned, decisions, lake, context):
        built.append(document)
        heartbeat()
    add_over_tracks(built)
    lake.append("verdicts", map(verdict_row, built), context.sweep_id)
    return [document.as_json() for document in built]


def _documents(
    planned: Planned, decisions: list[Decision], lake: Lake, context: SweepContext
) -> Iterator[Document]:
    decided = [item for item in decisions if not isinstance(item, Unjudged)]
    costs = run_costs(lake, decided)
    with closing(judge(lake, decided, context)) as judged:
        for entry, decision in zip(planned, decisions, strict=True):
            if isinstance(decision, Unjudged):
                arm = entry.idea if isinstance(entry, PlannedComparison) else entry.idea.name
                yield not_judged(entry.track, arm, context, **decision._asdict())
                continue
            assert isinstance(entry, PlannedComparison)
            document = next(judged)
            caveats = [document.limitations, entry.track.scope, *entry.track.warnings]
            document.limitations = " ".join(filter(None, caveats))
            (comparison, outcome), report = decision, document.bench_report
            if outcome.speedup:
                report.comparison.speedup = speedup_report(
                    comparison, outcome.speedup, costs, document.blocking
                )
            if outcome.ablation:
                report.ablation = ablation_report(outcome.ablation, report.comparison.margin)
            if outcome.ladder and entry.plan.rung:
                report.ladder = ladder_report(outcome.ladder, entry.plan.rung)
            yield document
