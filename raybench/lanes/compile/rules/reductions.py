"""These rules compute sums, norms and products of matrices."""

import math
from typing import Any

from raybench.lanes.compile.arrays import Array, Unsupported, apply
from raybench.lanes.compile.rules.pointwise import add, scaled, truth
from raybench.lanes.compile.rules.registry import BOOL, rule


@rule("mm", "bmm")
def mm(x: Array, mat2: Array) -> Array:
    if mat2.shape[-1] == 1 and x.strides[-1] == mat2.strides[-2] == 1:
        return x.dot(mat2.mT, -1)
    return x @ mat2


@rule("addmm")
def addmm(x: Array, mat1: Array, mat2: Array, beta: Any, alpha: Any) -> Array:
    if isinstance(beta, Array):
        raise Unsupported
    if beta == alpha == 1 and mat2.shape[-1] > 1:
        return mat1.matmul(mat2, x)
    product = scaled(mm(mat1, mat2), alpha)
    # With a beta of zero, torch ignores even NaN in `x`.
    return add(product, x, beta) if beta else product


@rule("linalg_vector_norm")
def norm(x: Array, ord: Any, dim: Any = None) -> Array:
    if ord == 2:
        return apply("sqrt", x.dot(x, dim))
    if ord not in (1, math.inf):
        raise Unsupported
    return apply("abs", x).reduce("sum" if ord == 1 else "amax", dim)


@rule("var")
def variance(x: Array, dim: Any, correction: Any) -> Array:
    centred = x - x.mean(dim)
    return centred.dot(centred, dim) / max(0, x.count(dim) - (1 if correction is None else correction))


rule("sum")(lambda x, dim=None: x.sum(dim))
rule("mean")(lambda x, dim=None: x.mean(dim))
rule("amax")(lambda x, dim: x.reduce("amax", dim))
rule("amin")(lambda x, dim: -(-x).reduce("amax", dim))
rule("max")(lambda x: x.reduce("amax"))
rule("min")(lambda x: -(-x).reduce("amax"))
rule("any", results=BOOL)(lambda x: truth(x).reduce("amax"))
rule("dist")(lambda x, other, p: norm(x - other, p))
rule("std")(lambda x, dim, correction: apply("sqrt", variance(x, dim, correction)))
rule("dot")(lambda x, tensor: x.dot(tensor))
rule("mv")(lambda x, vec: mm(x, vec.unsqueeze(1)))
rule("baddbmm")(lambda x, batch1, batch2, beta, alpha: addmm(x, batch1, batch2, beta, alpha))
