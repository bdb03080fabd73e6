"""Back-propagates the loss of one batch: whole, or in micro-batches and shards that add up to the whole."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from raybench.errors import InputError
from raybench.plugins.data import Batch, tensors_in
from raybench.plugins.run import Run
from raybench.training import ranks
from raybench.training.examples import precision


def add_gradients(run: Run, batch: Batch, note_loss: Callable[[Tensor], None]) -> Tensor:
    """Add the gradient of the idea's loss on a batch to the weights' own, and return the loss."""
    most = run.track.micro_batch_size
    with torch.enable_grad():
        if rank := ranks.Group.rank:
            note_loss(loss := _add_shard(run, batch, rank))
        elif most and size_of(batch) > most:
            note_loss(loss := add_in_parts(run, batch, even_parts(range(size_of(batch)), most)))
        else:
            note_loss(loss := loss_of(run, batch))
            loss.backward()
    return loss.detach()


def _add_shard(run: Run, batch: Batch, rank: ranks.Rank) -> Tensor:
    """A rank with no row of a small last batch takes one at no weight, so that its hooks still run."""
    rows = rank.rows(size_of(batch))
    parts = even_parts(rows or range(1), run.track.micro_batch_size or size_of(batch))
    with ranks.own_draws(run, rank):
        loss = add_in_parts(run, batch, parts, scale=rank.of if rows else 0)
    ranks.exchange(run, rank, loss)
    return loss


def loss_of(run: Run, batch: Batch) -> Tensor:
    with precision(run.track, run.device):
        loss: Any = run.idea.loss(run, batch)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        shown = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise TypeError(f"the `loss` hook must return a scalar tensor, but it returned {shown}")
    return loss


def add_in_parts(
    run: Run, batch: Batch, parts: Sequence[slice], scale: int = 1, *, retain_graph: bool = False
) -> Tensor:
    """Back-propagate some rows of a batch, a part at a time, and return their share of its loss."""
    size, counted = size_of(batch), run.track.counted(batch.y)
    losses: list[Tensor] = []
    for rows in parts:
        share: Any = (rows.stop - rows.start) / size
        if counted is not None:
            share = counted[rows].count_nonzero() / counted.count_nonzero().clamp(min=1)
        with run._work.same_pass() if losses else nullcontext():
            loss = loss_of(run, rows_of(batch, rows)) * (share * scale)
            loss.backward(retain_graph=retain_graph)
        losses.append(loss.detach().reshape(()))
    return torch.stack(losses).sum()


def size_of(batch: Batch) -> int:
    return len(tensors_in(batch.y)[0])


def rows_of(batch: Batch, rows: slice) -> Batch:
    return Batch(*(_rows(field, rows, size_of(batch)) for field in batch))


def even_parts(rows: range, most: int) -> list[slice]:
    """Cut a range into the fewest parts of at most `most` rows. Even sizes spare BatchNorm a lone row."""
    count = -(-len(rows) // most)
    ends = [rows.start + len(rows) * k // count for k in range(count + 1)]
    return list(map(slice, ends, ends[1:]))


def _rows(tree: Any, rows: slice, size: int) -> Any:
    if isinstance(tree, Mapping):
        return {key: _rows(value, rows, size) for key, value in tree.items()}
    if isinstance(tree, list) and len(tree) == size and not _is_fields(tree, size):
        return tree[rows]
    if isinstance(tree, tuple | list):
        items = [_rows(item, rows, size) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if tree is None or isinstance(tree, int | float | str) or (isinstance(tree, Tensor) and not tree.ndim):
        return tree
    if not isinstance(tree, Tensor) or len(tree) != size:
        shown = f"tensor of shape {tuple(tree.shape)}" if isinstance(tree, Tensor) else type(tree).__name__
        raise InputError(
            f"A batch of {size} examples holds a {shown}, so it cannot be split by example.",
            "Make the examples the first axis of each tensor, or train on whole batches in one process.",
        )
    return tree[rows]


def _is_fields(items: list[Any], size: int) -> bool:
    return all(isinstance(item, Tensor) and item.shape[:1] == (size,) for item in items)
