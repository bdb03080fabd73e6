"""Trainers' identities and results, in this process."""

import math

import numpy as np
import pytest
import torch

import raybench as rb
from raybench.jobs import RunSpec
from raybench.plugins.description import Source
from raybench.plugins.identity import Identity
from raybench.training.function import run_trainer

FILE = """
import raybench as rb
from sklearn.linear_model import Ridge
SIZE = 3

@rb.trainer(metric="m", lower_is_better=True, space={"a": [1, 2]})
def first(config, seed):
    return Ridge(SIZE), 1

@rb.trainer(metric="m", lower_is_better=True, space={"b": rb.LogRange(1, 9)})
def second(config, seed):
    return 2, 2
"""


@pytest.mark.parametrize(
    ("old", "new", "retrained"),
    [
        ("return 2, 2", "return 2, 3", ["second"]),
        ("SIZE = 3", "SIZE = 4", ["first"]),
        ("[1, 2]", "[1, 2, 3]", []),
        ("import Ridge", "import Lasso, Ridge", []),
        ("return 2, 2", "return first(config, seed)", ["second"]),
        ("def second(config, seed)", "def second(config, seed, _=print())", ["first", "second"]),
    ],
)
def test_an_edit_retrains_only_the_trainer_that_it_can_reach(old, new, retrained):
    names = ["first", "second"]
    before, after = (Identity(Source("t.py", text), {}, names) for text in (FILE, FILE.replace(old, new)))
    assert [name for name in names if before.training_hash(name) != after.training_hash(name)] == retrained


def declared(function, **more):
    return rb.trainer(metric="m", lower_is_better=True, **more)(function)


def result_of(returned, score_test=True, **more):
    return run_trainer(declared(lambda *_: returned, **more), "t", RunSpec("", {}, 0), score_test=score_test)


@pytest.mark.parametrize(
    "returned",
    [
        (1, 2),
        [np.float32(1), torch.tensor(2.0, requires_grad=True)],
        {"val": 1, "test": lambda: [1, 3], "n": 9},
    ],
)
def test_forms_of_scores(returned):
    result = result_of(returned)
    assert (result.val_metric, result.test_metric, result.steps) == (1, 2, None)


def test_tuning_neither_computes_nor_keeps_nor_heeds_the_test_score():
    for test in (lambda: 1 / 0, math.nan, 5.0):
        result = result_of((1.0, test), score_test=False)
        assert (result.status, result.test_metric, result.test_blocks) == ("ok", None, None)
    assert result_of((1.0, math.nan)).status == result_of((math.inf, 1.0)).status == "diverged"


@pytest.mark.parametrize(
    "returned", [None, (1, 2, 3), (1, None), ("1", 2), (1, np.ones((3, 2))), {"test": 1}, (1, [])]
)
def test_anything_else_is_refused(returned):
    with pytest.raises(rb.InputError):
        result_of(returned, score_test=False)


def test_a_fixed_test_set_needs_a_score_for_each_example():
    with pytest.raises(rb.InputError, match="each test example"):
        result_of((1, 2), score_test=False, sampling="fixed")
    assert result_of((1, np.arange(40)), sampling="fixed").test_blocks == list(np.arange(0.5, 40, 2))


def test_the_direction_must_be_declared():
    with pytest.raises(rb.InputError, match="direction"):
        rb.trainer(metric="accuracy")
    with pytest.raises(rb.InputError, match="direction"):
        rb.trainer(lambda config, seed: (0, 0))


@pytest.mark.parametrize("returned", [0.5, torch.tensor(0.5), {"val": 0.5}, {"m": 0.5, "epoch": 3}])
def test_one_validation_number_is_enough(returned):
    assert (result_of(returned).val_metric, result_of(returned).test_metric) == (0.5, 0.5)
    assert result_of(returned, score_test=False).test_metric is None


def test_only_a_required_third_argument_is_given_the_run():
    def reports(config, seed, run):
        (run.folder / "checkpoint").touch()
        for step in (10, 20):
            run.report(step, m=1 / step, accuracy=torch.tensor(step / 40))

    result = run_trainer(declared(reports), "t", RunSpec("", {}, 0), score_test=True)
    assert result.val_metric == 0.05
    assert result.curves == {"m": ([10, 20], [0.1, 0.05]), "accuracy": ([10, 20], [0.25, 0.5])}
    optional = declared(lambda config, seed, scale=3: (scale, scale))
    assert run_trainer(optional, "t", RunSpec("", {}, 0), score_test=True).val_metric == 3
