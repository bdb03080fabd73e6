"""Applies a sweep's paired statistics to a table of results that were made elsewhere."""

import math
import os
from collections.abc import Iterable
from typing import Any, Literal

import polars as pl

from raybench import limits
from raybench.analysis import findings
from raybench.analysis.detectors import detect_findings
from raybench.analysis.document import DIRECTIONS, AdjustedStatistics, Document, Finding, PlainStatistics
from raybench.analysis.fields import Float, JsonModel, SeedLabel, Str
from raybench.analysis.sentences import some, summary
from raybench.analysis.statistics import adjusted_statistics, plain_statistics, summarise_scores
from raybench.errors import InputError
from raybench.external.scores import ArmScores, Columns, Seed, read_scores
from raybench.protocol.design import ALPHA, Margin
from raybench.protocol.rules import RULES
from raybench.stats.multiple import benjamini_hochberg, holm
from raybench.stats.pairs import Pairs
from raybench.tables import Table, load_table
from raybench.tables.table import Decimal

Missing = Literal["refuse", "drop", "diverged"]
MOST_ROWS = 1_000_000
_RULES = RULES["default"]


class _Heading(JsonModel):
    idea: Str
    baseline: Str
    practical_verdict: Str
    summary: Str
    metric_direction: Str
    baseline_mean: Float | None = None
    idea_mean: Float | None = None
    seeds: list[SeedLabel]


class TableComparison(AdjustedStatistics, PlainStatistics, _Heading):
    """The verdict on one idea of a table, as `raybench compare --json` prints it."""

    p_benjamini_hochberg: Float
    findings: list[Finding]
    notes: list[Str]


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
    """Compare each idea in a table of scores with its baseline, by a paired sign-flip test.

    A wide table has a column for each arm. A long table has one column of labels and one of scores. With
    several ideas, the verdicts rest on p-values adjusted by Holm's method.

    Args:
        table: A polars frame, or the path of a CSV, TSV, Parquet or JSON file.
        lower_is_better: Whether the scores are losses or errors. Give this or `higher_is_better`.
        higher_is_better: Whether the scores are accuracies or rewards.
        seed: The column that pairs the scores. By default it is found by its name.
        baseline: The baseline's column, or its label in a long table.
        idea: The columns or labels of the ideas. By default every other arm is an idea.
        arm: The column of labels in a long table.
        value: The column of scores in a long table.
        margin: The largest change that does not matter, such as `"1%"` or `0.02`.
        claim: `"no-worse"` tests only that an idea is not worse by the margin.
        missing: Whether a seed that lacks a score is refused, dropped, or counted as diverged.
        decimal: `"point"` or `"comma"`, for a file in which 1,234 could be read either way.

    Returns:
        A dict with the verdict and its statistics, or a list of such dicts if there are several ideas.

    Raises:
        InputError: The table is ambiguous or incomplete, or the metric's direction was not given.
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
    comparisons = [comparison.as_json() for comparison in _judge(paired, scores, declared, claim)]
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
    scores: ArmScores, idea: str, lower: bool, missing: Missing, name: str
) -> tuple[Pairs, list[Seed], list[str]]:
    """Return the pairs in order of seed, their seeds, and a note on any seed that lacks a partner."""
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
    scores: ArmScores,
    declared: Margin | None,
    claim: str,
) -> list[TableComparison]:
    m = len(paired)
    strictest = ALPHA / _RULES.alpha_shares(m)
    margins = [
        declared.absolute(pairs.baseline_mean) if declared else None for pairs, _, _ in paired.values()
    ]
    p_values = [
        pairs.p_value(strictest)
        if claim == "better"
        else pairs.p_no_worse(margin or 0.0, strictest)
        if pairs.finite.any()
        else 1.0
        for (pairs, _, _), margin in zip(paired.values(), margins, strict=True)
    ]
    adjusted, exploratory = holm(p_values), benjamini_hochberg(p_values)
    alpha = (1 if claim == "better" else 2) * ALPHA / _RULES.alpha_shares(m - int((adjusted <= ALPHA).sum()))
    comparisons = []
    for i, (idea, (pairs, seeds, notes)) in enumerate(paired.items()):
        verdict = _verdict(pairs, adjusted[i] <= ALPHA, claim, margins[i])
        plain = plain_statistics(pairs, seeds, _RULES)
        decided = adjusted_statistics(
            pairs,
            verdict,
            _RULES,
            p_adjusted=adjusted[i],
            alpha=alpha,
            comparisons=m,
            claim=claim,
            margin=margins[i],
        )
        document = _document(pairs, verdict, plain, decided)
        comparison = TableComparison(
            idea=idea,
            baseline=scores.baseline,
            practical_verdict=verdict,
            summary=summary(
                verdict, document.bench_report.comparison, scores.metric or "the score", rerun="{} seeds"
            ),
            metric_direction=DIRECTIONS[pairs.lower_is_better],
            baseline_mean=pairs.baseline_mean,
            idea_mean=pairs.idea_mean,
            seeds=seeds,
            p_benjamini_hochberg=exploratory[i],
            findings=findings.ranked(detect_findings(document)),
            notes=[*scores.notes, *notes],
        )
        comparison.update(plain, decided)
        comparisons.append(comparison)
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


def _document(pairs: Pairs, verdict: str, plain: PlainStatistics, decided: AdjustedStatistics) -> Document:
    """Put what a table can tell into a document, so that a sweep's detectors and sentences apply to it."""
    document = Document(practical_verdict=verdict)
    report = document.bench_report
    report.comparison.update(plain, decided)
    report.baseline.full = summarise_scores(pairs.baseline)
    report.idea.update(summarise_scores(pairs.idea))
    return document
