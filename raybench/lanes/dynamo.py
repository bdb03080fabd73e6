"""Keeping `torch.optim` from importing torch's compiler, which takes two seconds, only to switch it off."""

import importlib
import sys
from types import ModuleType
from typing import Any

import torch

NAME = "torch._dynamo"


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


def defer_import() -> None:
    if NAME not in sys.modules:
        sys.modules[NAME] = vars(torch)["_dynamo"] = _StandIn(NAME)
