"""These rules compute arithmetic, comparisons and activations."""

import math
from typing import Any

import torch

from raybench.lanes.compile.arrays import Array, Unsupported, apply
from raybench.lanes.compile.rules.registry import BOOL, rule


def scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def truth(x: Any) -> Any:
    return x if not isinstance(x, Array) or x.dtype == torch.bool else apply("ne", x, 0)


@rule("where")
def where(condition: Array, x: Any, other: Any) -> Array:
    return apply("where", condition, x, other)


@rule("add")
def add(x: Any, other: Any, alpha: Any = 1) -> Array:
    return x + other if alpha == 1 else apply("fma", other, alpha, x)


@rule("sub")
def sub(x: Any, other: Any, alpha: Any = 1) -> Array:
    return x - other if alpha == 1 else apply("fma", other, -alpha, x)


@rule("clamp", "clamp_min", "clamp_max")
def clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    x = x if min is None else apply("maximum", x, min)
    return x if max is None else apply("minimum", x, max)


@rule("pow")
def power(x: Any, exponent: Any) -> Array:
    if exponent in (1, 2, 3, 4):
        return math.prod([x] * (int(exponent) - 1), start=x)
    if exponent in (-1, -2, -0.5):
        return 1 / power(x, -exponent)
    return apply("sqrt", x) if exponent == 0.5 else apply("pow", x, exponent)


@rule("threshold_backward")
def threshold_backward(grad_output: Array, x: Array, threshold: Any) -> Array:
    return apply("gate", x, grad_output) if threshold == 0 else where(x <= threshold, 0, grad_output)


@rule("leaky_relu_backward")
def leaky_relu_backward(grad_output: Array, x: Array, negative_slope: Any, self_is_result: bool) -> Array:
    return where(x > 0, grad_output, grad_output * negative_slope)


@rule("hardtanh_backward")
def hardtanh_backward(grad_output: Array, x: Array, min_val: Any, max_val: Any) -> Array:
    return where((x <= min_val) + (x >= max_val), 0, grad_output)


@rule("silu_backward")
def silu_backward(grad_output: Array, x: Array) -> Array:
    gate = apply("sigmoid", x)
    return grad_output * gate * apply("fma", x, 1 - gate, 1)


@rule("cosh")
def cosh(x: Array) -> Array:
    """The root of the exponential is squared last, since the exponential itself would overflow too early."""
    root = apply("exp", 0.5 * apply("abs", x))
    return (0.5 * root) * root + 0.5 / root / root


@rule("sinh")
def sinh(x: Array) -> Array:
    size = apply("abs", x)
    root = apply("exp", 0.5 * size)
    return (0.5 * root) * apply("expm1", -2 * size) * -root * apply("sign", x)


@rule("softplus")
def softplus(x: Array, beta: Any, threshold: Any) -> Array:
    steep = scaled(x, beta)
    return where(steep > threshold, x, apply("log1p", apply("exp", steep)) / beta)


@rule("softplus_backward")
def softplus_backward(grad_output: Array, x: Array, beta: Any, threshold: Any) -> Array:
    steep = scaled(x, beta)
    return where(steep > threshold, grad_output, grad_output * apply("sigmoid", steep))


@rule("elu")
def elu(x: Array, alpha: Any, scale: Any, input_scale: Any) -> Array:
    return scaled(where(x <= 0, scaled(apply("expm1", scaled(x, input_scale)), alpha), x), scale)


@rule("elu_backward")
def elu_backward(
    grad_output: Array, alpha: Any, scale: Any, input_scale: Any, is_result: bool, self_or_result: Array
) -> Array:
    x = self_or_result
    below = x + alpha * scale if is_result else apply("exp", scaled(x, input_scale)) * (alpha * scale)
    return grad_output * where(x <= 0, scaled(below, input_scale), scale)


@rule("adam")
def adam(tensors: tuple[tuple[Array, ...], ...], numbers: tuple[Any, ...], decoupled: bool) -> None:
    """`torch.optim.Adam`'s update, which is recorded as one operation."""
    if len({array.dtype for group in tensors for array in group}) > 1:
        raise Unsupported
    code = tensors[0][0].code
    decay, mean_weight, square_weight, eps, step_size = map(code.array, numbers)
    for weight, gradient, mean, square in tensors:
        if decoupled:
            weight.assign(weight * decay)
        else:
            gradient = apply("fma", weight, decay, gradient)
        mean.assign(apply("blend", mean, gradient, mean_weight))
        square.assign(apply("lerp_square", square, gradient, square_weight))
        weight.assign(apply("fma", apply("div_root", mean, square, eps), step_size, weight))


for _name in ("abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "floor"):
    rule(_name)(lambda x, _name=_name: apply(_name, x))
for _name in ("mul", "div", "maximum", "minimum"):
    rule(_name)(lambda x, other, _name=_name: apply(_name, x, other))
for _name in ("lt", "le", "eq", "ne"):
    rule(_name, results=BOOL)(lambda x, other, _name=_name: apply(_name, x, other))

rule("gt", results=BOOL)(lambda x, other: x > other)
rule("ge", results=BOOL)(lambda x, other: x >= other)
rule("isnan", results=BOOL)(lambda x: apply("ne", x, x))
rule("logical_not", "bitwise_not", results=BOOL)(lambda x: apply("eq", x, 0))
rule("logical_and", "bitwise_and", results=BOOL)(lambda x, other: truth(x) * truth(other))
rule("logical_or", "bitwise_or", results=BOOL)(lambda x, other: truth(x) + truth(other))
rule("sign", "sgn")(lambda x: apply("sign", x))
rule("neg")(lambda x: -x)
rule("reciprocal")(lambda x: 1 / x)
rule("rsqrt")(lambda x: 1 / apply("sqrt", x))
rule("rsub")(lambda x, other: other - x)
rule("lerp")(lambda x, end, weight: apply("lerp", x, end, weight))
rule("addcmul")(lambda x, tensor1, tensor2, value: apply("fma", scaled(tensor1, value), tensor2, x))
rule("addcdiv")(lambda x, tensor1, tensor2, value: x + scaled(tensor1, value) / tensor2)
rule("masked_fill")(lambda x, mask, value: where(mask, value, x))
rule("relu")(lambda x: apply("gate", x, x))
rule("hardtanh")(lambda x, min_val, max_val: clamp(x, min_val, max_val))
rule("silu")(lambda x: x * apply("sigmoid", x))
rule("leaky_relu")(lambda x, negative_slope: where(x > 0, x, x * negative_slope))
rule("gelu")(lambda x: apply("gelu", x))
rule("gelu_backward")(lambda grad_output, x: apply("gelu_backward", grad_output, x))
rule("sigmoid_backward")(lambda grad_output, output: apply("sigmoid_backward", grad_output, output))
rule("tanh_backward")(lambda grad_output, output: apply("tanh_backward", grad_output, output))
rule("native_dropout_backward")(lambda grad_output, mask, scale: grad_output * mask * scale)
