"""Finds numbers in a report that are equal when they should not be, which shows where they came from."""

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from raybench.analysis.document import Document

PerSeed = Sequence[float | None]
_LARGEST_TEST_SET = 200_000


def leading_means(scores: PerSeed) -> dict[int, float]:
    """Return the mean of the first k scores, for each k from 2."""
    values = np.asarray(scores, dtype=float)
    means = np.cumsum(values) / np.arange(1, values.size + 1)
    return {k: mean for k, mean in enumerate(means.tolist(), 1) if k > 1 and math.isfinite(mean)}


def leading_count(value: float | None, means: dict[int, float]) -> int | None:
    """Return the k at which `value` equals one of the `leading_means`, if there is one."""
    return next((k for k, mean in means.items() if same(value, mean)), None)


def same(a: float | None, b: float | None, tolerance: float = 1e-9) -> bool:
    """Return whether both numbers exist and agree to a relative tolerance."""
    return a is not None and b is not None and math.isclose(a, b, rel_tol=tolerance)


def is_coarse(scores: PerSeed) -> bool:
    """Return whether the scores take so few values, as accuracies do, that they can agree by chance."""
    values = np.unique(np.abs([score for score in scores if score is not None]))
    if values.size < 4:
        return True
    steps = np.arange(1, _LARGEST_TEST_SET + 1, dtype=float)
    # Beyond this many steps, float32's rounding would make any number look like a multiple.
    steps = steps[: max(1, int(min(_LARGEST_TEST_SET, 2**20 / values[-1])))]
    for value in values:
        steps = steps[np.abs(value * steps - np.rint(value * steps)) <= 2.0**-23 * max(value, 1.0) * steps]
    return bool(steps.size)


def could_be_counted(score: float) -> bool:
    """Return whether a score is a ratio of two counts to its last bits, as an accuracy is."""
    if abs(score) < 1e30 and score == float(np.float32(score)):  # Its fewer bits pin down only small counts.
        return score == float(np.float32(float(Fraction(score).limit_denominator(1_000))))
    return same(score, float(Fraction(score).limit_denominator(_LARGEST_TEST_SET)), 1e-15)


def _unlikely_ties(own: PerSeed, theirs: PerSeed, ties: set[float]) -> list[float]:
    """Return the scores that two arms share, if they are too many and too fine to agree by chance.

    Each is judged among its neighbours, since a table may hold test sets of several sizes.
    """
    scores = np.unique([score for score in (*own, *theirs) if score is not None and math.isfinite(score)])
    near = {tie: scores[np.argsort(np.abs(scores - tie))[:8]].tolist() for tie in sorted(ties)[:100]}
    fine = [tie for tie in near if not (could_be_counted(tie) or is_coarse(near[tie]))]
    if len(fine) < 2:
        return []
    # Many scores that were printed with few digits, or computed in float32, also agree now and then.
    step = min(10.0 ** int(Decimal(repr(score)).as_tuple().exponent) for score in scores.tolist())
    if np.array_equal(scores, scores.astype(np.float32)):
        step = max(step, float(np.spacing(np.float32(np.median(np.abs(scores))))))
    expected = len(own) * len(theirs) * step / float(np.subtract(*np.percentile(scores, [75, 25])) * 2)
    return fine if len(ties) * math.log(expected) - math.lgamma(len(ties) + 1) < math.log(1e-3) else []


def borrowed_value(document: Document) -> str | None:
    """Describe a value that is given for the baseline but is really the idea's, if there is one."""
    baseline, idea = document.bench_report.baseline, document.bench_report.idea
    if shared := set(baseline.run_ids) & set(idea.run_ids):
        return f"run {min(shared)}"
    full, own, theirs = baseline.full, baseline.full.per_seed, idea.per_seed
    own_means, their_means = leading_means(own), leading_means(theirs)
    stated = [("mean", full.mean)]
    # A sweep's own means come from runs with known ids, and an idea may rightly repeat a baseline config.
    if made_elsewhere := not (document.bench_report.tuning_seeds or baseline.run_ids):
        stated += [("tuning mean", tried.mean) for tried in baseline.sweep]
    found = [
        f"{name} {value:.10g}"
        for name, value in stated
        if leading_count(value, their_means) and not leading_count(value, own_means)
    ]
    if same(full.std, idea.std) and not same(full.std, float(np.std([s for s in own if s is not None]))):
        found.append(f"std {full.std:.10g}")
    # On the same seed, equal scores only mean that the idea did nothing there.
    moved = {score for score, twin in zip(theirs, own, strict=False) if score != twin and score is not None}
    if made_elsewhere and (repeats := _unlikely_ties(own, theirs, moved.intersection(own))):
        found.append(f"score {min(repeats):.10g}")
    return found[0] if found and not is_coarse([*own, *theirs]) else None


def repeats_final_metric(document: Document) -> str | None:
    """Return the name of a series in the signature that only repeats the idea's final scores."""
    report = document.bench_report
    signature = report.mechanism_signature
    series: list[tuple[str, PerSeed]] = [
        (prediction.name, prediction.idea) for prediction in signature.predictions
    ]
    series += [
        (name, values)
        for name, values in number_lists(signature.stated, "")
        if name not in ("per_seed", "seeds")
    ]
    for name, values in series:
        for scores in (report.idea.per_seed, report.idea.val_per_seed):
            both = [(a, b) for a, b in zip(values, scores, strict=False) if a is not None and b is not None]
            # Loose, since a probe reads a replay whose rounding may differ.
            if len({a for a, _ in both}) > 2 and all(same(a, b, 1e-4) for a, b in both):
                return name
    return None


def number_lists(value: Any, name: str) -> Iterator[tuple[str, list[float]]]:
    """Yield each list of numbers inside a JSON value, with its key. Tuning results are skipped."""
    if isinstance(value, dict):
        for key, item in value.items():
            if "sweep" not in key:
                yield from number_lists(item, key)
    elif isinstance(value, list):
        if all(type(item) in (int, float) for item in value):
            yield name, value
        else:
            for item in value:
                yield from number_lists(item, name)
