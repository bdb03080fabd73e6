"""A training split that can only be read from its start, such as one too large to index."""

from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any, NoReturn

import torch
from torch.utils.data import IterableDataset

from raybench.errors import Unfit
from raybench.plugins.data import CPU, Batch, Split, collate
from raybench.plugins.loaders import iterated_ahead
from raybench.plugins.streams import own_stream, stream_seed


class StreamedSplit(Split):
    """The batches of an `IterableDataset`, in its own order. An epoch is one pass, which may never end.

    Each batch is read under a random stream that follows from the seed, the epoch and its position. So a
    shuffle or an augmentation that draws from the global generators is the same on both arms.
    """

    def __init__(
        self,
        source: IterableDataset[Any],
        device: torch.device,
        dtype: torch.dtype | None = None,
        own_collate: Callable[[list[Any]], Any] | None = None,
        seed: int = 0,
        workers: int = 0,
    ) -> None:
        super().__init__([], device, dtype, own_collate or collate, seed, workers)
        self._dataset = source

    def __len__(self) -> NoReturn:
        raise Unfit("It needs the training examples by position, and this track's are a stream.")

    def __getitem__(self, indices: Any) -> NoReturn:
        self.__len__()

    def in_order(self, epoch: int, size: int, start: int = 0) -> Iterator[Batch]:
        """Yield the batches of one epoch. Those before `start` are read but not collated."""
        batches = self._collated_batches(epoch, size, start)
        for first, last, collated in iterated_ahead(batches, self.device) if self.workers else batches:
            self.fetched += last - first
            yield self._batch(collated, torch.arange(first, last, device=self.device))

    def _collated_batches(self, epoch: int, size: int, start: int) -> Iterator[tuple[int, int, Any]]:
        examples = None
        for position in count():
            with own_stream(stream_seed(self._seed, f"{epoch}/{position}"), CPU):
                if examples is None:
                    if set_epoch := getattr(self._dataset, "set_epoch", None):
                        set_epoch(epoch)
                    examples = iter(self._dataset)
                if not (taken := list(islice(examples, size))):
                    return
                if position < start:
                    continue
                collated = self._collate(taken)
            yield position * size, position * size + len(taken), collated
