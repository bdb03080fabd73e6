"""Every private name of torch that lanes use, so that a new torch needs changes in this file alone.

The names are looked up when this module is imported. If torch lacks one, the import raises an `ImportError`
that names it, and runs take the reference loop. A name that is still there but behaves differently is left
to the parity check, which refuses lanes whose results differ from the reference loop's.

The rules in `compile/rules/` also name some operations that start with an underscore. They are only keys of
a table: if torch renames such an operation, torch itself replays it, which is slower but right.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, reduce
from itertools import product
from operator import methodcaller
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any, cast

import torch
from torch import Tensor

UNDECLARED_VIEWS = frozenset(
    {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_", "resize_", "resize_as_"}
)
"""Operations that only rename memory, though their schemas do not say so."""
UNDECLARED_WRITES = frozenset({"running_mean", "running_var"})
"""Arguments that batch normalisation changes, though its schema does not say so."""
SHAPE_QUERIES = frozenset({"_new_zeros_with_same_feature_meta", "_has_same_storage_numel", "is_same_size"})
"""Autograd's own operations that read nothing of a tensor but its shape."""
CAST = "_to_copy.default"
FOREACH = "_foreach_"
"""The prefix of the operations that apply another operation to each tensor of a list."""
FUSED_GRU_CELL, FUSED_LSTM_CELL = "_thnn_fused_gru_cell", "_thnn_fused_lstm_cell"
COMMON_VIEWS = (
    *("t", "view", "_unsafe_view", "expand", "unsqueeze", "squeeze.dim", "permute", "transpose.int"),
    *("select.int", "slice.Tensor", "alias", "unsafe_split.Tensor", "as_strided", "narrow", "unbind.int"),
)
"""The most frequent views. They skip the recorder, which would only pass them on."""


def _find(module: str, path: str) -> Any:
    """Return an attribute of one of torch's modules, or raise an `ImportError` that names it."""
    try:
        return reduce(getattr, path.split("."), sys.modules[module])
    except (KeyError, AttributeError):
        raise ImportError(f"lanes need {module}.{path}, which torch {torch.__version__} lacks") from None


paused = _find("torch", "_C._DisableTorchDispatch")
"""A context manager inside which operations do not reach a `DispatchMode`."""
unpatched_item: Callable[[Tensor], Any] = _find("torch", "_C.TensorBase.item")
"""`Tensor.item` as torch defines it, whatever has replaced that method."""

add_to_each: Callable[[list[Tensor], int], None] = _find("torch", "_foreach_add_")

_COMPOSITE = _find("torch", "_C.DispatchKey.CompositeImplicitAutograd")
_has_kernel = _find("torch", "_C._dispatch_has_kernel_for_dispatch_key")
_scoped_library = _find("torch", "library._scoped_library")
_FUSING_BACKENDS = [
    (_find("torch", f"_C._get_{backend}_enabled"), _find("torch", f"_C._set_{backend}_enabled"))
    for backend in ("mkldnn", "cudnn")
]

AUTOGRAD_ENGINE = (torch.autograd.Variable, "_execution_engine")
"""The owner and the name of the object that makes every backward pass."""
GRAD_FN, DATA = (_find("torch", f"_C.TensorBase.{name}") for name in ("grad_fn", "data"))
"""The descriptors of these attributes, whatever has replaced them."""
ACCUMULATE_GRAD = _find("torch", "_C._functions.AccumulateGrad")
BUILT_IN_NODES = frozenset(
    kind for name, kind in vars(_find("torch", "_C._functions")).items() if "Backward" in name
)
"""The types of autograd's nodes that run only torch's own code. `CopySlices` may wrap a user's function."""
next_node_number: Callable[[], int] = _find("torch", "_C._autograd._get_sequence_nr")
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")
"""Autograd numbers the nodes that a thread makes."""

ADAM_MODULE, CLIPPING_MODULE = "torch.optim.adam", "torch.nn.utils.clip_grad"
"""The modules whose globals are swapped while a run is recorded."""

for _module, _path in (
    *(("torch", f"ops.aten.add.Tensor.{name}") for name in ("_op", "_op_dk", "_schema", "_overloadname")),
    ("torch", "Generator._cdata"),
    *(("torch", f"Tensor.{name}") for name in ("_version", "_backward_hooks", "_post_accumulate_grad_hooks")),
    ("torch", "autograd.Variable._execution_engine"),
    (ADAM_MODULE, "adam"),
    (CLIPPING_MODULE, "clip_grad_norm_"),
):
    _find(_module, _path)


def names_of(operation: Any) -> tuple[str, str]:
    """Return an operation's name and its overload's, such as `("add", "Tensor")`."""
    return operation._schema.name.partition("::")[2], operation._overloadname


def arguments_of(operation: Any) -> list[Any]:
    """Return the arguments that an operation's schema declares."""
    return operation._schema.arguments


def function_of(operation: Any) -> Callable[..., Any]:
    """Return the C++ function behind an operation, which is quicker to call than the operation."""
    return operation._op


def is_composite(operation: Any) -> bool:
    """Return whether torch defines an operation in terms of other operations."""
    return _has_kernel(operation.name(), _COMPOSITE)


def call_decomposed(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a composite operation as the operations that it is made of."""
    return operation._op_dk(_COMPOSITE, *args, **kwargs)


def is_same_generator(one: Any, other: Any) -> bool:
    """Return whether two Python objects wrap one generator. The dispatcher makes new wrappers."""
    return one._cdata == other._cdata


def was_written(tensor: Tensor) -> bool:
    """Return whether a tensor has been changed in place since it was made."""
    return tensor._version > 0


def autograd_engine() -> Any:
    """Return the object that makes every backward pass."""
    return getattr(*AUTOGRAD_ENGINE)


def has_hooks(leaf: Any) -> bool:
    """Return whether a hook was registered on a leaf of autograd's graph."""
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


class _Overriding:
    """An object that overrides any function of torch's to which it is passed."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> None:
        pass


def numbers_can_override() -> bool:
    """Return whether torch calls `__torch_function__` of an object passed as a number. 2.8 does not."""
    tensor, number = torch.empty(0), cast(float, _Overriding())
    try:
        torch.add(tensor, tensor, alpha=number)
        torch.dropout(tensor, number, False)
    except TypeError:
        return False
    return True


@cache
def wrapped_functions_of_numbers(wrap: Callable[[Any], Any]) -> list[tuple[Any, str, Any]]:
    """Wrap each C++ function of torch's that may take a float. Return its owner, name and wrapper."""
    names = {
        schema.name.removeprefix("aten::")
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::")
        and any(kind in str(argument.type) for argument in schema.arguments for kind in ("number", "float"))
    }
    wrapped = []
    for owner, name in product((Tensor, torch, torch._VF, torch._C._nn, torch.nn.functional), sorted(names)):
        original = getattr(owner, name, None)
        if isinstance(original, BuiltinFunctionType | MethodDescriptorType) and not name.endswith("__"):
            wrapped.append((owner, name, wrapper := wrap(original)))
            # TorchScript knows torch's functions by their identity.
            if builtin := torch.jit._builtins._find_builtin(original):
                torch.jit._builtins._register_builtin(wrapper, builtin)
    return wrapped


@contextmanager
def plain_operations(replacements: Mapping[str, Callable[..., Any]], device: torch.device) -> Iterator[None]:
    """Switch off oneDNN and cuDNN, replace some fused operations, and let common views skip the recorder."""
    with ExitStack() as stack:
        library = stack.enter_context(_scoped_library("aten", "IMPL"))
        for view in COMMON_VIEWS:
            library.impl(view, torch.library.fallthrough_kernel, "Python")
        for name, function in replacements.items():
            library.impl(name, function, f"Autograd{device.type.upper()}")
        for is_enabled, enable in _FUSING_BACKENDS:
            stack.callback(enable, is_enabled())
            enable(False)
        yield
