"""Symbols stand in for the Python numbers that differ between runs, such as knobs, and record their use."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from torch import Tensor

from raybench.lanes import compat
from raybench.lanes.ir import REAL
from raybench.lanes.run_inputs import InputKey, RunInputs, is_real
from raybench.lanes.trace.formulas import Formulas

TAKE_A_TENSOR_INSTEAD = {
    *("add", "sub", "subtract", "rsub", "mul", "multiply", "pow", "ipow", "rpow", "lerp"),
    *("div", "divide", "rdiv", "truediv", "rtruediv", "true_divide"),
    *("clamp", "clip", "clamp_min", "clamp_max", "lt", "le", "gt", "ge", "eq", "ne"),
    *("where", "fill", "masked_fill", "setitem"),
}


class SymbolRecorder(Protocol):
    """The part of the recorder that a symbol uses."""

    inputs: RunInputs
    formulas: Formulas
    closed: bool

    def refuse(self, what: str) -> NoReturn: ...

    def scalar(self, symbol: Symbol, dtype: torch.dtype) -> Tensor: ...


class Symbol:
    """A symbol behaves as a float. Arithmetic on it is recorded, and any other use of it becomes a guard.

    It is not a subclass of float, since C code such as `math.cos` could then read it without a guard.
    """

    __slots__ = ("formula", "recorder", "tensor", "value")

    def __init__(
        self, recorder: SymbolRecorder, value: float, formula: int = -1, tensor: Tensor | None = None
    ) -> None:
        self.recorder = recorder
        self.value = value
        self.formula = formula
        self.tensor = tensor
        """For a number from `Tensor.item`, which no formula can give."""

    @classmethod
    def of_input(cls, recorder: SymbolRecorder, source: InputKey) -> Symbol:
        return cls(recorder, recorder.inputs[source], recorder.formulas.add("input", source))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    def seen(self) -> float:
        if self.recorder.closed:
            return self.value
        if self.tensor is not None:
            self.recorder.refuse("decides something in Python from a tensor's value")
        return self.recorder.formulas.guard(self.formula, self.value)

    def as_tensor(self, dtype: torch.dtype) -> Tensor:
        return self.recorder.scalar(self, dtype) if self.tensor is None else self.tensor.to(dtype)

    def combine(self, name: str, *operands: Any) -> Any:
        if any(isinstance(operand, Tensor) for operand in operands):
            return Symbol._with_tensors(getattr(operator, name), name, operands, {})
        if not all(isinstance(operand, int | np.integer) or is_real(operand) for operand in operands):
            return getattr(operator, name)(*seen(operands))
        value = getattr(operator, name)(*[_value(operand) for operand in operands])
        symbols = [operand for operand in operands if is_symbol(operand)]
        if not symbols:
            return value
        recorder = symbols[0].recorder
        if any(symbol.tensor is not None for symbol in symbols):
            if not is_real(value):
                recorder.refuse("branches on a tensor's value")
            tensors = [
                operand.as_tensor(torch.float64) if is_symbol(operand) else operand for operand in operands
            ]
            return Symbol(recorder, value, tensor=getattr(operator, name)(*tensors))
        formulas = recorder.formulas
        formula = formulas.add(name, *[_formula(formulas, operand) for operand in operands])
        return Symbol(recorder, value, formula) if is_real(value) else formulas.guard(formula, value)

    def __bool__(self) -> bool:
        return bool(self.combine("ne", self, 0))

    def __getattr__(self, name: str) -> Any:
        if not hasattr(float, name) or name.startswith("__"):
            raise AttributeError(f"'float' object has no attribute {name!r}")
        return getattr(self.seen(), name)

    def __copy__(self) -> Symbol:
        return self

    def __deepcopy__(self, memo: Any) -> Symbol:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return float, (self.seen(),)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.seen(), dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, dict(kwargs or {})
        if name.startswith(compat.FOREACH):
            return _one_by_one(name.removeprefix(compat.FOREACH), args, kwargs)
        name = name.strip("_")
        # These take their factor only as a number, so it goes onto the operand that it multiplies.
        for names, factor in ((("add", "sub"), "alpha"), (("addcmul", "addcdiv"), "value")):
            if name in names and is_symbol(kwargs.get(factor)) and len(args) > 1:
                dtype = torch.result_type(*(0.0 if is_symbol(arg) else arg for arg in args[:2]))
                if dtype not in REAL:
                    return function(*seen(args), **seen(kwargs))
                operand = args[1].to(dtype) if isinstance(args[1], Tensor) else args[1]
                return function(args[0], operand * kwargs.pop(factor), *args[2:], **kwargs)
        if name in TAKE_A_TENSOR_INSTEAD and not kwargs.get("rounding_mode"):
            return cls._with_tensors(function, name, args, kwargs)
        return function(*seen(args), **seen(kwargs))

    @staticmethod
    def _with_tensors(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        everything = [*args, *kwargs.values()]
        tensors = [item for item in everything if isinstance(item, Tensor)]
        if not tensors:
            return function(*seen(args), **seen(kwargs))
        dtype = next((t.dtype for t in tensors if t.is_floating_point()), torch.get_default_dtype())
        is_written = name in ("fill", "masked_fill", "setitem") and not tensors[0].is_floating_point()
        if is_written or dtype not in REAL or not any(map(is_symbol, everything)):
            return function(*seen(args), **seen(kwargs))

        def convert(item: Any) -> Any:
            if is_symbol(item):
                return item.as_tensor(dtype).to(tensors[0].device)
            # Bounds must be both tensors or both numbers.
            if name in ("clamp", "clip") and isinstance(item, int | float):
                return torch.tensor(_value(item), dtype=dtype, device=tensors[0].device)
            return seen(item)

        return function(*map(convert, args), **{key: convert(value) for key, value in kwargs.items()})


def is_symbol(value: Any) -> bool:
    """A symbol that outlived its recording is only a number."""
    return type(value) is Symbol and not value.recorder.closed


def seen(tree: Any) -> Any:
    """Return nested arguments with each symbol guarded and replaced by its value."""
    if type(tree) is Symbol:
        return tree.seen()
    if type(tree) in (list, tuple):
        return type(tree)(map(seen, tree))
    return {key: seen(value) for key, value in tree.items()} if type(tree) is dict else tree


def _value(number: Any) -> Any:
    return number.value if type(number) is Symbol else number


def _formula(formulas: Formulas, number: Any) -> int:
    if is_symbol(number):
        return number.formula
    return formulas.add("constant", _value(number), repr(_value(number)))


def _one_by_one(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if name.startswith("addc") and len(args) == 4:
        args, kwargs = args[:3], {"value": args[3]}

    def pick(items: Any, position: int) -> list[Any]:
        return [item[position] if isinstance(item, list | tuple) else item for item in items]

    return [
        getattr(tensor, name)(*pick(args[1:], k), **dict(zip(kwargs, pick(kwargs.values(), k), strict=True)))
        for k, tensor in enumerate(args[0])
    ]


def _give_operators() -> None:
    def method(name: str, order: int) -> Callable[..., Any]:
        return lambda *operands: operands[0].combine(name, *operands[::order])

    def looking(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda symbol, *args: function(symbol.seen(), *args)

    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
        setattr(Symbol, f"__{name}__", method(name, 1))
        setattr(Symbol, f"__r{name}__", method(name, -1))
    for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs"):
        setattr(Symbol, f"__{name}__", method(name, 1))
    for function in (float, int, hash, repr, str, format, round, divmod, math.floor, math.ceil, math.trunc):
        setattr(Symbol, f"__{function.__name__}__", looking(function))


_give_operators()
