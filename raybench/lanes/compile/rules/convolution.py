"""These rules compute convolution as a product of matrices (im2col).

The batch axis goes last, so that patches are copied in long runs.
"""

import itertools
from collections.abc import Iterator, Sequence

from raybench.lanes.compile.arrays import Array, Unsupported
from raybench.lanes.compile.rules.registry import rule

Sizes = Sequence[int]


class ImagePatches:
    """A padded copy of the input's frame, and the part of it that each of the kernel's positions sees."""

    def __init__(self, input: Array, weight: Array, stride: Sizes, padding: Sizes, dilation: Sizes) -> None:
        batch, channels, *sizes = input.shape
        self.kernel = weight.shape[2:]
        stride, padding, dilation = (
            tuple(given) * (len(sizes) // len(given)) for given in (stride, padding, dilation)
        )
        padded = [size + 2 * pad for size, pad in zip(sizes, padding, strict=True)]
        self.frame = self.inside = input.code.empty((channels, *padded, batch))
        for axis, (size, pad) in enumerate(zip(sizes, padding, strict=True), 1):
            self.inside = self.inside.narrow(axis, pad, size)
        first, *steps, last = self.frame.strides
        spans = zip(padded, self.kernel, dilation, stride, strict=True)
        self.positions = [(size - gap * (width - 1) - 1) // hop + 1 for size, width, gap, hop in spans]
        within, between = ([a * b for a, b in zip(steps, by, strict=True)] for by in (dilation, stride))
        self.windows = self.frame.strided(
            (channels, *self.kernel, *self.positions, batch), (first, *within, *between, last)
        )

    def columns(self, input: Array, groups: int, rows: int) -> Array:
        if self.inside.shape != self.frame.shape:
            self.frame.assign(0)
        self.inside.assign(input.moved(0, -1))
        return self.windows.copy().reshape(groups, rows, -1)

    def summed(self, columns: Array) -> Array:
        """The transpose of `columns`: add each patch back where it came from."""
        self.frame.assign(0)
        patches = columns.reshape(*self.windows.shape)
        for corner in itertools.product(*map(range, self.kernel)):
            window, patch = self.windows, patches
            for axis, position in enumerate(corner, 1):
                window, patch = window.narrow(axis, position, 1), patch.narrow(axis, position, 1)
            window.assign(window + patch)
        return self.inside.moved(-1, 0)


def _filters(input: Array, weight: Array, groups: int, transposed: bool) -> Array:
    if transposed or input.ndim != weight.ndim:
        raise Unsupported
    return weight.reshape(groups, weight.shape[0] // groups, -1)


@rule("convolution")
def convolution(
    input: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Array:
    filters = _filters(input, weight, groups, transposed)
    patches = ImagePatches(input, weight, stride, padding, dilation)
    columns = patches.columns(input, groups, filters.shape[2])
    result = filters.matmul(columns, 0 if bias is None else bias.reshape(groups, -1, 1))
    return result.reshape(-1, *patches.positions, input.shape[0]).moved(-1, 0)


@rule("convolution_backward")
def convolution_backward(
    grad_output: Array,
    input: Array,
    weight: Array,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    output_mask: Sequence[bool],
) -> Iterator[Array]:
    filters = _filters(input, weight, groups, transposed)
    slopes = grad_output.moved(0, -1).copy().reshape(*filters.shape[:2], -1)
    yield ImagePatches(input, weight, stride, padding, dilation).summed(filters.mT @ slopes)
    yield (
        slopes
        @ ImagePatches(input, weight, stride, padding, dilation).columns(input, groups, filters.shape[2]).mT
    )
    yield slopes.sum(-1)
