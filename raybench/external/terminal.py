"""Formats the results of `compare`, `audit` and `import` for the terminal."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence

import click

from raybench.analysis.document import NOT_JUDGED, ComparisonReport, Finding, blocking_codes
from raybench.analysis.sentences import assumed, assumptions, counted, interval, listing, number, tested_on
from raybench.external.audit import Audit
from raybench.external.compare import TableComparison, in_terms_of
from raybench.external.importing import ImportResult
from raybench.report.escaping import one_line

_COLOURS = {"helps": "green", "no worse": "green", "harms": "red", "blocking": "red", "warning": "yellow"}


def comparison_lines(comparisons: Sequence[TableComparison]) -> Iterator[str]:
    """Yield the lines that `raybench compare` prints. Notes that all ideas share come once, last."""
    first = comparisons[0]
    shared = [note for note in first.notes if all(note in other.notes for other in comparisons)]
    for comparison in comparisons:
        title = f"{comparison.idea} against {comparison.baseline}"
        yield _heading(title, comparison.practical_verdict)
        yield from _statistics(
            comparison, comparison.baseline_mean, comparison.idea_mean, first.metric_direction
        )
        yield _wrapped(comparison.summary)
        yield from _findings(comparison.findings)
        yield from (_wrapped(note) for note in comparison.notes if note not in shared)
        yield ""
    closing = (
        in_terms_of(first.replicate, assumptions(first))
        if len(comparisons) == 1
        else (
            f"The verdicts rest on p adjusted by Holm's method for {len(comparisons)} comparisons. "
            f"The test assumes {assumed(first)}, so it can miss a rare blow-up."
        )
    )
    yield from (_wrapped(note, indent="") for note in (*shared, closing))


def audit_lines(audits: Sequence[Audit]) -> Iterator[str]:
    """Yield the lines that `raybench audit` prints: each report's findings, and then a count."""
    documents = [audit.document for audit in audits]
    for document, source, _ in audits:
        report = document.bench_report
        title = f"{source}: {document.idea} on {report.track}"
        yield _heading(title, document.practical_verdict, document.blocking)
        if document.practical_verdict == NOT_JUDGED:
            yield _wrapped(document.summary)
        else:
            means = report.baseline.full.mean, report.idea.mean
            yield from _statistics(report.comparison, *means, report.metric_direction)
        yield from _findings(document.findings)
        if codes := [entry.code for entry in document.unchecked]:
            yield _wrapped(f"The report says too little to check {listing(codes)}.")
        yield ""
    blocked = sum(bool(document.blocking) for document in documents)
    wrong = sum(any(f.code == "figure_mismatch" for f in document.findings) for document in documents)
    mismatched = f"{wrong} with a figure that does not follow from the per-seed values"
    yield f"{counted(len(documents), 'report')}: {blocked} with a blocking finding, {mismatched}."


def import_lines(results: Sequence[ImportResult], lake: str) -> Iterator[str]:
    """Yield the lines that `raybench import` prints: one for each report, and then a count."""
    for result in results:
        title = f"{result.source}: {result.idea} on {result.track}"
        codes = blocking_codes(result.findings)
        yield _heading(title, result.verdict, codes) + ("" if result.added else " (already in the lake)")
    added = sum(result.added for result in results)
    yield f"Added {added} of {counted(len(results), 'report')} to {one_line(lake)}."


def _heading(title: str, verdict: str, blocked_by: Sequence[str] = ()) -> str:
    line = click.style(f"{one_line(title)}: ", bold=True)
    line += click.style(verdict, fg=_COLOURS.get(verdict), bold=True)
    return line + (
        click.style(f", blocked by {one_line(listing(blocked_by))}", fg="red") if blocked_by else ""
    )


def _statistics(
    comparison: ComparisonReport | TableComparison,
    baseline: float | None,
    idea: float | None,
    direction: str | None,
) -> Iterator[str]:
    yield f"  means   baseline {number(baseline, digits=6)}, idea {number(idea, digits=6)} ({direction})"
    if comparison.delta_mean is not None:
        change = number(comparison.delta_mean, signed=True, digits=6)
        yield f"  change  {change}, 95% interval {interval(comparison.ci95, digits=4)}"
    p = number(comparison.p_value)
    if comparison.p_exact is not None:
        p += f" under protocol v1, {number(comparison.p_exact)} exactly"
    elif comparison.p_adjusted != comparison.p_value:
        label = "adjusted" if comparison.claim == "better" else "for no worse"
        p += f", {label} {number(comparison.p_adjusted)}"
    yield f"  p       {p}, on {tested_on(comparison, 'pair')}"


def _findings(findings: Sequence[Finding]) -> Iterator[str]:
    for finding in findings:
        severity = one_line(finding.severity)
        line = _wrapped(f"{severity} {finding.code}: {finding.message}", hanging="  ")
        yield line.replace(severity, click.style(severity, fg=_COLOURS.get(severity)), 1)


def _wrapped(text: str, indent: str = "  ", hanging: str = "") -> str:
    width = max(40, min(shutil.get_terminal_size().columns, 110))
    return textwrap.fill(
        one_line(text),
        width,
        initial_indent=indent,
        subsequent_indent=indent + hanging,
        break_on_hyphens=False,
        break_long_words=False,
    )
