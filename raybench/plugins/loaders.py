"""Reads batches ahead in other processes, and reads the batches of a stream."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset


class _Calls(Dataset[Any]):
    def __init__(self, read: Callable[..., Any]) -> None:
        self._read = read

    def __getitem__(self, arguments: tuple[Any, ...]) -> Any:
        return self._read(*arguments)


class _Items(IterableDataset[Any]):
    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return self._items


def called_ahead(
    read: Callable[..., Any], calls: Iterable[tuple[Any, ...]], workers: int, device: torch.device
) -> Iterator[Any]:
    """Return `read(*arguments)` for each of `calls`, in order, from forked workers that start at once."""
    return _loading(_Calls(read), workers, device, sampler=calls)


def iterated_ahead(items: Iterator[Any], device: torch.device) -> Iterator[Any]:
    """Return the items of an iterator that has not begun, from one forked worker."""
    return _loading(_Items(items), 1, device)


def _loading(dataset: Dataset[Any], workers: int, device: torch.device, **options: Any) -> Iterator[Any]:
    loader = DataLoader(
        dataset,
        batch_size=None,
        collate_fn=lambda batch: batch,
        num_workers=workers,
        multiprocessing_context="fork",
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # Otherwise the loader would draw from the run's own stream.
        **options,
    )
    return iter(loader)
