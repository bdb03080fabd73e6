"""The passes that simplify a routine: they change no result, and they remove what they are meant to."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lanes_replay import compiled, replayed, with_gradients
from torch.nn import functional as F

from raybench.lanes.ir import NOT_ELEMENTWISE, merged_axes

SIDE = 4
STEPS = {
    "transpose": lambda x, y: x.transpose(0, 2),
    "rotate": lambda x, y: x.permute(1, 2, 0),
    "clone": lambda x, y: x.clone(),
    "contiguous": lambda x, y: x.contiguous(),
    "flatten": lambda x, y: x.flatten(1).tanh().reshape(x.shape),
    "tanh": lambda x, y: x.tanh(),
    "add": lambda x, y: x + y,
    "broadcast": lambda x, y: x * y[1],
    "windows": lambda x, y: x.flatten()[3:].as_strided(x.shape, (2, 5, 1)) * 2,
    "norm": lambda x, y: F.layer_norm(x, (SIDE,), y[0, 0], eps=0.1),
    "softmax": lambda x, y: x.softmax(1),
    "product": lambda x, y: y + x @ y,
    "linear": lambda x, y: F.linear(x, y[0], y[1, :, 2]),
    "convolution": lambda x, y: F.conv1d(x, y[..., :3], y[0, 0], padding=1).relu(),
    "left to torch": lambda x, y: x.cumsum(1),
}
IN_PLACE = {
    "scale": lambda x, y: x.mul_(0.5),
    "fill a part": lambda x, y: (x, x[:, 1].fill_(0.3))[0],
    "copy": lambda x, y: x.copy_(y.sin()),
    "accumulate": lambda x, y: (x, x[0].addmm_(y[1].sin(), y[2].sin()))[0],
}
EARLIER = st.integers(1, 4)


def chains(steps):
    """A chain applies each of its steps to two of the latest results, which may be one and the same."""
    return st.lists(st.tuples(st.sampled_from(list(steps)), EARLIER, EARLIER), min_size=2, max_size=12)


def results_of(chain, one, other):
    results = [one.cos(), other.cos(), one.sin(), other.sin().mT]
    for name, x, y in chain:
        results.append({**STEPS, **IN_PLACE}[name](results[-x], results[-y]))
    return [results[-1], results[len(results) // 2]]


def assert_replays(kernel, function):
    torch.manual_seed(0)
    first, second = torch.randn(2, 2, SIDE, SIDE, SIDE, dtype=torch.float64)
    results, _ = replayed(kernel, function, [*map(torch.clone, first)], second)
    torch.testing.assert_close(results, function(*second), check_stride=False)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(chains(STEPS | IN_PLACE))
def test_any_chain_of_views_and_writes_matches_torch(kernel, chain):
    assert_replays(kernel, lambda *inputs: results_of(chain, *inputs))


@settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(chains(STEPS))
def test_so_do_its_gradients(kernel, chain):
    assert_replays(kernel, with_gradients(lambda *inputs: sum(results_of(chain, *inputs))))


def test_a_result_is_computed_again_once_memory_that_outlasts_the_step_has_changed(kernel):
    def function(one, other):
        before = one[1].tanh()
        one.mul_(other)
        return [before + one[1].tanh()]

    assert_replays(kernel, function)


def routine_of(function, *shapes):
    program, _ = compiled(with_gradients(function), [torch.randn(shape) for shape in shapes])
    return program.routines[0]


def test_activations_between_convolutions_are_not_transposed():
    def transposes(layers):
        def function(x, weight):
            for _ in range(layers):
                x = F.conv2d(x, weight, padding=1).relu()
            return x

        steps = [s for s in routine_of(function, (8, 3, 5, 5), (3, 3, 3, 3)) if s.name not in NOT_ELEMENTWISE]
        innermost = [merged_axes(s.out.shape, [v.strides for v in (s.out, *s.inputs)])[0] for s in steps]
        return sum(max(strides) > 1 for _, strides in innermost)

    assert transposes(4) == transposes(2)


@pytest.mark.parametrize(
    ("function", "shapes", "is_repeated"),
    [
        (
            F.conv1d,
            [(8, 3, 9), (2, 3, 4)],
            lambda step: step.name == "copy" and step.out.shape == (3, 4, 6, 8),
        ),
        (
            lambda x: F.layer_norm(x.sin(), (5,)),
            [(4, 5)],
            lambda step: step.name == "sub" and step.inputs[0].shape == (4, 5),
        ),
    ],
    ids=["patches", "centred input"],
)
def test_the_backward_pass_reuses_what_the_forward_pass_computed(function, shapes, is_repeated, monkeypatch):
    def count():
        return sum(map(is_repeated, routine_of(lambda x, *rest: function(x.cos(), *rest), *shapes)))

    shared = count()
    monkeypatch.setattr("raybench.lanes.compile.lowering.without_repeats", lambda steps, _: steps)
    assert shared == count() - 1
