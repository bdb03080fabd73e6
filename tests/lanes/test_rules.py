"""Each rule and each primitive against torch itself, forwards and backwards, in both kernels."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lanes_replay import replayed, with_gradients
from torch.nn import functional as F

from raybench.lanes.kernels.batched import PRIMITIVES

PLAIN = [(3, 11), (3, 11)]
POINTWISE = {
    **{
        name: getattr(torch, name) for name in ("abs", "neg", "exp", "expm1", "tanh", "sigmoid", "erf", "sin")
    },
    **{name: getattr(torch, name) for name in ("cos", "floor", "sign", "sqrt", "rsqrt", "log", "log1p")},
    "cosh": torch.cosh,
    "sinh": torch.sinh,
    "softplus": F.softplus,
    "steep softplus": lambda x: F.softplus(x, 4, 1),
    **{name: getattr(F, name) for name in ("relu", "leaky_relu", "silu", "elu", "selu", "hardtanh", "gelu")},
    **{f"pow {p}": lambda x, p=p: x**p for p in (2, 3, 0.5, -1, -2, -0.5, 1.75)},
    "reciprocal": torch.reciprocal,
    "isnan": torch.isnan,
    "clamp": lambda x: x.clamp(-0.3, 0.4),
    "power of a number": lambda x: 2**x,
}
CASES = {
    **{name: (function, PLAIN[:1]) for name, function in POINTWISE.items()},
    "arithmetic": (lambda a, b: (1 - a).add(b, alpha=2).sub(a, alpha=3) * b / (2 + a * a), [(3, 11), (11,)]),
    "threshold": (lambda a, b: torch.ops.aten.threshold_backward(a.detach(), b.detach(), 0.4), PLAIN),
    "extremes": (lambda a, b: torch.maximum(a, b) - torch.minimum(a, 2 * b), PLAIN),
    "three operands": (lambda a, b: a.lerp(b, 0.3).lerp(a, 0.9).addcmul(a, b, value=2).addcdiv(a, b), PLAIN),
    "masks": (lambda a, b: torch.where((a > b) & ~(a <= 0) | (b >= 1), a, b).masked_fill(a < -1, 2), PLAIN),
    "sums": (lambda a: a.sum((0, 2)) + a.mean((-1, 0)) + a.sum(), [(3, 10, 9)]),
    "largest": (lambda a: (a.amax(1) + a.amin(1) + a.max() - a.min()).detach(), [(3, 10, 9)]),
    "spread": (lambda a: (a.var(1) + a.std(1, correction=0)).detach(), [(3, 10, 9)]),
    "norms": (lambda a, b: a.norm() + a.norm(1) + a.norm(math.inf).detach() + torch.dist(a, b), PLAIN),
    "each": (lambda a, b: sum(torch._foreach_norm(torch._foreach_mul([a.detach(), b.detach()], 2))), PLAIN),
    "linear": (F.linear, [(7, 300), (19, 300), (19,)]),
    "vectors": (lambda a, b: (a @ b) @ (a @ b), [(9, 5), (5,)]),
    "batches": (lambda a, b, c: torch.baddbmm(c, a, b, beta=2, alpha=3), [(2, 3, 4), (2, 4, 5), (3, 5)]),
    "joining": (lambda a, b: torch.stack([torch.cat([a, b], 1), torch.cat([b, a], -1)], -1), PLAIN),
    "slices": (lambda a: F.pad(a[1:, 1::3].roll(1, 1), (1, 2, 0, 1), value=3) * a[-1, 0], PLAIN[:1]),
    "softmax": (lambda a: a.softmax(-1) + a.log_softmax(1), [(3, 10, 13)]),
    "layer norm": (lambda a, w, b: F.layer_norm(a, (2, 5), w, b), [(4, 3, 2, 5), (2, 5), (2, 5)]),
    "attention": (lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True), [(2, 2, 5, 4)] * 2),
    "regression": (lambda a, b: F.mse_loss(a, b) + F.huber_loss(a, b, "none", 0.5), PLAIN),
    "classes": (lambda a, y: F.cross_entropy(a, y, ignore_index=1), [(9, 4), [9]]),
    "classes by position": (lambda a, y: F.cross_entropy(a, y, reduction="none"), [(3, 4, 5), [3, 5]]),
    "embedding": (lambda w, i: F.embedding(i, w, padding_idx=2), [(4, 6), [3, 5]]),
    "lookups": (lambda a, i: a.detach()[:, i].gather(1, i.expand(4, 4)).index_select(0, i), [(4, 6), [4]]),
    "conv1d": (lambda x, w: F.conv1d(x, w, padding=2, dilation=2), [(3, 2, 9), (4, 2, 3)]),
    "conv2d": (
        lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 0), groups=2),
        [(9, 4, 7, 5), (6, 2, 3, 2), (6,)],
    ),
    "wide conv": (lambda x, w: F.conv2d(x, w, padding=1), [(37, 3, 9, 9), (5, 3, 3, 3)]),
    "deep conv": (lambda x, w: F.conv2d(x, w / 9, stride=2, padding=3), [(35, 20, 13, 12), (9, 20, 3, 3)]),
    "conv3d": (F.conv3d, [(2, 1, 3, 4, 3), (2, 1, 2, 2, 2)]),
}
TOLERANCES = {torch.float32: {"rtol": 2e-4, "atol": 2e-4}, torch.float64: {"rtol": 1e-10, "atol": 1e-11}}


def inputs(shapes, dtype):
    """A list stands for a tensor of indices."""
    return [torch.randint(4, s) if isinstance(s, list) else torch.randn(s, dtype=dtype) for s in shapes]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_rule_matches_torch(kernel, case, dtype):
    torch.manual_seed(0)
    function, shapes = with_gradients(CASES[case][0]), CASES[case][1]
    others = inputs(shapes, dtype)
    results, left_to_torch = replayed(kernel, function, inputs(shapes, dtype), others)
    assert not left_to_torch
    torch.testing.assert_close(results, function(*others), equal_nan=True, **TOLERANCES[dtype])


@pytest.mark.parametrize("name", POINTWISE)
def test_float32_is_accurate_over_its_whole_range(kernel, name):
    sizes = torch.cat([torch.logspace(-12, 12, 500), torch.linspace(0, 110, 2000), torch.tensor([math.inf])])
    x = torch.cat([sizes, -sizes, torch.tensor([math.nan])])
    (result,), _ = replayed(kernel, lambda x: [POINTWISE[name](x)], [x], [x])
    expected = POINTWISE[name](x.double()).to(result.dtype)
    floor = {"erf": 5e-7, "gelu": 5e-7}.get(name, 1e-35)
    torch.testing.assert_close(result, expected, rtol=1e-6, atol=floor, equal_nan=True)


def test_forms_that_no_rule_covers_go_to_torch(kernel):
    def function(a, b):
        halves = (a.bfloat16() * 3).float()
        return [a.div(b, rounding_mode="floor"), F.gelu(a, approximate="tanh"), a.norm(3), halves, *a.max(1)]

    others = inputs(PLAIN, torch.float32)
    results, left_to_torch = replayed(kernel, function, inputs(PLAIN, torch.float32), others)
    assert {"div.Tensor_mode", "gelu.default", "linalg_vector_norm.default", "max.dim"} < left_to_torch
    torch.testing.assert_close(results, function(*others))


@pytest.mark.parametrize("bad", [4, -5, 2**62])
def test_an_index_out_of_range_is_an_error(kernel, bad):
    table = torch.randn(4, 3)
    with pytest.raises(IndexError):
        replayed(kernel, lambda x, i: [x[i]], [table, torch.tensor([-4])], [table, torch.tensor([bad])])


@st.composite
def windows(draw, shape):
    """A view of a given shape into a flat tensor, with its axes in any order, and with gaps."""
    order, step = draw(st.permutations(range(len(shape)))), draw(st.sampled_from([1, 1, 1, 2]))
    strides, stride = [0] * len(shape), step
    for axis in order:
        strides[axis], stride = stride, stride * shape[axis] + draw(st.sampled_from([0, 0, 3]))
    return lambda flat: flat.as_strided(shape, strides, 5)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data(), st.sampled_from(list(TOLERANCES)))
def test_any_layout_works_and_spares_its_neighbours(kernel, data, dtype):
    sizes = st.sampled_from([1, 2, 5, 7, 8, 9, 11, 16, 17, 33, 64, 75])
    batch, rows, columns, depth = data.draw(st.tuples(st.integers(1, 2), sizes, sizes, sizes | st.just(260)))
    shapes = [(batch, rows, depth), (batch, depth, columns), (batch, rows, columns), (batch, 1, columns)]
    left, right, out, row = (data.draw(windows(shape)) for shape in shapes)
    axes = data.draw(st.lists(st.integers(0, 2), min_size=1, unique=True))

    def function(source, *targets):
        product, updated, copied = (target.clone() for target in targets)
        torch.bmm(left(source), right(source), out=out(product))
        out(updated).addcmul_(out(source), row(source))
        out(copied).copy_(out(source.flip(0)).mT.contiguous().mT)
        return [product, updated, copied, left(source).sum(axes), right(source).amax(axes)]

    torch.manual_seed(0)
    flats = inputs([(90_000,), *[(28_000,)] * 3], dtype)
    results, _ = replayed(kernel, function, flats, flats)
    torch.testing.assert_close(results, function(*flats), **TOLERANCES[dtype])


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_a_gpus_fused_cell_is_recorded_as_primitives(kernel, kind, bias):
    cell = getattr(torch.nn, f"{kind}Cell")(3, 4, bias, dtype=torch.float64).requires_grad_(False)
    fused = getattr(torch.ops.aten, f"_thnn_fused_{kind.lower()}_cell")

    def as_on_a_gpu(x, state):
        return fused(x @ cell.weight_ih.T, state @ cell.weight_hh.T, state, cell.bias_ih, cell.bias_hh)[0]

    def as_on_a_cpu(x, state):
        return cell(x, state) if kind == "GRU" else cell(x, (state, state))[0]

    first, second = ([torch.randn(5, size, dtype=torch.float64) for size in (3, 4)] for _ in range(2))
    results, left = replayed(kernel, with_gradients(as_on_a_gpu), first, second)
    torch.testing.assert_close(results, with_gradients(as_on_a_cpu)(*second))
    assert not left


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("sizes", [(1, 64, 65), (65, 64, 1), (7, 33, 9), (1, 50, 18), (16, 16, 16)])
def test_a_product_rounds_alike_in_every_lane(batch, sizes):
    def in_nine_lanes(*shape):
        one = torch.randn(*batch, *shape)
        return torch.zeros(9, 16 * one.numel())[:, : one.numel()].view(9, *one.shape).copy_(one)

    rows, depth, columns = sizes
    a, b, out = in_nine_lanes(rows, depth), in_nine_lanes(depth, columns), in_nine_lanes(rows, columns)
    PRIMITIVES["matmul"](a, b, torch.zeros_like(out), out=out)
    assert (out == out[0]).all()
    torch.testing.assert_close(out[0], a[0] @ b[0], rtol=1e-4, atol=1e-4)
