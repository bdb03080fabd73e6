"""The private names of torch that the reference loop uses.

Some let it count a run's work. The others keep torch from importing its compiler, which takes two seconds;
there, versions of torch that were not tested get the public behaviour.
"""

import importlib
import sys
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

DYNAMO = "torch._dynamo"
COMPILER = (DYNAMO, "torch._inductor")
TESTED = (2, 8) <= tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 16)

FUSED_ATTENTION = tuple(
    f"_scaled_dot_product_{kind}"
    for kind in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
)
CUDNN_RECURRENCE, DISTANCES = "_cudnn_rnn", ("_cdist_forward", "_euclidean_dist")
SOLVE, EIGH, SVD = "_linalg_solve_ex", "_linalg_eigh", "_linalg_svd"
"""The names of operations. If torch renames one, its arithmetic is not counted, on either arm."""


class DispatchMode(TorchDispatchMode):
    """A context manager whose `__torch_dispatch__` method is called for every tensor operation."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch imports its compiler only to switch it off.
        return False


class ObservingMode(DispatchMode):
    """A dispatch mode that only looks on, so that `torch.compile` works under it as it does without."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def before_each_backward(notify: Callable[[], None]) -> None:
    """Call `notify` before every backward pass, whether of `backward`, `autograd.grad` or `torch.func`."""
    if run_backward := vars(torch.autograd).get("_engine_run_backward"):

        @wraps(run_backward)
        def notifying(*args: Any, **kwargs: Any) -> Any:
            notify()
            return run_backward(*args, **kwargs)

        vars(torch.autograd)["_engine_run_backward"] = notifying


def in_compiler() -> bool:
    """Return whether `torch.compile` is at work, in any of its stages."""
    return torch._guards.CompileContext.try_get() is not None


def in_function_transform() -> bool:
    """Return whether this code runs under `vmap`, `grad` or another transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def writes_to(tensor: torch.Tensor) -> int:
    """Return how often a tensor has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def can_backpropagate(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's graph is whole, so that no backward pass has freed any of it."""
    waiting, seen = [tensor.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        try:
            for name in (name for name in dir(node) if name.startswith(("_saved_", "saved_tensors"))):
                getattr(node, name)
        except RuntimeError:
            return False
        waiting += [parent for parent, _ in node.next_functions]
    return True


class _StandIn(ModuleType):
    """Has the two functions that matter only while compiling. Any other use loads the real module."""

    @staticmethod
    def graph_break(msg: str = "") -> None:
        pass

    @staticmethod
    def disable(function: Any = None, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__") == "torch._compile":
            return function
        return _real().disable(function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # Tools that walk over all modules ask for names such as `__file__`.
        if name.startswith("__") and name not in ("__path__", "__all__"):
            raise AttributeError(name)
        return getattr(_real(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_real(), name, value)


def _real() -> ModuleType:
    if isinstance(sys.modules.get(DYNAMO), _StandIn):
        del sys.modules[DYNAMO], vars(torch)["_dynamo"]
    return importlib.import_module(DYNAMO)


def defer_dynamo_import() -> None:
    """Keep `torch.optim` from importing the compiler only to switch it off. Call this before it is used."""
    if TESTED and DYNAMO not in sys.modules:
        sys.modules[DYNAMO] = vars(torch)["_dynamo"] = _StandIn(DYNAMO)


def use_deterministic_algorithms(mode: bool, *, warn_only: bool) -> None:
    """Do what the public function of this name does, without importing the compiler."""
    if TESTED:
        torch._C._set_deterministic_algorithms(mode, warn_only=warn_only)
    else:
        torch.use_deterministic_algorithms(mode, warn_only=warn_only)
