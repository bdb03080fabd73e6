"""Counts the floating-point operations of matrix products, convolutions, attention and factorisations.

A multiply-add counts as two. Elementwise operations are left out, as is usual.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from raybench.training import torch_compat
from raybench.training.work import Work

Formula = Callable[[Sequence[Any], Any], int]
"""Gives the count from an operation's arguments and its result."""


def _product(left: int) -> Formula:
    return lambda args, result: 2 * result.numel() * args[left].shape[-1]


def _convolution(x: Tensor, weight: Tensor, output: Tensor, transposed: bool) -> int:
    return 2 * (x if transposed else output).numel() * math.prod(weight.shape[1:])


def _attention(first: int, products: float) -> Formula:
    return lambda args, _: int(2 * products * args[first].numel() * args[first + 1].shape[-2])


def _recurrence(weights: Callable[[Sequence[Any]], Sequence[Tensor]], passes: int) -> Formula:
    def count(args: Sequence[Any], _: Any) -> int:
        matrices = sum(weight.numel() for weight in weights(args) if weight.ndim == 2)
        return 2 * passes * math.prod(args[0].shape[:-1]) * matrices

    return count


def _factorisation(factor: float) -> Formula:
    """The textbook count for an m × n matrix is about a constant times m·n·min(m, n)."""
    return lambda args, _: int(factor * args[0].numel() * min(args[0].shape[-2:]))


FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), _product(0)),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_", "addmv", "addmv_"), _product(1)),
    "convolution": lambda args, result: _convolution(args[0], args[1], result, args[6]),
    "convolution_backward": lambda args, _: (
        sum(args[10][:2]) * _convolution(args[1], args[2], args[0], args[7])
    ),
    **{name: _attention(0, 2) for name in torch_compat.FUSED_ATTENTION},
    **{f"{name}_backward": _attention(1, 4) for name in torch_compat.FUSED_ATTENTION},
    "mkldnn_rnn_layer": _recurrence(lambda args: args[1:3], 1),
    "mkldnn_rnn_layer_backward": _recurrence(lambda args: args[1:3], 2),
    torch_compat.CUDNN_RECURRENCE: _recurrence(lambda args: args[1], 1),
    f"{torch_compat.CUDNN_RECURRENCE}_backward": _recurrence(lambda args: args[1], 2),
    **dict.fromkeys(torch_compat.DISTANCES, _product(0)),
    "linalg_cholesky_ex": _factorisation(1 / 3),
    **dict.fromkeys(("linalg_lu_factor_ex", torch_compat.SOLVE), _factorisation(2 / 3)),
    **dict.fromkeys(("linalg_inv_ex", "linalg_qr"), _factorisation(2)),
    **dict.fromkeys(("linalg_lstsq", "linalg_pinv"), _factorisation(4)),
    torch_compat.EIGH: _factorisation(9),
    **dict.fromkeys((torch_compat.SVD, "linalg_eig"), _factorisation(20)),
}
"""By the name of torch's operation."""


def count(formula: Formula, args: Sequence[Any], result: Any) -> None:
    """Add one operation to the current run's arithmetic."""
    if Work.current:
        Work.current.flops += formula(args, result)


class ArithmeticCounter(torch_compat.ObservingMode):
    """A context manager that counts the arithmetic of the current run. It costs microseconds an operation."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and hasattr(operation, "decompose"):
            # Without autograd, a layer arrives whole and not as the products that it is made of.
            with self:
                if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = operation(*args, **kwargs)
        if formula := FORMULAS.get(operation.__name__.partition(".")[0]):
            count(formula, args, result)
        return result
