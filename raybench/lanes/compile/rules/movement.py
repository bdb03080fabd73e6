"""These rules compute the operations that copy, join and look up."""

from collections.abc import Sequence
from typing import Any

from raybench.lanes.compile.arrays import Array, Unsupported, apply
from raybench.lanes.compile.rules.registry import ANY, rule

LARGEST_ONE_HOT = 256
"""Up to this many classes, a product with one-hot rows is a quick way to scatter, and repeatable on a GPU."""


def one_hot(index: Array, classes: int) -> Array:
    if classes > LARGEST_ONE_HOT:
        raise Unsupported
    return apply("eq", index.unsqueeze(-1), list(range(classes)))


def rows(x: Array, axis: int, index: Array, *, wrap: bool = False) -> Array:
    """`x` with one axis replaced by those of `index`."""
    if not x.ndim:
        raise Unsupported
    axis %= x.ndim
    after = [1] * (x.ndim - 1 - axis)
    x = x.moved(axis, -1)
    for _ in index.shape:
        x = x.unsqueeze(axis)
    return x.take(index.reshape(*index.shape, *after), wrap=wrap)


@rule("index", results=ANY)
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    *skipped, last = indices
    if last is None or any(item is not None for item in skipped):
        raise Unsupported
    return rows(x, len(skipped), last, wrap=True)


@rule("gather", results=ANY)
def gather(x: Array, dim: int, index: Array) -> Array:
    if not x.ndim or x.ndim != index.ndim:
        raise Unsupported
    dim %= x.ndim
    x = x.strided([x.shape[dim] if axis == dim else size for axis, size in enumerate(index.shape)], x.strides)
    return x.moved(dim, -1).unsqueeze(dim).take(index)


@rule("embedding")
def embedding(weight: Array, indices: Array, padding_idx: int) -> Array:
    return rows(weight, 0, indices)


@rule("embedding_dense_backward")
def embedding_backward(
    grad_output: Array,
    indices: Array,
    num_weights: int,
    padding_idx: int,
    scale_grad_by_freq: bool,
    out: Array,
) -> None:
    if scale_grad_by_freq:
        raise Unsupported
    out.assign(one_hot(indices.reshape(-1), num_weights).mT @ grad_output.reshape(-1, out.shape[1]))
    if padding_idx >= 0:
        out.narrow(0, padding_idx, 1).assign(0)


@rule("cat", results=ANY)
def cat(tensors: Sequence[Array], dim: int, out: Array) -> None:
    start = 0
    for part in tensors:
        out.narrow(dim, start, part.shape[dim]).assign(part)
        start += part.shape[dim]


@rule("stack", results=ANY)
def stack(tensors: Sequence[Array], dim: int, out: Array) -> None:
    cat([part.unsqueeze(dim) for part in tensors], dim, out)


@rule("roll", results=ANY)
def roll(x: Array, shifts: Sequence[int], dims: Sequence[int], out: Array) -> None:
    if len(dims) != 1:
        raise Unsupported
    size = x.shape[dims[0]]
    cut = -shifts[0] % size
    cat([x.narrow(dims[0], cut, size - cut), x.narrow(dims[0], 0, cut)], dims[0], out)


@rule("constant_pad_nd", results=ANY)
def constant_pad(x: Array, pad: Sequence[int], value: Any, out: Array) -> None:
    out.assign(value)
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        length = max(0, x.shape[-axis] + min(before, 0) + min(after, 0))
        out, x = out.narrow(-axis, max(before, 0), length), x.narrow(-axis, max(-before, 0), length)
    out.assign(x)


@rule("slice_backward")
def slice_backward(
    grad_output: Array, input_sizes: Sequence[int], dim: int, start: int, end: int, step: int, out: Array
) -> None:
    first = slice(start, end, step).indices(input_sizes[dim])[0]
    out.assign(0).narrow(dim, first, grad_output.shape[dim], step).assign(grad_output)


@rule("select_backward")
def select_backward(grad_output: Array, input_sizes: Sequence[int], dim: int, index: int, out: Array) -> None:
    out.assign(0).narrow(dim, index % input_sizes[dim], 1).assign(grad_output.unsqueeze(dim))


rule("clone", "_to_copy", results=ANY)(lambda x: x)
rule("copy", results=ANY)(lambda x, src: src)
rule("fill", results=ANY)(lambda x, value: value)
rule("zero", results=ANY)(lambda x: 0)
rule("scalar_tensor", results=ANY)(lambda s: s)
rule("index_select", results=ANY)(lambda x, dim, index: rows(x, dim, index))
