"""Gives one answer for an idea that was judged on several tracks.

A comparison stops when its gain looks large, so the gains that its verdicts show are inflated, and a mean of
many would be sure of the wrong figure. The mean here takes only the runs of the first look, which every
comparison makes whatever its scores are.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import polars as pl

from raybench.analysis.document import BenchReport, Document
from raybench.analysis.document.over_tracks import OverTracksReport, TrackGain
from raybench.analysis.sentences import counted, number, some
from raybench.protocol.design import ALPHA
from raybench.protocol.outcome import ROLES, WINS
from raybench.stats.blocks import TEST_BLOCKS
from raybench.stats.means import NoisyMean
from raybench.stats.pooling import mean_gain, population_interval

THESE_TRACKS, LIKE_TASKS = "these tracks", "tasks like them"
FEWEST_FOR_LIKE_TASKS = 3
CLEAR_OF_ZERO = 4
"""A share of the baseline's mean is given only if that mean is this many standard errors from zero."""


def on_several_tracks(documents: Iterable[Document]) -> list[list[Document]]:
    """Group the documents that judge one version of an idea, against one baseline, on two tracks or more."""
    groups: defaultdict[tuple[str | None, ...], dict[str, Document]] = defaultdict(dict)
    for document in documents:
        report = document.bench_report
        if _has_first_look(report) and not report.ladder:
            arms = report.idea.arm_id, report.baseline.arm_id
            # An imported copy of a verdict is not another track.
            group = groups[document.idea, *arms, report.protocol, report.comparison.claim]
            group.setdefault(_track(document), document)
    return [[group[track] for track in sorted(group)] for group in groups.values() if len(group) > 1]


def add_over_tracks(documents: Iterable[Document]) -> None:
    """Give each of a sweep's documents the answer over all the tracks on which the sweep judged its idea."""
    for group in on_several_tracks(documents):
        answer = pooled(group)
        for document in group:
            document.bench_report.over_tracks = answer


def pooled(documents: Sequence[Document]) -> OverTracksReport:
    """Return the answer for one group of `on_several_tracks`."""
    sizes = [_first_look(document.bench_report) for document in documents]
    baseline_runs, idea_runs = (min(counts) for counts in zip(*sizes, strict=True))
    answer = OverTracksReport(covers=THESE_TRACKS, n_seeds=idea_runs)
    gains, credited = [], []
    for document in documents:
        row = TrackGain(track=_track(document), verdict=document.practical_verdict)
        answer.tracks.append(row)
        gain = _gain(document.bench_report, baseline_runs, idea_runs)
        if isinstance(gain, str):
            row.left_out = gain
            continue
        row.gain_pct, row.ci95 = gain.value, _ends(gain.interval(ALPHA))
        gains.append(gain)
        credited.append(gain * 0.0 if _is_doubted(document) else gain)

    # A claim must hold both with and without the gains that are in doubt.
    these = like = [(-math.inf, math.inf)]
    if len(gains) > 1:
        these = [mean_gain(each).interval(ALPHA) for each in (gains, credited)]
        answer.gain_pct, answer.ci95 = mean_gain(gains).value, _ends(these[0])
    if len(gains) >= FEWEST_FOR_LIKE_TASKS:
        like = [population_interval(each, ALPHA) for each in (gains, credited)]
        answer.ci95_like_tasks = _ends(like[0])
    answer.verdict = _verdict(documents, _side(these) if len(gains) == len(documents) else None)
    if answer.verdict == _side(like) and len(gains) == len(documents):
        answer.covers = LIKE_TASKS
    answer.summary = _summary(answer, documents)
    return answer


def over_tracks(verdicts: pl.LazyFrame) -> pl.DataFrame:
    """Give one answer for each idea that has verdicts on several tracks.

    A gain is a percentage of the baseline's mean score, and positive if the idea is better.

    Args:
        verdicts: Rows of a lake's `verdicts` table with at most one for each idea, baseline and track, such
            as `lake.standings` or the rows of one sweep.

    Returns:
        A frame with a row for each idea and baseline. `verdict` is the answer, and `covers` says whether it
        holds for `these tracks` or for `tasks like them`. The mean `gain_pct` has a 95% interval for each of
        the two: `low_pct` to `high_pct`, and `like_tasks_low_pct` to `like_tasks_high_pct`.
    """
    figures = ("gain_pct", "low_pct", "high_pct", "like_tasks_low_pct", "like_tasks_high_pct")
    schema: dict[str, Any] = {
        **dict.fromkeys(("idea", "verdict", "covers"), pl.String),
        **dict.fromkeys(figures, pl.Float64),
        "n_seeds": pl.Int64,
        "tracks": pl.List(pl.String),
        **dict.fromkeys(("baseline", "protocol", "summary"), pl.String),
    }
    several = verdicts.filter(pl.len().over("idea") > 1)
    texts = several.select("document").collect().to_series().drop_nulls()
    rows = []
    for group in on_several_tracks(Document.model_validate(json.loads(text)) for text in texts):
        answer, report = pooled(group), group[0].bench_report
        gains = answer.gain_pct, *answer.ci95, *answer.ci95_like_tasks
        scope = answer.n_seeds, [*map(_track, group)], report.baseline.name, report.protocol
        rows.append((group[0].idea, answer.verdict, answer.covers, *gains, *scope, answer.summary))
    table = pl.DataFrame(rows, schema, orient="row")
    return table.sort(-pl.col("low_pct"), "idea", "baseline", "protocol", "summary", nulls_last=True)


def _track(document: Document) -> str:
    return document.bench_report.track or ""


def _has_first_look(report: BenchReport) -> bool:
    """Return whether it holds the scores of a first look, which a report made elsewhere may not."""
    if not report.comparison.looks or report.lower_is_better is None:
        return False
    (baseline, idea), scores = _first_look(report), [report.scores(role).per_seed for role in ROLES]
    blocks = {len(report.arm(role).test_blocks or ()) for role in ROLES}
    return 1 < baseline <= len(scores[0]) and 0 < idea <= len(scores[1]) and len(blocks) == 1


def _first_look(report: BenchReport) -> tuple[int, int]:
    """Return the numbers of the baseline's and the idea's runs in the first look."""
    look = report.comparison.looks[0]
    return look.n_baseline or look.n_seeds, look.n_seeds


def _gain(report: BenchReport, baseline_runs: int, idea_runs: int) -> NoisyMean | str:
    """Return the idea's gain in percent of the baseline's mean, or the reason that it has none."""
    baseline = np.array(report.scores("baseline").per_seed[:baseline_runs], dtype=float)
    idea = np.array(report.scores("idea").per_seed[:idea_runs], dtype=float)
    if not (np.isfinite(baseline).all() and np.isfinite(idea).all()):
        return "a run diverged"
    scale = NoisyMean(baseline * np.sign(baseline.mean()))
    if not scale.value > CLEAR_OF_ZERO * scale.sd / math.sqrt(baseline_runs):
        return "the baseline's score is too near zero for a percentage"
    percent = -100 if report.lower_is_better else 100
    if idea_runs == baseline_runs:
        return NoisyMean(idea - baseline, _block_changes(report)).over(scale) * percent
    # The idea may have one run. The baseline's deviations then stand for both arms' noise, scaled to give
    # the error of an unpaired ratio. As in the lean test, the idea's own spread counts if it is larger.
    own = [score for score in report.idea.per_seed if score is not None]
    noisier = max(1.0, float(np.std(own, ddof=1)) / scale.sd) if len(own) > 1 and scale.sd else 1.0
    spread = math.hypot(idea.mean() / baseline.mean(), noisier * math.sqrt(baseline_runs / idea_runs))
    changes = idea.mean() - baseline.mean() + spread * (baseline - baseline.mean())
    return NoisyMean(changes, _block_changes(report)) * (percent / scale.value)


def _block_changes(report: BenchReport) -> np.ndarray:
    """Return idea minus baseline in each block of a fixed test set. A block that has no score is NaN."""
    if report.idea.test_blocks is None:
        return np.zeros(1)
    baseline, idea = (np.array(report.arm(role).test_blocks or [], dtype=float) for role in ROLES)
    return np.pad(idea - baseline, (0, TEST_BLOCKS), constant_values=np.nan)[:TEST_BLOCKS]


def _is_doubted(document: Document) -> bool:
    comparison = document.bench_report.comparison
    return comparison.step_size_only or comparison.tuning_luck or bool(document.blocking)


def _ends(interval: tuple[float, float]) -> list[float | None]:
    return [end if math.isfinite(end) else None for end in interval]


def _side(intervals: Sequence[tuple[float, float]]) -> str | None:
    if all(low > 0 for low, _ in intervals):
        return "helps"
    return "harms" if all(high < 0 for _, high in intervals) else None


def _verdict(documents: Sequence[Document], side: str | None) -> str:
    """Return the answer for these tracks, given the side of zero on which the mean's interval lies.

    The mean alone makes no claim. Some track must have made the same one, which took a cross-check and a
    share of the sweep's error budget.
    """
    found = {
        "inconclusive" if d.blocking and d.practical_verdict in WINS else d.practical_verdict
        for d in documents
    }
    if len(found) == 1:
        return found.pop()
    if {"helps", "harms"} <= found:
        return "mixed"
    unstable = any(document.bench_report.comparison.idea_diverges_more for document in documents)
    return side if side in found and not (side == "helps" and unstable) else "inconclusive"


def _summary(answer: OverTracksReport, documents: Sequence[Document]) -> str:
    these = f"these {counted(len(documents), 'track')}"
    verdict, each = answer.verdict, all(row.verdict == answer.verdict for row in answer.tracks)
    if verdict == "mixed":
        helps, harms = ([row.track for row in answer.tracks if row.verdict == v] for v in ("helps", "harms"))
        sentences = [f"It depends on the task: it helps on {some(helps)}, and harms on {some(harms)}."]
    elif verdict == "inconclusive":
        sentences = [f"No one answer was shown for {these}."]
    else:
        extent = f"each of {these}" if each else f"average over {these}"
        if answer.covers == LIKE_TASKS:
            reach = ", and on average over tasks like them, if the tracks are a fair sample of those"
        else:
            reach = ". That is not shown for other tasks"
        sentences = [f"{verdict.capitalize()} on {extent}{reach}."]
    if answer.gain_pct is not None:
        sentences.append(f"The mean gain is {number(answer.gain_pct, True, 3)}%.")
    if doubted := [_track(document) for document in documents if _is_doubted(document)]:
        sentences.append(f"A finding puts the change on {some(doubted)} in doubt, so no claim rests on it.")
    sentences += [
        f"The mean leaves out {row.track}, where {row.left_out}." for row in answer.tracks if row.left_out
    ]
    return " ".join(sentences)
