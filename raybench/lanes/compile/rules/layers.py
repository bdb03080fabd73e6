"""These rules compute softmax, layer normalisation and losses."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from raybench.lanes.compile.arrays import Array, Unsupported, apply
from raybench.lanes.compile.rules.movement import one_hot
from raybench.lanes.compile.rules.pointwise import clamp, where
from raybench.lanes.compile.rules.registry import rule

NONE, MEAN, SUM = range(3)


@rule("_softmax")
def softmax(x: Array, dim: int, half_to_float: bool = False) -> Array:
    weights = apply("exp", x - x.reduce("amax", dim))
    return weights * (1 / weights.sum(dim))


@rule("_safe_softmax")
def safe_softmax(x: Array, dim: int) -> Array:
    return where(apply("eq", x.reduce("amax", dim), -torch.inf), 0, softmax(x, dim))


@rule("_log_softmax")
def log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    shifted = x - x.reduce("amax", dim)
    return shifted - apply("log", apply("exp", shifted).sum(dim))


@rule("_softmax_backward_data")
def softmax_backward(grad_output: Array, output: Array, dim: int, input_dtype: torch.dtype) -> Array:
    return output * (grad_output - grad_output.dot(output, dim))


@rule("_log_softmax_backward_data")
def log_softmax_backward(grad_output: Array, output: Array, dim: int, input_dtype: torch.dtype) -> Array:
    return apply("fma", apply("exp", output), -grad_output.sum(dim), grad_output)


@rule("native_layer_norm")
def layer_norm(
    input: Array, normalized_shape: Sequence[int], weight: Array | None, bias: Array | None, eps: Any
) -> Iterator[Array]:
    axes = range(-len(normalized_shape), 0)
    mean = input.mean(axes)
    centred = input - mean
    rstd = 1 / apply("sqrt", centred.dot(centred, axes) / input.count(axes) + eps)
    yield apply("fma", centred * rstd, 1 if weight is None else weight, 0 if bias is None else bias)
    yield mean
    yield rstd


@rule("native_layer_norm_backward")
def layer_norm_backward(
    grad_out: Array,
    input: Array,
    normalized_shape: Sequence[int],
    mean: Array,
    rstd: Array,
    weight: Array | None,
    bias: Array | None,
    output_mask: Sequence[bool],
) -> Iterator[Array]:
    outer, inner = range(input.ndim - len(normalized_shape)), range(-len(normalized_shape), 0)
    if not outer:
        raise Unsupported
    normal = (input - mean) * rstd
    slope = grad_out if weight is None else grad_out * weight
    yield (
        apply("fma", normal, slope.dot(normal, inner) / -input.count(inner), slope - slope.mean(inner)) * rstd
    )
    yield grad_out.dot(normal, outer)
    yield grad_out.sum(outer)


def _reduced(losses: Array, reduction: int) -> Array:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _unreduced(grad_output: Array, x: Array, reduction: int) -> Array:
    return grad_output / x.count() if reduction == MEAN else grad_output


rule("mse_loss")(lambda x, target, reduction: _reduced((error := x - target) * error, reduction))


@rule("mse_loss_backward")
def mse_loss_backward(grad_output: Array, x: Array, target: Array, reduction: int) -> Array:
    return (error := x - target) * (2 * _unreduced(grad_output, error, reduction))


@rule("huber_loss")
def huber_loss(x: Array, target: Array, reduction: int, delta: Any) -> Array:
    size = apply("abs", x - target)
    return _reduced(where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta)), reduction)


@rule("huber_loss_backward")
def huber_loss_backward(grad_output: Array, x: Array, target: Array, reduction: int, delta: Any) -> Array:
    return clamp(error := x - target, -delta, delta) * _unreduced(grad_output, error, reduction)


def _counted(x: Array, target: Array, weight: Array | None, ignore_index: int) -> Array:
    if weight is not None or x.ndim < 2 or x.shape[1] > 2**24:
        raise Unsupported
    return apply("ne", target, ignore_index)


@rule("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    x: Array, target: Array, weight: Array | None, reduction: int, ignore_index: int
) -> Iterator[Any]:
    counted = _counted(x, target, weight, ignore_index)
    losses = where(counted, -x.moved(1, -1).take((counted * target).to(torch.int64)), 0)
    total = counted.sum()
    yield losses if reduction == NONE else losses.sum() / total if reduction == MEAN else losses.sum()
    yield 0 if reduction == NONE else total


@rule("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    grad_output: Array,
    x: Array,
    target: Array,
    weight: Array | None,
    reduction: int,
    ignore_index: int,
    total_weight: Array,
) -> Array:
    counted = _counted(x, target, weight, ignore_index)
    slope = where(counted, -(grad_output / total_weight if reduction == MEAN else grad_output), 0)
    return where(one_hot(target, x.shape[1]), slope.unsqueeze(-1), 0).moved(-1, 1)
