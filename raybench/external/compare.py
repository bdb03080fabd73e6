"""Applies a sweep's statistics to a table of results that were made elsewhere."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import polars as pl

from raybench import limits
from raybench.analysis import findings
from raybench.analysis.coincidences import could_be_counted, is_coarse
from raybench.analysis.detectors import detect_findings
from raybench.analysis.document import DIRECTIONS, AdjustedStatistics, Document, Finding, PlainStatistics
from raybench.analysis.fields import Float, JsonModel, SeedLabel, Str
from raybench.analysis.sentences import counted, some, summary
from raybench.analysis.statistics import adjusted_statistics, plain_statistics, summarise_scores
from raybench.errors import InputError
from raybench.external.runs import Label, selected, unpacked
from raybench.external.scores import ArmScores, TableHints, read_scores
from raybench.protocol.design import ALPHA, Margin
from raybench.protocol.looks import claim_of, p_value_of, shows_no_effect
from raybench.protocol.rules import RULES, Rules, protocol_named
from raybench.stats.multiple import benjamini_hochberg, holm
from raybench.stats.pairs import Pairs
from raybench.stats.power import fewest_seeds
from raybench.stats.unpaired import Samples
from raybench.tables import load_table
from raybench.tables.files import errors_in
from raybench.tables.table import Decimal

if TYPE_CHECKING:
    import pandas as pd

Missing = Literal["refuse", "drop", "diverged"]
_ADD_THE_SCORES = (
    "Add the scores. Or give --missing diverged if those runs failed, and --missing drop if they were never "
    "run: dropping failed runs flatters their arm."
)


class _Tested(NamedTuple):
    """One idea's scores beside the baseline's, the seeds of its runs, and notes on any that lack a score."""

    pairs: Pairs | Samples
    seeds: list[Label]
    notes: list[str]


class _Heading(JsonModel):
    idea: Str
    baseline: Str
    practical_verdict: Str
    summary: Str
    metric_direction: Str
    baseline_mean: Float | None = None
    idea_mean: Float | None = None
    seeds: list[SeedLabel]
    replicate: Str = "seed"


class TableComparison(AdjustedStatistics, PlainStatistics, _Heading):
    """The verdict on one idea of a table, as `raybench compare --json` prints it."""

    p_benjamini_hochberg: Float
    findings: list[Finding]
    notes: list[Str]


def compare(
    table: "str | os.PathLike[str] | pl.DataFrame | pl.LazyFrame | pd.DataFrame",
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
    protocol: Literal["default", "exact", "lean"] = "default",
    where: Mapping[str, Any] | None = None,
    average: bool = False,
) -> Any:
    """Compare each idea in a table of scores with its baseline, by default with a paired sign-flip test.

    A wide table has a column for each arm. A long table has one column of labels and one of scores. With
    several ideas, the verdicts rest on p-values adjusted by Holm's method.

    Args:
        table: A polars or pandas frame, or the path of a CSV, spreadsheet, Parquet or JSON file.
        lower_is_better: Whether the scores are losses or errors. Give this or `higher_is_better`.
        higher_is_better: Whether the scores are accuracies or rewards.
        seed: The column of replicates, which pairs the scores. By default it is found by its name.
            `"row"` pairs them by position.
        baseline: The baseline's column, or its label in a long table.
        idea: The columns or labels of the ideas. By default every other arm is an idea.
        arm: The column of labels in a long table.
        value: The column of scores in a long table.
        margin: The largest change that does not matter, such as `"1%"` or `0.02`.
        claim: `"no-worse"` tests only that an idea is not worse by the margin.
        missing: Whether a seed that lacks a score is refused, dropped, or counted as diverged.
        decimal: `"point"` or `"comma"`, for a file in which 1,234 could be read either way.
        protocol: `"lean"` uses Student's t-test, for few, unpaired or unequal numbers of runs.
        where: The value that a row must have in each of these columns, as in `{"epoch": 99}`.
        average: Whether the runs of an arm that share a value of `seed` count as one, by their mean.

    Returns:
        A dict with the verdict and its statistics, or a list of such dicts if there are several ideas.

    Raises:
        InputError: The table is ambiguous or incomplete, or the metric's direction was not given.
    """
    lower = _direction(lower_is_better, higher_is_better)
    declared = None if margin is None else Margin.parse(str(margin))
    for option, given, choices in (
        ("claim", claim, ("better", "no-worse")),
        ("protocol", protocol, ("default", "exact", "lean")),
        ("missing", missing, ("refuse", "drop", "diverged")),
    ):
        if given not in choices:
            raise InputError(f"--{option} is {given!r}.", f"Choose from: {', '.join(choices)}.")
    if claim == "no-worse" and declared is None:
        raise InputError(
            "--claim no-worse needs a margin.", "Say how much worse would not matter: --margin 1%."
        )

    with errors_in(table):
        cells = unpacked(load_table(table, decimal=decimal, most_rows=limits.SCORE_ROWS))
        cells = selected(cells, {str(column): str(wanted) for column, wanted in (where or {}).items()})
        ideas = [idea] if isinstance(idea, str) else list(map(str, idea))
        rules = RULES[protocol_named(protocol)]
        baseline = None if baseline is None else str(baseline)
        scores = read_scores(
            cells, TableHints(seed, baseline, ideas, arm, value, average, rules.paired, missing == "refuse")
        )
        limits.COMPARISONS.check(len(scores.replicates.arms) - 1, cells.name)
        limits.SEEDS.check(len(scores.replicates.places), cells.name)
        gather = _pair if rules.paired else _samples
        tested = {
            name: gather(scores, name, lower, missing, cells.name)
            for name in list(scores.replicates.arms)[1:]
        }
    comparisons = [comparison.as_json() for comparison in _judge(tested, scores, declared, claim, rules)]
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


def _pair(scores: ArmScores, idea: str, lower: bool, missing: Missing, name: str) -> _Tested:
    """Return the pairs in order of seed, their seeds, and a note on any seed that lacks a partner."""
    arms = {arm: scores.replicates.arms[arm] for arm in (scores.baseline, idea)}
    seeds = sorted(
        {seed for arm in arms.values() for seed in arm}, key=lambda seed: (isinstance(seed, str), seed)
    )
    gaps = {arm: [seed for seed in seeds if values.get(seed) is None] for arm, values in arms.items()}
    lacking = _lacking(scores, gaps)
    if lacking and missing == "refuse":
        raise InputError(
            f"In {name}, {lacking}.",
            f"{_ADD_THE_SCORES} If the arms have different seeds, give --protocol lean.",
        )
    notes = _notes_on(lacking, missing)
    if missing == "drop":
        absent = {seed for gap in gaps.values() for seed in gap}
        seeds = [seed for seed in seeds if seed not in absent]
    if not seeds:
        raise InputError(
            f"In {name}, {idea!r} shares no seed with {scores.baseline!r}.",
            "Run both on the same seeds, or give --protocol lean.",
        )
    baseline_scores, idea_scores = ([values.get(seed) for seed in seeds] for values in arms.values())
    _refuse_copies(
        list(zip(baseline_scores, idea_scores, strict=True)), f"{scores.baseline!r} and {idea!r}", name
    )
    if len(seeds) < fewest_seeds(ALPHA):
        notes.append("--protocol lean can judge so few runs, if their noise is roughly normal.")
    return _Tested(Pairs(baseline_scores, idea_scores, lower), seeds, notes)


def _lacking(scores: ArmScores, gaps: dict[str, list[Label]]) -> str:
    """Name the replicates on which each arm has no score, and any of its runs that did not finish."""
    return "; ".join(
        f"{arm!r} has no score for {some([scores.replicates.places[seed] for seed in gap])}"
        + (f", as {some(scores.unfinished[arm])}" if scores.unfinished[arm] else "")
        for arm, gap in gaps.items()
        if gap
    )


def _notes_on(lacking: str, missing: Missing) -> list[str]:
    done = "Left out" if missing == "drop" else "Counted as diverged"
    return [f"{done}: {lacking}."] if lacking else []


def _refuse_copies(pairs: list[tuple[float | None, float | None]], arms: str, name: str) -> None:
    """Refuse pairs that repeat each other more than chance allows, since each would count as new evidence."""
    counts = Counter((a, b) for a, b in pairs if a is not None and b is not None and math.isfinite(a + b))
    # An arm that always fails, against one that always succeeds, is no copy.
    if all(a == b or {a, b} == {0, 1} for a, b in counts) or len(counts) == counts.total():
        return
    (first, second), most = counts.most_common(1)[0]
    baselines, ideas = ({pair[side] for pair in counts} for side in (0, 1))
    pasted = min(counts.values()) > 1 and len(counts) == len(baselines) == len(ideas)
    by_chance = is_coarse(sorted(baselines | ideas, key=lambda score: abs(score - first))[:12])
    if (pasted and (len(counts) > 3 or most == len(pairs) > 2)) or not (by_chance or could_be_counted(first)):
        raise InputError(
            f"In {name}, {arms} score exactly {first:.10g} and {second:.10g} "
            f"on {most} of {len(pairs)} seeds. "
            "Those rows are copies, or the seed changes nothing, so they are one result.",
            "Check that each run sets its seed, and give each run once.",
        )


def _samples(scores: ArmScores, idea: str, lower: bool, missing: Missing, name: str) -> _Tested:
    """Return each arm's own runs. One that is listed with no score may have failed, so `missing` decides."""
    arms = {arm: dict(scores.replicates.arms[arm]) for arm in (scores.baseline, idea)}
    notes = []
    # In a wide table, the arm with fewer runs has a shorter column.
    for arm, runs in arms.items() if scores.metric is None and missing == "refuse" else ():
        while runs and not scores.unfinished[arm] and runs[next(reversed(runs))] is None:
            runs.popitem()
        if len(runs) < len(scores.replicates.places):
            notes.append(
                f"The column {arm!r} ends after {counted(len(runs), 'run')}. If others failed, write nan."
            )
    gaps = {arm: [seed for seed, score in runs.items() if score is None] for arm, runs in arms.items()}
    lacking = _lacking(scores, gaps)
    if lacking and missing == "refuse":
        raise InputError(f"In {name}, {lacking}.", _ADD_THE_SCORES)
    kept = [
        {seed: score for seed, score in runs.items() if score is not None or missing == "diverged"}
        for runs in arms.values()
    ]
    if min(map(len, kept)) < 2:
        raise InputError(
            f"In {name}, {scores.baseline!r} has {counted(len(kept[0]), 'run')} "
            f"and {idea!r} has {len(kept[1])}.",
            "Give each arm at least 2, since one run says nothing of its noise.",
        )
    notes += _notes_on(lacking, missing)
    baseline_scores, idea_scores = (list(runs.values()) for runs in kept)
    _refuse_copies(
        list(zip(baseline_scores, idea_scores, strict=False)), f"{scores.baseline!r} and {idea!r}", name
    )
    return _Tested(Samples(baseline_scores, idea_scores, lower), list(kept[1]), notes)


def _judge(
    tested: dict[str, _Tested],
    scores: ArmScores,
    declared: Margin | None,
    claim: str,
    rules: Rules,
) -> list[TableComparison]:
    m, noun = len(tested), scores.replicates.noun
    strictest = ALPHA / rules.alpha_shares(m)
    margins = [
        declared.absolute(pairs.baseline_mean) if declared else None for pairs, _, _ in tested.values()
    ]
    p_values = [
        p_value_of(pairs, claim, margin or 0.0, strictest)
        for (pairs, _, _), margin in zip(tested.values(), margins, strict=True)
    ]
    adjusted, exploratory = holm(p_values), benjamini_hochberg(p_values)
    alpha = (1 if claim == "better" else 2) * ALPHA / rules.alpha_shares(m - int((adjusted <= ALPHA).sum()))
    comparisons = []
    for i, (idea, (pairs, seeds, notes)) in enumerate(tested.items()):
        verdict = _verdict(pairs, adjusted[i] <= ALPHA, claim, margins[i])
        plain = plain_statistics(pairs, seeds, rules)
        decided = adjusted_statistics(
            pairs,
            verdict,
            rules,
            p_adjusted=adjusted[i],
            alpha=alpha,
            comparisons=m,
            claim=claim,
            margin=margins[i],
        )
        document = _document(pairs, verdict, plain, decided)
        sentence = summary(
            verdict, document.bench_report.comparison, scores.metric or "the score", rerun="{} seeds"
        )
        found = findings.ranked(detect_findings(document))
        comparison = TableComparison(
            idea=idea,
            baseline=scores.baseline,
            practical_verdict=verdict,
            summary=in_terms_of(noun, sentence),
            metric_direction=DIRECTIONS[pairs.lower_is_better],
            baseline_mean=pairs.baseline_mean,
            idea_mean=pairs.idea_mean,
            seeds=seeds,
            replicate=noun,
            p_benjamini_hochberg=exploratory[i],
            findings=[findings.finding(f.code, in_terms_of(noun, f.message), f.severity) for f in found],
            notes=[*scores.notes, *notes],
        )
        comparison.update(plain, decided)
        comparisons.append(comparison)
    return comparisons


def in_terms_of(replicate: str, sentence: str) -> str:
    """Reword one of a sweep's sentences for a table whose replicates are configs or data sets."""
    return re.sub(r"(?<= )seed(?=s?\b)", replicate, sentence)


def _verdict(pairs: Pairs | Samples, rejected: bool, claim: str, margin: float | None) -> str:
    if claim == "better" and shows_no_effect(pairs, margin or 0.0, 1.0):
        return "no effect"
    return claim_of(pairs, claim) if rejected else "inconclusive"


def _document(
    pairs: Pairs | Samples, verdict: str, plain: PlainStatistics, decided: AdjustedStatistics
) -> Document:
    """Put what a table can tell into a document, so that a sweep's detectors and sentences apply to it."""
    document = Document(practical_verdict=verdict)
    report = document.bench_report
    report.comparison.update(plain, decided)
    report.baseline.full = summarise_scores(pairs.baseline)
    report.idea.update(summarise_scores(pairs.idea))
    return document
