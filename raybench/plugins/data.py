"""Batches and the splits they are drawn from."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate


class Batch(NamedTuple):
    """Inputs and targets (tensors, or any nesting of them), and their positions in the split."""

    x: Any
    y: Any
    index: Tensor  # type: ignore[assignment]


class Data(NamedTuple):
    """A track's three splits. Each is an `(x, y)` pair of tensors, or a `Dataset` of `(x, y)` examples."""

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


class Split:
    """Examples by position: `len(split)`, and `split[indices]` for a batch, which is always a copy."""

    def __init__(self, source: Any, device: torch.device, dtype: torch.dtype | None = None) -> None:
        self.device = device
        self.fetched = 0
        """How many examples have been read, which is how extra data shows in an idea's cost."""
        self._dtype = dtype
        self._dataset: Any = source if isinstance(source, Dataset) else None
        self.tensors: tuple[Any, Any] | None = None
        """The whole split on the device, or None for a `Dataset`."""
        if self._dataset is not None:
            self._size = len(source)
            return
        if not isinstance(source, tuple | list) or len(source) != 2:
            raise TypeError("a split must be an (x, y) pair of tensors or a torch Dataset")
        self.tensors = (self._place(source[0]), self._place(source[1]))
        sizes = {len(tensor) for tensor in tensors_in(self.tensors)}
        if len(sizes) != 1 or not all(map(tensors_in, self.tensors)):
            raise ValueError(
                f"x and y must be torch tensors of one length, but the lengths are {sorted(sizes)}"
            )
        self._size = sizes.pop()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, indices: Any) -> Batch:
        if isinstance(indices, slice):
            indices = torch.arange(*indices.indices(self._size))
        index = torch.atleast_1d(torch.as_tensor(indices, device=self.device))
        if index.dtype == torch.bool:
            index = index.nonzero().flatten()
        self.fetched += len(index)
        if self.tensors is None:
            x, y = self._place(default_collate([self._dataset[i] for i in index.tolist()]))
        else:
            x, y = map_tensors(lambda tensor: tensor[index], self.tensors)
        return Batch(x, y, index)

    def _place(self, tree: Any) -> Any:
        return map_tensors(
            lambda tensor: tensor.to(self.device, self._dtype if tensor.is_floating_point() else None), tree
        )
