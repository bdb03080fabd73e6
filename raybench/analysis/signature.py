"""Decides the status of each prediction, from the one number that its probe gave for each run."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raybench.analysis.document import PredictionReport, SignatureReport
from raybench.analysis.sentences import number
from raybench.plugins.description import PredictionDescription
from raybench.protocol.design import ALPHA
from raybench.stats.pairs import Pairs

NOT_APPLICABLE = "not applicable"
_CHANCE = 9 / 256
"""How often a coin lands one way at least 7 times in 8. Fewer seeds must be as hard to satisfy by chance."""


class Reading(NamedTuple):
    """The result of one probe on one run, as the lake holds it."""

    value: float | None = None
    status: str = "missing"
    message: str | None = None


def signature(
    predictions: Sequence[tuple[PredictionDescription, Sequence[Reading], Sequence[Reading]]],
    seeds: Sequence[int],
) -> SignatureReport:
    """Judge an idea's signature. Each prediction comes with the idea's readings, then the baseline's."""
    judged = [_prediction(*prediction) for prediction in predictions]
    status = overall([prediction.status for prediction in judged])
    return SignatureReport(
        status=status,
        confirmed=status == "confirmed",
        seeds=list(seeds) if judged else [],
        predictions=judged,
    )


def overall(statuses: Sequence[str]) -> str:
    """Return a signature's status: refuted if any prediction is, and confirmed only if all are."""
    if not statuses:
        return "undeclared"
    if "refuted" in statuses:
        return "refuted"
    return "confirmed" if set(statuses) == {"confirmed"} else "inconclusive"


def status_of(
    prediction: PredictionDescription,
    values: Sequence[float | None],
    baseline: Sequence[float | None] = (),
) -> tuple[str, str]:
    """Return a prediction's status and the reason for it. Only a contrast uses `baseline`."""
    x = np.asarray(values, dtype=float)
    low = -math.inf if prediction.low is None else prediction.low
    high = math.inf if prediction.high is None else prediction.high
    if prediction.kind in ("bound", "monotone", "invariant"):
        return _by_count(x, low, high, every=prediction.kind == "invariant")
    against = np.asarray(baseline, dtype=float) if prediction.kind == "contrast" else np.zeros(x.size)
    # A missing value could have been anything, and one value can cancel any mean.
    if missing := int(np.count_nonzero(~(np.isfinite(x) & np.isfinite(against)))):
        return "inconclusive", f"No value on {missing} of {x.size} seeds."
    pairs = Pairs(against, x, lower_is_better=prediction.sign < 0)
    if prediction.kind == "match":
        return _by_tolerance(pairs, low, high)
    p = pairs.p_value()
    status = "inconclusive" if p > ALPHA else "confirmed" if pairs.gain > 0 else "refuted"
    quantity = "slope" if prediction.kind == "trend" else "difference from the baseline"
    expected = "negative" if prediction.sign < 0 else "positive"
    return status, f"Mean {quantity} {number(pairs.mean, signed=True)}, predicted {expected} (p = {p:.2g})."


def _by_count(x: np.ndarray, low: float, high: float, every: bool) -> tuple[str, str]:
    measured = x[np.isfinite(x)]
    held = int(np.count_nonzero((low <= measured) & (measured <= high)))
    failed = measured.size - held
    if every:
        status = "refuted" if failed else "confirmed" if held == x.size > 0 else "inconclusive"
    else:
        status = (
            "confirmed" if _most(held, x.size) else "refuted" if _most(failed, x.size) else "inconclusive"
        )
    detail = f"Holds on {held} of {x.size} seeds"
    if measured.size < x.size:
        detail += f", with no value on {x.size - measured.size}"
    if measured.size:
        limits = [
            f"{word} {number(end)}"
            for word, end in (("at least", low), ("at most", high))
            if math.isfinite(end)
        ]
        detail += f": {number(measured.min())} to {number(measured.max())}, predicted {' and '.join(limits)}"
    return status, f"{detail}."


def _most(count: int, n: int) -> bool:
    return sum(math.comb(n, k) for k in range(count, n + 1)) / 2**n <= _CHANCE


def _by_tolerance(errors: Pairs, low: float, high: float) -> tuple[str, str]:
    inner, outer = errors.interval(2 * ALPHA), errors.interval(ALPHA)
    if low <= inner[0] and inner[1] <= high:
        status = "confirmed"
    else:
        status = "refuted" if outer[0] > high or outer[1] < low else "inconclusive"
    return status, (
        f"Mean error {number(errors.mean, signed=True)} (90% interval {number(inner[0])} to "
        f"{number(inner[1])}), "
        f"predicted {number(low)} to {number(high)}."
    )


def _prediction(
    prediction: PredictionDescription, idea: Sequence[Reading], baseline: Sequence[Reading]
) -> PredictionReport:
    values, baseline_values = _values(idea), _values(baseline)
    status, detail = status_of(prediction, values, baseline_values)
    if prediction.kind == "contrast" or all(reading.status == "not_applicable" for reading in baseline):
        baseline_status = NOT_APPLICABLE
    else:
        baseline_status, _ = status_of(prediction, baseline_values)
    for role, readings in (("idea", idea), ("baseline", baseline)):
        if errors := [reading.message or "" for reading in readings if reading.status == "error"]:
            last_line = errors[0].strip().rpartition("\n")[2].rstrip(".")
            detail += f" On the {role} the probe raised {last_line}."
    return PredictionReport(
        name=prediction.name,
        kind=prediction.kind,
        low=prediction.low,
        high=prediction.high,
        sign=prediction.sign,
        status=status,
        baseline_status=baseline_status,
        detail=detail,
        idea=values,
        baseline=baseline_values,
    )


def _values(readings: Sequence[Reading]) -> list[float | None]:
    return [reading.value if reading.status == "ok" else None for reading in readings]
