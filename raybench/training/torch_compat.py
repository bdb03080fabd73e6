"""The private names of torch that the reference loop uses, each only to save time.

Both keep torch from importing its compiler, which takes two seconds. Versions of torch that were not tested
get the public behaviour.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

import torch

NAME = "torch._dynamo"
TESTED = (2, 8) <= tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 16)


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
    if isinstance(sys.modules.get(NAME), _StandIn):
        del sys.modules[NAME], vars(torch)["_dynamo"]
    return importlib.import_module(NAME)


def defer_dynamo_import() -> None:
    """Keep `torch.optim` from importing the compiler only to switch it off. Call this before it is used."""
    if TESTED and NAME not in sys.modules:
        sys.modules[NAME] = vars(torch)["_dynamo"] = _StandIn(NAME)


def use_deterministic_algorithms(mode: bool, *, warn_only: bool) -> None:
    """Do what the public function of this name does, without importing the compiler."""
    if TESTED:
        torch._C._set_deterministic_algorithms(mode, warn_only=warn_only)
    else:
        torch.use_deterministic_algorithms(mode, warn_only=warn_only)
