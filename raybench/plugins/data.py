"""Batches and the splits they are drawn from."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, tee
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from raybench.errors import InputError
from raybench.plugins.loaders import called_ahead
from raybench.plugins.streams import own_stream, reseeded, stream_seed

TARGET_KEYS = ("y", "label", "labels", "target", "targets")
CPU = torch.device("cpu")


class Batch(NamedTuple):
    """Inputs and targets (tensors, or any nesting of them), and their positions in the split."""

    x: Any
    y: Any
    index: Tensor  # type: ignore[assignment]


class Data(NamedTuple):
    """A track's three splits. Each is an `(x, y)` pair or a dict of tensors, or a `Dataset` of examples.

    The training split may also be an `IterableDataset`.
    """

    train: Any
    val: Any
    test: Any


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `function` to each tensor in a nesting of tuples, lists and dicts."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, Mapping):
        return {key: map_tensors(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_tensors(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return tree


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, tree)
    return found


def collate(examples: Sequence[Any]) -> tuple[Any, Any]:
    """Stack examples, each a tuple that ends in its target or a dict that holds it, into `x` and `y`."""
    return inputs_and_targets(default_collate([_fields(example, _as_tensor) for example in examples]))


def inputs_and_targets(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        keys = [key for key in TARGET_KEYS if key in batch]
        if len(keys) != 1:
            raise InputError(
                f"The track's examples have the keys {', '.join(map(str, batch))}: which is the target?",
                f"Call just one of them {' or '.join(TARGET_KEYS)}, or write `collate(self, examples)`.",
            )
        x = {key: value for key, value in batch.items() if key != keys[0]}
        return (x["x"] if list(x) == ["x"] else x), batch[keys[0]]
    if isinstance(batch, tuple | list) and len(batch) > 1:
        return (batch[0] if len(batch) == 2 else tuple(batch[:-1])), batch[-1]
    raise InputError(
        f"The track gives a lone {type(batch).__name__}, where inputs and a target are needed.",
        "Give (x, y), or a dict with a `label`. A task with no target can give (x, x).",
    )


def _fields(example: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(example, Mapping):
        return {key: convert(value) for key, value in example.items()}
    if isinstance(example, tuple | list):
        return getattr(type(example), "_make", tuple)(map(convert, example))
    return example


def _as_tensor(value: Any) -> Any:
    """torch's own collation would turn a list of token ids on its side, and a float into a float64."""
    if isinstance(value, Mapping | tuple):
        return _fields(value, _as_tensor)
    innermost = value
    while isinstance(innermost, list) and innermost:
        innermost = innermost[0]
    if isinstance(innermost, int | float | np.number | np.bool_) or isinstance(value, np.ndarray):
        array = np.array(value)
        if array.dtype.kind in "fiub":
            tensor = torch.from_numpy(array)
            return tensor.to(torch.get_default_dtype()) if tensor.dtype == torch.float64 else tensor
    return value


def _unwrapped(source: Any) -> Any:
    """The tensors of a `TensorDataset` or of a part of one, which are quicker to read and can use lanes."""
    if type(source) is TensorDataset:
        return source.tensors
    if type(source) is Subset and (tensors := _unwrapped(source.dataset)) is not source.dataset:
        return tuple(tensor[torch.as_tensor(source.indices, dtype=torch.long)] for tensor in tensors)
    return source


def _is_dataset(source: Any) -> bool:
    if isinstance(source, IterableDataset) or not hasattr(source, "__getitem__"):
        raise InputError(
            f"A split is a {type(source).__name__}, whose examples cannot be fetched by position.",
            "Give tensors, or a Dataset with __len__ and __getitem__. For a DataLoader, give its `dataset`. "
            "Only `train` may be an IterableDataset: hold out part of one with list(islice(stream, 1000)).",
        )
    if isinstance(source, list):
        return len(source) != 2
    return not isinstance(source, tuple | Mapping | Tensor | np.ndarray)


class Split:
    """Examples by position: `len(split)`, and `split[indices]` for a batch, which is always a copy.

    A `Dataset` is read under a random stream that follows from `seed` and the positions. So both arms get the
    same augmentations of a batch, whatever else they draw.
    """

    def __init__(
        self,
        source: Any,
        device: torch.device,
        dtype: torch.dtype | None = None,
        own_collate: Callable[[list[Any]], Any] | None = None,
        seed: int = 0,
        workers: int = 0,
    ) -> None:
        self.device = device
        self.workers = workers
        """The processes with which `batches` reads a `Dataset`."""
        self.fetched = 0
        """How many examples have been read, which is how extra data shows in an idea's cost."""
        self._dtype = dtype
        self._seed = seed
        self._reads: Counter[int] | None = None
        self._generators: Sequence[Any] = ()
        """Those of the dataset's own that are seeded for each batch, as the global ones are."""
        source = source if own_collate else _unwrapped(source)
        self._dataset: Any = source if _is_dataset(source) else None
        self._collate = own_collate or collate
        self.uncounted_tensors: tuple[Any, Any] | None = None
        """The same as `tensors`, for raybench's own use."""
        if self._dataset is not None:
            self._size = len(source)
            return
        x, y = inputs_and_targets(_fields(source, _as_tensor))
        self.uncounted_tensors = (self._place(x), self._place(y))
        sizes = {len(tensor) for tensor in tensors_in(self.uncounted_tensors)}
        if len(sizes) != 1 or not all(map(tensors_in, self.uncounted_tensors)):
            raise ValueError(
                f"x and y must be torch tensors of one length, but the lengths are {sorted(sizes)}"
            )
        self._size = sizes.pop()

    @property
    def tensors(self) -> tuple[Any, Any] | None:
        """The whole split on the device, or None for a `Dataset`. Taking it reads every example."""
        self.fetched += self._size if self.uncounted_tensors else 0
        return self.uncounted_tensors

    @tensors.setter
    def tensors(self, tensors: tuple[Any, Any] | None) -> None:
        self.uncounted_tensors = tensors

    @property
    def _reads_in_workers(self) -> bool:
        """Whether `batches` is served by other processes, each with its own copy of the dataset."""
        return self.workers > 0 and self._dataset is not None

    def for_run(self) -> "Split":
        """Return a run's own view, which counts from zero and augments a batch anew each time it is read."""
        view = copy.copy(self)
        view.fetched, view._reads = 0, Counter()
        return view

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, indices: Any) -> Batch:
        index = self._index(indices)
        self.fetched += len(index)
        if self.uncounted_tensors is not None:
            x, y = map_tensors(lambda tensor: tensor[index], self.uncounted_tensors)
            return Batch(x, y, index)
        positions = index.tolist()
        return self._batch(self._collated(positions, self._seed_of(positions), self.device), index)

    def batches(self, selections: Iterable[Any]) -> Iterator[Batch]:
        """Yield `split[indices]` for each of `selections`. Loader workers take them a few batches ahead."""
        if not self._reads_in_workers:
            for indices in selections:
                yield self[indices]
            return
        waiting = map(self._index, selections)
        opening = list(islice(waiting, 2))
        if len(opening) < 2:
            yield from [self[index] for index in opening]
            return
        lists = ((index, index.tolist()) for index in chain(opening[1:], waiting))
        asked, given = tee((index, rows, self._seed_of(rows, counts=False)) for index, rows in lists)
        calls = ((rows, seed, CPU) for _, rows, seed in asked)
        ahead = called_ahead(self._collated, calls, self.workers, self.device)
        # This process reads the first batch while the workers start, so it also sees which files are read.
        yield self[opening[0]]
        for collated, (index, rows, expected) in zip(ahead, given, strict=True):
            self.fetched += len(index)
            # The same rows may have been read since they were asked for, and then get new augmentations.
            if (seed := self._seed_of(rows)) != expected:
                collated = self._collated(rows, seed, self.device)
            yield self._batch(collated, index)

    def _earlier_reads(self, index: Tensor) -> Iterator[Batch]:
        """Yield these rows again as each read so far gave them, the latest first, and count nothing."""
        seed = stream_seed(self._seed, str(positions := index.tolist()))
        reads = range(self._reads[seed], 0, -1) if self._reads else ()
        for earlier in [stream_seed(seed, str(read)) for read in reads] or [seed]:
            yield self._batch(self._collated(positions, earlier, self.device), index)

    def _index(self, indices: Any) -> Tensor:
        if isinstance(indices, slice):
            indices = torch.arange(*indices.indices(self._size))
        index = torch.atleast_1d(torch.as_tensor(indices, device=self.device))
        return index.nonzero().flatten() if index.dtype == torch.bool else index

    def _seed_of(self, positions: list[int], *, counts: bool = True) -> int:
        """Return the seed of the next read of these positions. Unless it `counts`, it is only foreseen."""
        seed = stream_seed(self._seed, str(positions))
        if self._reads is None:
            return seed
        reads = self._reads[seed] + 1
        if counts:
            self._reads[seed] = reads
        return stream_seed(seed, str(reads))

    def _collated(self, positions: list[int], seed: int, device: torch.device) -> Any:
        with own_stream(seed, device), reseeded(self._generators, seed):
            return self._collate(self._examples(positions))

    def _batch(self, collated: Any, index: Tensor) -> Batch:
        x, y = map(self._place, inputs_and_targets(collated))
        return Batch(x, y, index)

    def _examples(self, positions: list[int]) -> list[Any]:
        """With one read for the whole batch, where the dataset offers that."""
        at_once = getattr(self._dataset, "__getitems__", None)
        return at_once(positions) if at_once else [self._dataset[i] for i in positions]

    def _place(self, tree: Any) -> Any:
        def placed(tensor: Tensor) -> Tensor:
            dtype = self._dtype if tensor.is_floating_point() else None
            return tensor.to(self.device, dtype, non_blocking=self.device.type == "cuda" and self.workers > 0)

        return map_tensors(placed, tree)
