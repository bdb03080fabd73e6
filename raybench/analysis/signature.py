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
_SAME_QUANTITY = 0.999
"""Two series with this correlation are taken for one quantity in different units."""
_FEWEST_CORRELATED, _FEWEST_RANKED = 6, 12


class Reading(NamedTuple):
    """The result of one probe on one run, as the lake holds it."""

    value: float | None = None
    status: str = "missing"
    message: str | None = None
    flaw: str | None = None
    val_metric: float | None = None


def signature(
    predictions: Sequence[tuple[PredictionDescription, Sequence[Reading], Sequence[Reading]]],
    seeds: Sequence[int],
) -> SignatureReport:
    """Judge an idea's signature. Each prediction comes with the idea's readings, then the baseline's."""
    judged = [_prediction(*prediction) for prediction in predictions]
    report = SignatureReport(seeds=list(seeds) if judged else [], predictions=judged)
    conclude(report)
    return report


def conclude(report: SignatureReport) -> None:
    """Set a signature's status from its predictions. Those with a flaw cannot confirm it by themselves."""
    statuses = [prediction.status for prediction in report.predictions]
    status = overall([*statuses, *("refuted" for withdrawn in report.withdrawn if withdrawn.stands)])
    if status == "confirmed" and all(prediction.flaw for prediction in report.predictions):
        status = "inconclusive"
    report.status, report.confirmed = status, status == "confirmed"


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
        f"{number(inner[1])}), predicted {number(low)} to {number(high)}."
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
        flaw=None if status == "refuted" else _flaw(idea, baseline, status, baseline_status),
    )


def _flaw(idea: Sequence[Reading], baseline: Sequence[Reading], status: str, on_baseline: str) -> str | None:
    """Return the reason that a prediction is no evidence for a mechanism, if there is one."""
    flaws = {reading.flaw for reading in idea if reading.status == "ok"}
    if flaws == {"cannot_fail"} and status == "confirmed":
        return "cannot_fail"
    if "own_log" in flaws and None not in flaws:
        return "own_log"
    if _is_the_metric(idea, baseline):
        return "repeats_metric"
    return "not_specific" if status == on_baseline == "confirmed" else None


def _is_the_metric(idea: Sequence[Reading], baseline: Sequence[Reading]) -> bool:
    """Return whether a probe gives the validation metric in other units.

    That is any monotone function of it, or it with a scale or an offset of each seed's own, as when a track
    standardises its targets. Pairing the arms cancels those.
    """
    own, other = (
        np.array([(reading.value, reading.val_metric) for reading in arm], dtype=float).reshape(-1, 2)
        for arm in (idea, baseline)
    )
    with np.errstate(all="ignore"):
        logged = np.log(np.abs(own))
        mixed = [np.where(column, logged, own) for column in ([True, False], [False, True])]
        forms = [own, logged, *mixed, own - other, np.log(own / other)]
    for form in forms:
        values, metrics = form[np.isfinite(form).all(axis=1)].T
        varied = min(len(set(values)), len(set(metrics))) > 2 and len(values) >= _FEWEST_CORRELATED
        if varied and abs(np.corrcoef(values, metrics)[0, 1]) >= _SAME_QUANTITY:
            return True
    both = np.concatenate([own, other])
    values, metrics = both[np.isfinite(both).all(axis=1)].T
    steps = np.sign(np.subtract.outer(values, values)), np.sign(np.subtract.outer(metrics, metrics))
    return len(set(metrics)) >= _FEWEST_RANKED and any((steps[0] == way * steps[1]).all() for way in (1, -1))


def _values(readings: Sequence[Reading]) -> list[float | None]:
    return [reading.value if reading.status == "ok" else None for reading in readings]
