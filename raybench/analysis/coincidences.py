"""Figures that equal one another when they should not, which shows where they came from."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from raybench.analysis.document import Document, scores_of

Scores = Sequence[float | None]
_LARGEST_TEST_SET = 200_000


def leading_means(scores: Scores) -> dict[int, float]:
    """The mean of the first k scores, for each k from 2."""
    values = np.asarray(scores, dtype=float)
    means = np.cumsum(values) / np.arange(1, values.size + 1)
    return {k: mean for k, mean in enumerate(means.tolist(), 1) if k > 1 and math.isfinite(mean)}


def leading_count(figure: float | None, means: dict[int, float]) -> int | None:
    """k, if `figure` is the k-th of `leading_means`."""
    return next((k for k, mean in means.items() if same(figure, mean)), None)


def same(a: float | None, b: float | None, tolerance: float = 1e-9) -> bool:
    return a is not None and b is not None and math.isclose(a, b, rel_tol=tolerance)


def is_coarse(scores: Scores) -> bool:
    """Whether scores take few enough values, as accuracies and rounded figures do, to agree by chance."""
    values = np.unique(np.abs([score for score in scores if score is not None]))
    if values.size < 4:
        return True
    steps = np.arange(1, _LARGEST_TEST_SET + 1, dtype=float)
    # Beyond this many steps, float32's rounding would make any number look like a multiple.
    steps = steps[: max(1, int(min(_LARGEST_TEST_SET, 2**20 / values[-1])))]
    for value in values:
        steps = steps[np.abs(value * steps - np.rint(value * steps)) <= 2.0**-23 * max(value, 1.0) * steps]
    return bool(steps.size)


def borrowed_figure(document: Document) -> str | None:
    """A figure given for the baseline that is really one of the idea's, in words."""
    baseline, idea = (document["bench_report"][role] for role in ("baseline", "idea"))
    if shared := set(baseline["run_ids"]) & set(idea["run_ids"]):
        return f"run {min(shared)}"
    full, own, theirs = baseline["full"], baseline["full"]["per_seed"], idea["per_seed"]
    own_means, their_means = leading_means(own), leading_means(theirs)
    figures = [("mean", full["mean"])]
    # A sweep's own figures come from runs with known ids, and an idea may rightly repeat a baseline config.
    if made_elsewhere := not document["bench_report"]["tuning_seeds"]:
        figures += [("tuning mean", tried["mean"]) for tried in baseline["sweep"]]
    found = [
        f"{name} {figure:.10g}"
        for name, figure in figures
        if leading_count(figure, their_means) and not leading_count(figure, own_means)
    ]
    if same(full["std"], idea["std"]) and not same(
        full["std"], float(np.std([s for s in own if s is not None]))
    ):
        found.append(f"std {full['std']:.10g}")
    # On the same seed, equal scores only mean that the idea did nothing there.
    moved = {score for score, twin in zip(theirs, own, strict=True) if score != twin} - {None}
    if made_elsewhere and len(repeats := moved.intersection(own)) > 1:
        found.append(f"score {min(repeats):.10g}")
    return found[0] if found and not is_coarse([*own, *theirs]) else None


def repeats_final_metric(document: Document) -> str | None:
    """The name of a series in the signature that is just the idea's final scores."""
    report = document["bench_report"]
    signature = report["mechanism_signature"]
    series = [(prediction["name"], prediction["idea"]) for prediction in signature["predictions"]]
    series += [
        (name, values)
        for name, values in number_lists(signature.get("stated"), "")
        if name not in ("per_seed", "seeds")
    ]
    for name, values in series:
        for scores in (scores_of(document, "idea")["per_seed"], report["idea"]["val_per_seed"]):
            both = [(a, b) for a, b in zip(values, scores, strict=False) if a is not None and b is not None]
            # Loose, since a probe reads a replay whose rounding may differ.
            if len({a for a, _ in both}) > 2 and all(same(a, b, 1e-4) for a, b in both):
                return name
    return None


def number_lists(value: Any, name: str) -> Iterator[tuple[str, list[float]]]:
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
