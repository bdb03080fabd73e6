"""The paired statistics of a sweep, on a table of results made elsewhere."""

import math
import os
from collections.abc import Iterable
from typing import Any, Literal

import polars as pl

from raybench import limits
from raybench.analysis import checks, findings
from raybench.analysis.document import DIRECTIONS, blank_document, scores_of, strict
from raybench.analysis.figures import decided_figures, plain_figures, score_figures
from raybench.analysis.scores import Columns, Scores, Seed, read_scores
from raybench.analysis.sentences import some, summary
from raybench.errors import InputError
from raybench.protocol.design import ALPHA, Margin
from raybench.stats.multiple import benjamini_hochberg, holm
from raybench.stats.pairs import Pairs
from raybench.tables import Table, load_table
from raybench.tables.table import Decimal

Missing = Literal["refuse", "drop", "diverged"]
MOST_ROWS = 1_000_000


def compare(
    table: str | os.PathLike[str] | pl.DataFrame,
    *,
    lower_is_better: bool | None = None,
    higher_is_better: bool | None = None,
    seed: str | None = None,
    baseline: str | None = None,
    idea: str | Iterable[str] = (),
    arm: str | None = None,
    value: str | None = None,
    margin: str | float | None = None,
    claim: Literal["better", "no-worse"] = "better",
    missing: Missing = "refuse",
    decimal: Decimal | None = None,
) -> Any:
    """Compare each idea in a table with its baseline. Gives one `comparison`, or a list for several ideas.

    A wide table has a column for each arm, which `baseline` and `idea` name. A long one has a column of
    arms (`arm`) and one of scores (`value`), and then they name labels in the first.
    """
    lower = _direction(lower_is_better, higher_is_better)
    declared = None if margin is None else Margin.parse(str(margin))
    for option, given, choices in (
        ("claim", claim, ("better", "no-worse")),
        ("missing", missing, ("refuse", "drop", "diverged")),
    ):
        if given not in choices:
            raise InputError(f"--{option} is {given!r}.", f"Choose from: {', '.join(choices)}.")
    if claim == "no-worse" and declared is None:
        raise InputError(
            "--claim no-worse needs a margin.", "Say how much worse would not matter: --margin 1%."
        )

    cells = (
        Table("The table", table) if isinstance(table, pl.DataFrame) else load_table(table, decimal=decimal)
    )
    if not 0 < cells.cells.height <= MOST_ROWS:
        raise InputError(
            f"{cells.name} has {cells.cells.height:,} rows, and must have from 1 to {MOST_ROWS:,}.",
            "Give one final score for each arm and seed.",
        )
    ideas = [idea] if isinstance(idea, str) else list(map(str, idea))
    scores = read_scores(cells, Columns(seed, None if baseline is None else str(baseline), ideas, arm, value))
    limits.COMPARISONS.check(len(scores.arms) - 1, cells.name)
    limits.SEEDS.check(len(scores.places), cells.name)
    paired = {name: _pair(scores, name, lower, missing, cells.name) for name in list(scores.arms)[1:]}
    comparisons = _judge(paired, scores, declared, claim)
    return comparisons[0] if len(comparisons) == 1 else comparisons


def _direction(lower: bool | None, higher: bool | None) -> bool:
    said = {*([] if lower is None else [bool(lower)]), *([] if higher is None else [not higher])}
    if len(said) != 1:
        raise InputError(
            "The metric's direction was given both ways."
            if said
            else "The metric's direction was not given.",
            "Give --lower-is-better for a loss or an error, "
            "or --higher-is-better for an accuracy or a reward.",
        )
    return said.pop()


def _pair(
    scores: Scores, idea: str, lower: bool, missing: Missing, name: str
) -> tuple[Pairs, list[Seed], list[str]]:
    """The pairs in order of seed, their seeds, and a note on any seed that lacks a partner."""
    arms = {arm: scores.arms[arm] for arm in (scores.baseline, idea)}
    seeds = sorted(
        {seed for arm in arms.values() for seed in arm}, key=lambda seed: (isinstance(seed, str), seed)
    )
    gaps = {arm: [seed for seed in seeds if values.get(seed) is None] for arm, values in arms.items()}
    lacking = [
        f"{arm!r} has no score for {some([scores.places[s] for s in gap])}"
        for arm, gap in gaps.items()
        if gap
    ]
    notes = []
    if lacking and missing == "refuse":
        raise InputError(
            f"In {name}, {'; '.join(lacking)}.",
            "Add the scores. Or give --missing diverged if those runs failed, "
            "and --missing drop if they were never "
            "run: dropping failed runs flatters their arm.",
        )
    if lacking:
        done = "Left out" if missing == "drop" else "Counted as diverged"
        notes.append(f"{done}: {'; '.join(lacking)}.")
    if missing == "drop":
        absent = {seed for gap in gaps.values() for seed in gap}
        seeds = [seed for seed in seeds if seed not in absent]
    if not seeds:
        raise InputError(
            f"In {name}, {idea!r} shares no seed with {scores.baseline!r}.", "Run both on the same seeds."
        )
    baseline_scores, idea_scores = ([values.get(seed) for seed in seeds] for values in arms.values())
    return Pairs(baseline_scores, idea_scores, lower), seeds, notes


def _judge(
    paired: dict[str, tuple[Pairs, list[Seed], list[str]]],
    scores: Scores,
    declared: Margin | None,
    claim: str,
) -> list[dict[str, Any]]:
    m = len(paired)
    margins = [
        declared.absolute(pairs.baseline_mean) if declared else None for pairs, _, _ in paired.values()
    ]
    p_values = [
        pairs.p_value(ALPHA / m)
        if claim == "better"
        else pairs.p_no_worse(margin or 0.0, ALPHA / m)
        if pairs.finite.any()
        else 1.0
        for (pairs, _, _), margin in zip(paired.values(), margins, strict=True)
    ]
    adjusted, exploratory = holm(p_values), benjamini_hochberg(p_values)
    alpha = (1 if claim == "better" else 2) * ALPHA / max(1, m - int((adjusted <= ALPHA).sum()))
    comparisons = []
    for i, (idea, (pairs, seeds, notes)) in enumerate(paired.items()):
        verdict = _verdict(pairs, adjusted[i] <= ALPHA, claim, margins[i])
        figures = plain_figures(pairs, seeds) | decided_figures(
            pairs, verdict, p_adjusted=adjusted[i], alpha=alpha, comparisons=m, claim=claim, margin=margins[i]
        )
        comparison = {
            "idea": idea,
            "baseline": scores.baseline,
            "practical_verdict": verdict,
            "summary": summary(verdict, figures, scores.metric or "the score", rerun="{} seeds"),
            "metric_direction": DIRECTIONS[pairs.lower_is_better],
            "baseline_mean": pairs.baseline_mean,
            "idea_mean": pairs.idea_mean,
            "seeds": seeds,
            **figures,
            "p_benjamini_hochberg": exploratory[i],
            "findings": _findings(pairs, verdict, figures),
            "notes": [*scores.notes, *notes],
        }
        comparisons.append(strict(comparison))
    return comparisons


def _verdict(pairs: Pairs, rejected: bool, claim: str, margin: float | None) -> str:
    if claim == "better" and (
        pairs.all_zero or (margin and math.isfinite(margin) and pairs.within(margin, 2 * ALPHA))
    ):
        return "no effect"
    if rejected and claim == "better" and pairs.gain < 0:
        return "harms"
    if not rejected or pairs.idea_failures > pairs.baseline_failures:
        return "inconclusive"
    return "helps" if claim == "better" else "no worse"


def _findings(pairs: Pairs, verdict: str, figures: dict[str, Any]) -> list[findings.Finding]:
    document = blank_document()
    document["practical_verdict"] = verdict
    document["bench_report"]["comparison"].update(figures)
    scores_of(document, "baseline").update(score_figures(pairs.baseline))
    scores_of(document, "idea").update(score_figures(pairs.idea))
    return findings.ranked(checks.find(document))
