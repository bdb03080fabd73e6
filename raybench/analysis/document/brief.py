"""The short form of a verdict document, for a program that reads many."""

import json
from typing import Any

from raybench.analysis.document.verdict import Document, PracticalVerdict
from raybench.analysis.fields import Bool, Float, Int, Interval, Json, JsonModel, Str
from raybench.analysis.sentences import shortened
from raybench.errors import FIX

MOST_BYTES = 990
"""This leaves room for the brackets of a list within 1,000 bytes."""


class BriefFailure(JsonModel):
    """Where an idea failed. The brief's summary says how."""

    code: Str = ""
    file: Str | None = None
    line: Int | None = None
    fix: Str | None = None


class Brief(JsonModel):
    """A verdict in under 1 kB. Each key holds what the key of that name holds in the whole document."""

    idea: Str | None = None
    track: Str | None = None
    practical_verdict: PracticalVerdict = "not judged"
    worked: Bool = False
    summary: Str = ""
    delta_mean: Float | None = None
    ci95: Interval = [None, None]
    p_adjusted: Float | None = None
    n_seeds: Int | None = None
    replicated: Bool = False
    signature: Str = "undeclared"
    blocking: list[Str] = []
    """The codes of the blocking findings."""
    warnings: list[Str] = []
    """The codes of the others."""
    failure: BriefFailure | None = None
    sweep_id: Str | None = None


def brief_of(document: Document) -> Json:
    """Return a document's brief. Sentences are cut to fit, and names only if that is not enough."""
    report = document.bench_report
    comparison = report.comparison
    brief = Brief(
        idea=document.idea,
        track=report.track,
        practical_verdict=document.practical_verdict,
        worked=document.worked,
        summary=document.summary,
        delta_mean=comparison.delta_mean,
        ci95=comparison.ci95,
        p_adjusted=comparison.p_adjusted,
        n_seeds=report.n_seeds,
        replicated=comparison.replicated,
        signature=report.mechanism_signature.status,
        blocking=list(dict.fromkeys(document.blocking)),
        warnings=list(dict.fromkeys(f.code for f in document.findings if f.code not in document.blocking)),
        sweep_id=report.sweep_id,
    )
    if failed := document.failure:
        fix = failed.detail if failed.kind in ("input", "budget") else failed.detail.partition(FIX)[2]
        brief.failure = BriefFailure(
            code=failed.code or failed.kind, file=failed.file, line=failed.line, fix=fix.strip() or None
        )
    short = brief.as_json()
    failure = short["failure"] or {}
    _cut_to_fit(short, [(short, "summary"), (failure, "fix")], shortest=80)
    while short["warnings"] and _is_too_long(short):
        short["warnings"].pop()
    texts = [(short, "summary"), (failure, "fix"), (short, "idea"), (short, "track"), (failure, "file")]
    _cut_to_fit(short, texts, shortest=1)
    return short


def _is_too_long(brief: Json) -> bool:
    return len(json.dumps(brief)) > MOST_BYTES


def _cut_to_fit(brief: Json, texts: list[tuple[dict[str, Any], str]], shortest: int) -> None:
    """Shorten the longest of some texts, again and again."""
    while _is_too_long(brief):
        owner, key = max(texts, key=lambda text: len(text[0].get(text[1]) or ""))
        if (length := len(owner.get(key) or "")) <= shortest:
            return
        owner[key] = shortened(owner[key], max(shortest, min(MOST_BYTES, length * 9 // 10)))
