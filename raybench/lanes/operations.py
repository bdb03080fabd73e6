"""What the recorder needs to know about each of torch's operations."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raybench.lanes.rules import RULES


class Kind(Enum):
    VIEW = auto()
    """Only renames memory, which shows in the addresses and strides of later operations."""
    COMPOSITE = auto()
    """Made of other operations. It arrives whole only where autograd is off, as in inference mode."""
    BLANK = auto()
    SHAPED_LIKE = auto()
    """Reads nothing of its input but the shape."""
    FOREIGN = auto()
    COMPUTES = auto()


UNDECLARED_VIEWS = {
    "_unsafe_view",
    "unsafe_split",
    "unsafe_split_with_sizes",
    "set_",
    "resize_",
    "resize_as_",
}
BLANKS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_permuted"}
SHAPED_LIKE = {
    *("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"),
    *("_new_zeros_with_same_feature_meta", "_has_same_storage_numel", "is_same_size"),
}
LISTS = (list, tuple)
UNDECLARED_WRITES = {"running_mean", "running_var"}


class Facts(NamedTuple):
    name: str
    kind: Kind
    writes: tuple[tuple[int, str], ...]
    """The position and name of each argument that it may change."""
    random: bool
    pointwise: bool
    varying_shape: bool

    def written(self, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        if not self.writes:
            return []
        return [*tensors_among(args[k] if k < len(args) else kwargs.get(name) for k, name in self.writes)]


def tensors_among(items: Any) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif type(item) in LISTS:
            yield from tensors_among(item)


def has_mask(facts: Facts, args: Any) -> bool:
    """Indexing with a mask gives a shape that depends on its values."""
    return facts.name == "index.Tensor" and any(index.dtype == torch.bool for index in tensors_among(args[1]))


def facts_of(operation: Any) -> Facts:
    packet = operation._schema.name.partition("::")[2]
    writes = tuple(
        (position, argument.name)
        for position, argument in enumerate(operation._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in UNDECLARED_WRITES
    )
    return Facts(
        f"{packet}.{operation._overloadname}",
        _kind(operation, packet),
        writes,
        torch.Tag.nondeterministic_seeded in operation.tags,
        torch.Tag.pointwise in operation.tags,
        torch.Tag.dynamic_output_shape in operation.tags and packet != "index",
    )


def _kind(operation: Any, packet: str) -> Kind:
    if operation.namespace != "aten":
        return Kind.VIEW if operation.namespace in ("profiler", "prim") else Kind.FOREIGN
    if packet not in RULES and torch._C._dispatch_has_kernel_for_dispatch_key(
        operation.name(), torch._C.DispatchKey.CompositeImplicitAutograd
    ):
        return Kind.COMPOSITE
    if operation.is_view or torch.Tag.inplace_view in operation.tags or packet in UNDECLARED_VIEWS:
        return Kind.VIEW
    return Kind.BLANK if packet in BLANKS else Kind.SHAPED_LIKE if packet in SHAPED_LIKE else Kind.COMPUTES
