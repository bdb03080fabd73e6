import math

import numpy as np
import pytest
from analysis.simulated import Idea, sweep

from raybench.analysis.signature import Reading, overall, signature, status_of
from raybench.plugins.description import PredictionDescription

BOUND = PredictionDescription("bound", "bound", low=0.0, high=1.0)
MONOTONE = PredictionDescription("monotone", "monotone", high=0.0)
INVARIANT = PredictionDescription("invariant", "invariant", high=1e-6)
MATCH = PredictionDescription("match", "match", low=-0.1, high=0.1)
TREND = PredictionDescription("trend", "trend", sign=-1)
CONTRAST = PredictionDescription("contrast", "contrast", sign=1)
SPREAD = np.array([-3, -2, -1, -0.5, 0.5, 1, 2, 3]) / 100
TRUE = {
    BOUND: 0.5 + SPREAD,
    MONOTONE: SPREAD - 1,
    INVARIANT: np.zeros(8),
    MATCH: SPREAD,
    TREND: SPREAD - 1,
    CONTRAST: 11 + SPREAD,
}


def status(prediction, values):
    return status_of(prediction, values, [10.0] * len(values))[0]


@pytest.mark.parametrize(
    ("prediction", "values", "expected"),
    [
        *((prediction, values, "confirmed") for prediction, values in TRUE.items()),
        (BOUND, [0, 1, 1, 1, 1, 1, 1, 2], "confirmed"),
        (BOUND, [1, 1, 1, 1, 1, 1, 2, 2], "inconclusive"),
        (BOUND, [1, 1, 2, 2, 2, 2, 2, 2], "inconclusive"),
        (BOUND, [1, -1, -1, 2, 2, 2, 2, 2], "refuted"),
        (BOUND, [1] * 7 + [None], "confirmed"),
        (BOUND, [1] * 6 + [None] * 2, "inconclusive"),
        (BOUND, [2] * 6 + [None] * 2, "inconclusive"),
        (BOUND, [1] * 6, "confirmed"),
        (BOUND, [1] * 5 + [2], "inconclusive"),
        (BOUND, [1] * 4, "inconclusive"),
        (MONOTONE, SPREAD + 1, "refuted"),
        (INVARIANT, [0] * 7 + [1e-5], "refuted"),
        (INVARIANT, [None] * 7 + [1e-5], "refuted"),
        (INVARIANT, [0] * 7 + [None], "inconclusive"),
        (MATCH, SPREAD + 0.09, "inconclusive"),
        (MATCH, SPREAD + 0.11, "inconclusive"),
        (MATCH, SPREAD * 20, "inconclusive"),
        (MATCH, SPREAD + 0.2, "refuted"),
        (MATCH, SPREAD - 0.2, "refuted"),
        (MATCH, [*SPREAD[1:], None], "inconclusive"),
        (TREND, SPREAD, "inconclusive"),
        (TREND, np.zeros(8), "inconclusive"),
        (TREND, SPREAD + 1, "refuted"),
        (TREND, [-1] * 7 + [None], "inconclusive"),
        (CONTRAST, 10 + SPREAD, "inconclusive"),
        (CONTRAST, 9 + SPREAD, "refuted"),
    ],
)
def test_status(prediction, values, expected):
    assert status(prediction, values) == expected


@pytest.mark.parametrize("prediction", TRUE, ids=lambda prediction: prediction.kind)
@pytest.mark.parametrize("nothing", [None, math.nan, math.inf, -math.inf])
def test_values_that_are_not_finite_confirm_nothing(prediction, nothing):
    assert status(prediction, [nothing] * 8) == "inconclusive"
    assert status(prediction, [*TRUE[prediction][:6], nothing, nothing]) == "inconclusive"


def test_a_contrast_needs_the_baselines_values():
    assert status_of(CONTRAST, TRUE[CONTRAST], [None] * 8)[0] == "inconclusive"


def test_a_signature_is_as_weak_as_its_weakest_prediction():
    assert overall([]) == "undeclared"
    assert overall(["confirmed", "confirmed"]) == "confirmed"
    assert overall(["confirmed", "inconclusive"]) == "inconclusive"
    assert overall(["confirmed", "inconclusive", "refuted"]) == "refuted"


def test_a_probe_that_raised_or_did_not_apply_says_so():
    raised = [Reading(status="error", message="Traceback:\n  ...\nKeyError: 'scale'\n")] * 8
    [prediction] = signature([(BOUND, raised, [Reading(status="not_applicable")] * 8)], range(8)).predictions
    assert (prediction.status, prediction.baseline_status) == ("inconclusive", "not applicable")
    assert "KeyError: 'scale'" in prediction.detail


@pytest.mark.parametrize(
    ("value", "expected", "mechanism_ok", "worked"),
    [(0.5, "confirmed", 1, True), (2.0, "refuted", 0, False), (None, "inconclusive", 0, True)],
)
def test_the_signature_stands_beside_the_verdict(lake, value, expected, mechanism_ok, worked):
    [document] = sweep(lake, Idea(probes={BOUND: lambda role, seed, run: value if role == "idea" else 7.0}))
    found = document["bench_report"]["mechanism_signature"]
    assert (found["status"], document["mechanism_ok"], document["worked"]) == (expected, mechanism_ok, worked)
    assert (found["predictions"][0]["idea"], found["predictions"][0]["baseline"]) == ([value] * 8, [7.0] * 8)
    assert document["practical_verdict"] == "helps"
