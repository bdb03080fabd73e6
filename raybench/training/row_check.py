"""Finds a predictor whose output for one held-out row depends on the other rows.

In a time series the next row's input holds this row's target, and anywhere else the rows together say more
than a model is given in use.
"""

import random
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from raybench.plugins.data import Split, map_tensors, tensors_in
from raybench.plugins.track import Track
from raybench.training.examples import precision
from raybench.training.state import SavedState

MOST_BATCHES = 4
"""The check takes this many training batches' worth of rows, or the `most` that fit."""
TOLERANCE = 1e-4
"""As a share of the largest output. The two passes have the same shapes, so they usually agree exactly."""


@torch.no_grad()
def rows_interact(
    track: Track,
    model: nn.Module,
    split: Split,
    most: int,
    same_draws: Callable[[], AbstractContextManager[None]],
) -> Tensor | None:
    """Predict a batch twice, the second time with half its rows replaced, and compare the other half.

    Both passes make the same random draws, so a stochastic predictor passes. One that remembers the rows of
    an earlier call does not. It returns a boolean tensor, or None if the rows cannot be told apart.
    """
    batch = split[: min(MOST_BATCHES * max(track.batch_size, 4), most)]
    size, inputs = len(batch.index), tensors_in(batch.x)
    if size < 2 or not inputs or any(x.layout is not torch.strided or x.shape[:1] != (size,) for x in inputs):
        return None
    kept = sorted(random.Random(0).sample(range(size), size // 2))
    sources = [kept[row % len(kept)] for row in range(size)]
    for row in kept:
        sources[row] = row
    index, compared = (torch.tensor(rows, device=split.device) for rows in (sources, kept))

    own_generators, outputs = SavedState([model], tensors="none"), []
    for x in (batch.x, map_tensors(lambda tensor: tensor[index], batch.x)):
        with same_draws(), precision(track, split.device):
            output = tensors_in(track.forward(model, x))
            own_generators.restore_generators()
        outputs.append([part[compared.to(part.device)] for part in output if part.shape[:1] == (size,)])
    differences = [_differ(*pair) for pair in zip(*outputs, strict=False) if pair[0].numel()]
    return torch.stack(differences).any() if differences else None


def _differ(first: Tensor, second: Tensor) -> Tensor:
    if first.shape != second.shape:  # It generated sequences, and padded them to the longest.
        return first.new_zeros((), dtype=torch.bool)
    rounding = 8 * torch.finfo(first.dtype).eps if first.is_floating_point() else 0
    first, second = (part.float().nan_to_num(0, 0, 0) for part in (first, second))
    return (first - second).abs().amax() > max(TOLERANCE, rounding) * first.abs().amax()
