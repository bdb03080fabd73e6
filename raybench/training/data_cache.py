"""Keeps the data of recent seeds, because tuning trains many configs on each of a few seeds."""

import gc
import os
from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

import psutil

MOST_SEEDS = 4
MOST_BYTES = 256 << 20

Data = TypeVar("Data")

_process = cache(psutil.Process)


class DataCache(Generic[Data]):
    """A least-recently-used cache that is bounded in bytes. It always keeps the latest seed."""

    def __init__(self, draw: Callable[[int], Data], tensor_bytes: Callable[[Data], int]) -> None:
        self._draw = draw
        self._tensor_bytes = tensor_bytes
        self._kept: dict[int, Data] = {}
        self._largest = 0

    def forget(self, data: Data) -> None:
        """Drop one seed's data, so that it is drawn again when it is next needed."""
        self._kept = {seed: kept for seed, kept in self._kept.items() if kept is not data}

    def __call__(self, seed: int) -> Data:
        if seed in self._kept:
            self._kept[seed] = self._kept.pop(seed)
            return self._kept[seed]
        # Room is made first, so that the old data and the new are never in memory together.
        fitting = min(MOST_SEEDS, MOST_BYTES // max(1, self._largest))
        while self._kept and len(self._kept) >= fitting:
            del self._kept[next(iter(self._kept))]
        if fitting < MOST_SEEDS:
            gc.collect()  # Finished runs refer to their data from within reference cycles.
        before = (process := _process(os.getpid())).memory_info().rss
        data = self._kept[seed] = self._draw(seed)
        # A Dataset's size shows only in the process's growth, and that of tensors on a GPU does not.
        self._largest = max(self._largest, self._tensor_bytes(data), process.memory_info().rss - before)
        return data
