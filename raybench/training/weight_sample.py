"""A fixed sample of a model's weights, from which the length of each update is measured."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

WHOLE = 1 << 20
"""A model with up to this many trained weights is measured exactly."""
SAMPLED = 1 << 17
FEWEST_OF_A_TENSOR = 256


class WeightSample:
    """All of a small model's weights, and an even spread of a large one's, whose copy would cost memory.

    The sample is scaled so that its squared length, and that of a change to it, estimate the whole's.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = list(weights)
        total = sum(weight.numel() for weight in weights)
        self.is_whole = total <= WHOLE
        self._strides = [1 if self.is_whole else _stride(w.numel(), total // SAMPLED) for w in weights]
        self._scale = None
        if not self.is_whole:
            scales = [
                torch.full_like(part, math.sqrt(weight.numel() / max(1, len(part))), dtype=torch.float32)
                for weight, part in zip(weights, self._parts(), strict=True)
            ]
            self._scale = torch.cat(scales)

    def _parts(self) -> list[Tensor]:
        if self.is_whole:
            return [weight.reshape(-1) for weight in self._weights]
        return [_flat(weight)[::stride] for weight, stride in zip(self._weights, self._strides, strict=True)]

    @torch.no_grad()
    def values(self) -> Tensor:
        values = torch.cat(self._parts() or [torch.zeros(0)])
        return values if self._scale is None else values * self._scale

    @torch.no_grad()
    def whole_norm(self) -> Tensor:
        """Return the exact length of all the weights, as one vector."""
        return torch.nn.utils.get_total_norm([weight.detach() for weight in self._weights])


def _flat(weight: Tensor) -> Tensor:
    """Return the weights in the order of their memory, which needs no copy under channels-last either."""
    order = sorted(range(weight.ndim), key=weight.stride, reverse=True)
    return weight.detach().permute(order).reshape(-1)


def _stride(size: int, wanted: int) -> int:
    """Return a stride with no factor in common with the size, so that it meets every row and column alike."""
    stride = max(1, min(wanted, size // FEWEST_OF_A_TENSOR))
    while size and math.gcd(stride, size) > 1:
        stride += 1
    return stride
