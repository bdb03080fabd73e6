import math
from dataclasses import replace

import numpy as np
import pytest
from analysis.simulated import Idea, sweep

import raybench as rb
from raybench.analysis.signature import Reading, overall, signature, status_of
from raybench.plugins.description import PredictionDescription
from raybench.protocol.design import Design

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


def only_on_the_idea(value):
    return lambda role, seed, run: value if role == "idea" else 7.0


def signature_of(document):
    return document["bench_report"]["mechanism_signature"]


def test_a_prediction_that_the_baseline_satisfies_too_cannot_confirm_a_signature_by_itself(lake):
    loose = {replace(BOUND, name="loose", high=1e9): only_on_the_idea(0.5)}
    alone, beside = sweep(
        lake, Idea(probes=loose), Idea("other", probes={**loose, BOUND: only_on_the_idea(0.5)})
    )
    assert [p["status"] for p in signature_of(alone)["predictions"]] == ["confirmed"]
    assert (signature_of(alone)["status"], alone["mechanism_ok"]) == ("inconclusive", 0)
    assert (signature_of(beside)["status"], beside["mechanism_ok"]) == ("confirmed", 1)


@pytest.mark.parametrize(
    ("units", "repeats"),
    [
        (lambda metric, seed: 100 * metric - 3, True),
        (lambda metric, seed: math.exp(-3 * metric), True),
        (lambda metric, seed: metric / (1 + seed), True),
        (lambda metric, seed: metric + seed**2, True),
        (lambda metric, seed: metric + 0.5 * math.sin(1000 * metric), False),
    ],
)
def test_the_metric_is_recognised_in_other_units(units, repeats):
    metrics = np.random.default_rng(0).normal([[9], [10]], size=(2, 8))
    arms = [[Reading(units(m, seed), "ok", val_metric=m) for seed, m in enumerate(arm)] for arm in metrics]
    [prediction] = signature([(replace(BOUND, high=0.0, low=0.0), *arms)], range(8)).predictions
    assert prediction.flaw is None  # A refuted prediction stands, whatever it measures.
    [prediction] = signature(
        [(replace(CONTRAST, sign=1 if arms[0] > arms[1] else -1), *arms)], range(8)
    ).predictions
    assert (prediction.flaw == "repeats_metric") == repeats


def signatures_query(lake):
    rows = rb.query("signatures", lake=lake).iter_rows(named=True)
    return {row["prediction"]: (row["refuted"], row["withdrawn_on"]) for row in rows}


@pytest.mark.parametrize("keeps_another", [True, False])
def test_deleting_a_refuted_prediction_does_not_erase_it(lake, keeps_another):
    kept = {replace(BOUND, name="kept"): only_on_the_idea(0.5)} if keeps_another else {}
    sweep(lake, Idea(probes={**kept, BOUND: only_on_the_idea(2.0)}))
    for _ in range(2):
        [document] = sweep(lake, Idea(probes=kept))
        assert (signature_of(document)["status"], document["mechanism_ok"], document["worked"]) == (
            "refuted",
            0,
            False,
        )
        assert "prediction_withdrawn" in [finding["code"] for finding in document["findings"]]
    assert lake.standings.collect()["signature"].to_list() == ["refuted"]
    assert signatures_query(lake)[BOUND.name] == (1, ["toy"])


def test_a_refuted_prediction_that_is_loosened_is_no_evidence_on_the_same_runs(lake):
    sweep(lake, Idea(probes={BOUND: only_on_the_idea(2.0)}))
    loosened = Idea(probes={replace(BOUND, high=3.0): only_on_the_idea(2.0)})
    [document] = sweep(lake, loosened)
    assert [(p["status"], p["flaw"]) for p in signature_of(document)["predictions"]] == [
        ("confirmed", "rewritten")
    ]
    assert document["mechanism_ok"] == 0
    assert signatures_query(lake)[BOUND.name] == (0, ["toy"])
    assert sweep(lake, loosened, design=Design(replicate=True), replication=1)[0]["mechanism_ok"] == 1


def test_new_code_is_not_refuted_by_its_predecessor_but_the_lake_remembers(lake):
    sweep(lake, Idea(probes={BOUND: only_on_the_idea(2.0)}))
    [document] = sweep(lake, Idea(files={"new.csv": "0"}))
    assert (signature_of(document)["status"], document["worked"]) == ("undeclared", True)
    assert signatures_query(lake) == {BOUND.name: (1, ["toy"])}
