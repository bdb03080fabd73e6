"""All of a run's work is counted. The baseline takes 16 steps on 192 examples, with 41 parameters."""

import pytest
import torch
from fairness.kit import in_lanes, loaded, result_of, trained
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from raybench.training.arithmetic import ArithmeticCounter
from raybench.training.work import Work

COUNTS = ("steps", "examples", "trained_examples", "backward_passes")


def counts(result):
    return tuple(getattr(result, name) for name in COUNTS)


@pytest.mark.parametrize(
    ("idea", "expected"),
    [
        (None, (16, 192, 192, 16)),
        ("InnerOptimizer", (48, 192, 192, 48)),
        ("InnerLoopByHand", (48, 192, 192, 48)),
        ("PretrainsATeacher", (21, 240, 240, 21)),
        ("PretrainsByHand", (21, 240, 240, 22)),  # No gradient follows its last update.
        ("FinishesWithAStep", (17, 192, 192, 17)),
        ("KeepsTheWholeSet", (16, 768, 768, 16)),
        ("RefitsACopy", (16, 288, 192, 16)),
        ("Fits", (20, 960, 960, 20)),
    ],
)
def test_work_is_counted_in_every_hook(idea, expected):
    with loaded(idea) as factory:
        assert counts(trained(factory)) == expected
        if idea in ("InnerLoopByHand", "PretrainsATeacher", "KeepsTheWholeSet"):
            assert counts(in_lanes(factory)) == expected


def test_the_parameters_are_those_of_what_predicts():
    sizes = {
        idea: ((result := result_of(idea)).parameters, result.trainable_parameters)
        for idea in (None, "UnregisteredEnsemble", "FrozenEnsemble")
    }
    assert sizes == {None: (41, 41), "UnregisteredEnsemble": (82, 82), "FrozenEnsemble": (82, 41)}


def test_both_engines_count_the_arithmetic_of_training_and_of_one_validation():
    forward, backward = 2 * (3 * 8 + 8), 2 * (3 * 8 + 8 + 8)
    expected = 192 * (forward + backward) + 24 * forward
    for idea, members in ((None, 1), ("UnregisteredEnsemble", 2)):
        with loaded(idea) as factory:
            assert trained(factory, seed=8).flops == in_lanes(factory).flops == members * expected


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_compiled_model_is_counted_and_scores_the_same():
    with loaded("Compiled") as factory:
        compiled = trained(factory, seed=8)
    plain = result_of(seed=8)
    assert (counts(compiled), compiled.flops) == (counts(plain), plain.flops)
    assert compiled.test_metric == pytest.approx(plain.test_metric)


def counted(function):
    with loaded() as factory:
        run = factory.start({"lr": 0.1}, 0)
    with ArithmeticCounter():
        function()
    Work.current = None
    return run._work.flops


@pytest.mark.parametrize(
    "layer", [nn.Conv2d(2, 4, 3, stride=2), nn.ConvTranspose2d(2, 3, 2), nn.Linear(7, 5)], ids=str
)
def test_the_arithmetic_of_a_layer_is_what_torch_counts(layer):
    x = torch.randn(3, 2, 7, 7, requires_grad=True)
    with FlopCounterMode(display=False) as oracle:
        layer(x).sum().backward()
    assert counted(lambda: layer(x).sum().backward()) == oracle.get_total_flops() > 0


def test_fused_layers_and_inference_mode_are_counted():
    x, lstm, linear = torch.randn(3, 5, 4), nn.LSTM(4, 6), nn.Linear(4, 2)
    assert counted(lambda: lstm(x)) == 2 * 15 * 4 * 6 * (4 + 6)
    assert (
        counted(lambda: nn.functional.scaled_dot_product_attention(*[x[None]] * 3)) == 2 * 2 * 3 * 5 * 5 * 4
    )
    assert counted(torch.inference_mode()(lambda: linear(x))) == 2 * 15 * 4 * 2
