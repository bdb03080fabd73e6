"""Keeps the data of recent seeds, because tuning trains many configs on each of a few seeds."""

import gc
import os
from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

import psutil

MOST_SEEDS = 4
MOST_BYTES = 256 << 20
SMALL_BYTES, MOST_SMALL_SEEDS = 16 << 20, 64
"""Data this small in all is kept for more seeds, since drawing it is a tenth of a run in lanes."""

Data = TypeVar("Data")

_process = cache(psutil.Process)


class DataCache(Generic[Data]):
    """A least-recently-used cache that is bounded in bytes. It always keeps the latest seed."""

    def __init__(self, draw: Callable[[int], Data], tensor_bytes: Callable[[Data], int]) -> None:
        self._draw = draw
        self._tensor_bytes = tensor_bytes
        self._kept: dict[int, tuple[Data, int]] = {}
        """Each seed's data and its size."""
        self._largest = 0

    def forget(self, data: Data) -> None:
        """Drop one seed's data, so that it is drawn again when it is next needed."""
        self._kept = {seed: kept for seed, kept in self._kept.items() if kept[0] is not data}

    def __call__(self, seed: int) -> Data:
        if seed in self._kept:
            self._kept[seed] = self._kept.pop(seed)
            return self._kept[seed][0]
        # Room is made first, so that the old data and the new are never in memory together.
        fitting = min(MOST_SEEDS, MOST_BYTES // max(1, self._largest))
        while self._kept and len(self._kept) >= fitting and not self._is_small():
            del self._kept[next(iter(self._kept))]
        if fitting < MOST_SEEDS:
            gc.collect()  # Finished runs refer to their data from within reference cycles.
        before = (process := _process(os.getpid())).memory_info().rss
        data = self._draw(seed)
        # A Dataset's size shows only in the process's growth, and that of tensors on a GPU does not.
        size = max(self._tensor_bytes(data), process.memory_info().rss - before)
        self._kept[seed] = data, size
        self._largest = max(self._largest, size)
        return data

    def _is_small(self) -> bool:
        total = sum(size for _, size in self._kept.values())
        return len(self._kept) < MOST_SMALL_SEEDS and total < SMALL_BYTES
