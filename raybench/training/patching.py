"""Noticing what a plug-in has replaced in torch or in raybench. That also changes how its runs are scored."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from raybench.plugins.source import is_local

MODULES = (
    "torch",
    "torch.autograd",
    "torch.nn",
    "torch.nn.functional",
    "torch.nn.init",
    "torch.nn.utils",
    "torch.optim",
    "numpy.random",
    "raybench.plugins.data",
    "raybench.plugins.intervention",
    "raybench.plugins.track",
    "raybench.training.reference",
    "raybench.training.scoring",
)


def _matmul_precision() -> str:
    # Torch 2.8 has only the older function, and later versions raise from it once the newer setting is used.
    return getattr(torch.backends.cuda.matmul, "fp32_precision", None) or torch.get_float32_matmul_precision()


def _convolution_precision() -> str | bool:
    cudnn = torch.backends.cudnn
    return cudnn.conv.fp32_precision if hasattr(cudnn, "conv") else cudnn.allow_tf32


SETTINGS: dict[str, Callable[[], Any]] = {
    "torch's default dtype": torch.get_default_dtype,
    "torch's number of threads": torch.get_num_threads,
    "torch's precision of matrix products": _matmul_precision,
    "torch's precision of convolutions": _convolution_precision,
    "the hooks of all modules": lambda: [
        len(hooks) for name, hooks in vars(torch.nn.modules.module).items() if _is_hooks(name, hooks)
    ],
}


class Patches:
    """Make one before the plug-ins are loaded."""

    def __init__(self) -> None:
        owners: dict[Any, str] = {sys.modules[name]: name for name in MODULES if name in sys.modules}
        for module, prefix in list(owners.items()):
            for name, value in vars(module).items():
                if issubclass(type(value), type) and (module is not torch or name == "Tensor"):
                    owners.setdefault(value, f"{prefix}.{name}")
        self._before = [(name, owner, dict(vars(owner))) for owner, name in owners.items()]
        self._settings = {name: read() for name, read in SETTINGS.items()}

    def found(self) -> tuple[str, ...]:
        replaced = [
            f"{prefix}.{name}"
            for prefix, owner, before in self._before
            for name, value in vars(owner).items()
            if value is not before.get(name) and self._is_a_patch(value, replaces=name in before)
        ]
        replaced = [name for name in replaced if name != "torch.Storage"]  # it follows the default dtype
        return (*replaced, *(name for name, read in SETTINGS.items() if read() != self._settings[name]))

    def _is_a_patch(self, value: Any, *, replaces: bool) -> bool:
        """Torch wraps some of its own functions on first use, which is not the plug-in's doing."""
        code = getattr(getattr(value, "__func__", value), "__code__", None)
        if code is None:
            return replaces and callable(value)
        return is_local(Path(code.co_filename)) or (
            replaces and any(value is other for *_, before in self._before for other in before.values())
        )


def _is_hooks(name: str, value: Any) -> bool:
    return name.startswith("_global_") and isinstance(value, dict)
