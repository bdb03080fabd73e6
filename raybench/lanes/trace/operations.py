"""This module classifies torch's operations for the recorder."""

from collections.abc import Callable, Container, Iterator
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raybench.lanes import compat
from raybench.training.arithmetic import FORMULAS, Formula


class OperationKind(Enum):
    """The ways in which the recorder treats an operation. Only one that `COMPUTES` is written down."""

    VIEW = auto()
    """Only renames memory, which shows in the addresses and strides of later operations."""
    COMPOSITE = auto()
    """Made of other operations. It arrives whole only where autograd is off, as in inference mode."""
    BLANK = auto()
    SHAPED_LIKE = auto()
    """Reads nothing of its input but the shape."""
    FOREIGN = auto()
    COMPUTES = auto()


BLANKS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_permuted"}
SHAPED_LIKE = {
    *("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"),
    *compat.SHAPE_QUERIES,
}
LISTS = (list, tuple)
INDEX = "index.Tensor"


class OperationFacts(NamedTuple):
    """What the recorder needs to know about one overload of an operation, read from its schema and tags."""

    name: str
    function: Callable[..., Any]
    kind: OperationKind
    writes: tuple[tuple[int, str], ...]
    """The position and name of each argument that it may change."""
    random: bool
    pointwise: bool
    varying_shape: bool
    flops: Formula | None

    def written(self, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        return [*tensors_among(args[k] if k < len(args) else kwargs.get(name) for k, name in self.writes)]


def tensors_among(items: Any) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif type(item) in LISTS:
            yield from tensors_among(item)


def has_mask(args: Any) -> bool:
    """Indexing with a mask gives a shape that depends on its values."""
    return any(index.dtype == torch.bool for index in tensors_among(args[1]))


def facts_of(operation: Any, has_rule: Container[str]) -> OperationFacts:
    """Describe an operation. One whose name is in `has_rule` is recorded whole, even if it is composite."""
    return _facts(operation, compat.names_of(operation)[0] in has_rule)


@cache
def _facts(operation: Any, whole: bool) -> OperationFacts:
    packet, overload = compat.names_of(operation)
    writes = tuple(
        (position, argument.name)
        for position, argument in enumerate(compat.arguments_of(operation))
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in compat.UNDECLARED_WRITES
    )
    return OperationFacts(
        f"{packet}.{overload}",
        compat.function_of(operation),
        _kind(operation, packet, whole),
        writes,
        torch.Tag.nondeterministic_seeded in operation.tags,
        torch.Tag.pointwise in operation.tags,
        torch.Tag.dynamic_output_shape in operation.tags and packet != "index",
        FORMULAS.get(packet),
    )


def _kind(operation: Any, packet: str, whole: bool) -> OperationKind:
    if operation.namespace != "aten":
        return OperationKind.VIEW if operation.namespace in ("profiler", "prim") else OperationKind.FOREIGN
    if not whole and compat.is_composite(operation):
        return OperationKind.COMPOSITE
    if operation.is_view or torch.Tag.inplace_view in operation.tags or packet in compat.UNDECLARED_VIEWS:
        return OperationKind.VIEW
    if packet in BLANKS:
        return OperationKind.BLANK
    return OperationKind.SHAPED_LIKE if packet in SHAPED_LIKE else OperationKind.COMPUTES
