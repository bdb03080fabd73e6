"""These patches are applied to torch while a run is recorded, and undone afterwards.

Most of them cover ways of reading a tensor that bypass the dispatcher, and so the recorder. The others
replace fused or slow code by a form that is quicker to record and to replay.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ContextDecorator, ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from raybench.lanes import compat
from raybench.lanes.compat import paused
from raybench.lanes.trace.backward import RepeatingEngine
from raybench.lanes.trace.cells import PLAIN_CELLS
from raybench.lanes.trace.operations import LISTS
from raybench.lanes.trace.recorder import Recorder
from raybench.lanes.trace.symbols import Symbol, is_symbol, seen

WAYS_OUT = ("tolist", "numpy", "__dlpack__", "__reduce_ex__", "apply_", "map_", "map2_")
CONVERSIONS = ("__float__", "__int__", "__index__", "__bool__", "__complex__")


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, swapped)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is swapped:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextmanager
def patched(recorder: Recorder) -> Iterator[None]:
    adam, clipping = sys.modules[compat.ADAM_MODULE], sys.modules[compat.CLIPPING_MODULE]
    swaps = [
        *((Tensor, name, _only_for_constants(recorder, name)) for name in WAYS_OUT),
        *((Tensor, name, _never_unseen(recorder, name)) for name in CONVERSIONS),
        (Tensor, "item", _item(recorder)),
        *RepeatingEngine(recorder).patches(),
        *((torch, name, _taking_symbols(getattr(torch, name))) for name in ("tensor", "as_tensor")),
        (torch, "initial_seed", lambda: recorder.refuse("reads the seed: draw from run.generator instead")),
        (functional, "one_hot", _one_hot(functional.one_hot)),
        (torch.autograd.profiler, "record_function", _Unprofiled),
        (adam, "adam", _adam(recorder, adam.adam)),
        # It calls `float` on the threshold, which would cost a recording for each value of that knob.
        (clipping, "float", lambda number: number if is_symbol(number) else float(number)),
    ]
    if not compat.numbers_can_override():
        # These go first, so that `torch.tensor` and the like end up with their own patches.
        swaps = [*compat.wrapped_functions_of_numbers(_overridden_by_symbols), *swaps]
    with ExitStack() as stack:
        for swap in swaps:
            stack.enter_context(swapped(*swap))
        # Fused attention and recurrence are opaque. Their plain forms are made of operations with rules.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(compat.plain_operations(PLAIN_CELLS, recorder.device))
        yield


class _Unprofiled(nullcontext[None], ContextDecorator):
    """Optimizers mark each call for the profiler, and each mark would go through the recorder."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()


def _only_for_constants(recorder: Recorder, name: str) -> Callable[..., Any]:
    original = getattr(Tensor, name)

    def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if recorder.is_live(tensor):
            recorder.refuse("takes a tensor's values out of torch")
        return original(tensor, *args, **kwargs)

    return method


def _item(recorder: Recorder) -> Callable[[Tensor], Any]:
    original = Tensor.item

    def item(tensor: Tensor) -> Any:
        if not (tensor.is_floating_point() and recorder.is_live(tensor)):
            return original(tensor)
        recorder.reading_values()  # Python's arithmetic on it may raise.
        with paused():
            value = original(tensor)
        return Symbol(recorder, value, tensor=tensor.detach().reshape(()).to(torch.float64, copy=True))

    return item


def _never_unseen(recorder: Recorder, name: str) -> Callable[[Tensor], Any]:
    """Where torch builds a tensor from a list, it converts the items with the recorder switched off."""
    original = getattr(Tensor, name)

    def convert(tensor: Tensor) -> Any:
        before = len(recorder.operations)
        value = original(tensor)
        if len(recorder.operations) == before and recorder.is_live(tensor):
            recorder.refuse("makes a tensor from a list of tensors: use torch.stack")
        return value

    return convert


def _taking_symbols(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def make(data: Any, *args: Any, **kwargs: Any) -> Tensor:
        dtype = kwargs.get("dtype") or torch.get_default_dtype()
        items = data if type(data) in (list, tuple) else [data]
        if args or not (items and all(map(is_symbol, items)) and dtype.is_floating_point):
            return original(seen(data), *args, **kwargs)
        tensor = torch.stack([item.as_tensor(torch.float64) for item in items])
        tensor = (tensor if items is data else tensor[0]).to(kwargs.get("device") or "cpu", dtype, copy=True)
        return tensor.requires_grad_(kwargs.get("requires_grad", False))

    return make


def _overridden_by_symbols(original: Callable[..., Any]) -> Callable[..., Any]:
    """Hand a call that has a symbol among its arguments to the symbol, as newer versions of torch do."""

    def has_symbol(items: Iterable[Any]) -> bool:
        return any(type(item) is Symbol or (type(item) in LISTS and has_symbol(item)) for item in items)

    @wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        if has_symbol(args) or has_symbol(kwargs.values()):
            return Symbol.__torch_function__(original, (Symbol,), args, kwargs)
        return original(*args, **kwargs)

    return function


def _one_hot(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Torch's own reads the smallest and largest class into C++, which would be a guard that runs fail."""

    def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
        if num_classes < 1 or tensor.dtype != torch.int64:
            return original(tensor, num_classes)
        return tensor.new_zeros((*tensor.shape, num_classes)).scatter_(-1, tensor.unsqueeze(-1), 1)

    return one_hot


def _adam(recorder: Recorder, original: Callable[..., None]) -> Callable[..., None]:
    """Record Adam's update as one operation. It would otherwise be most of a step's recording."""

    def adam(*lists: list[Tensor], **settings: Any) -> None:
        weights, gradients, means, squares, _, counts = lists
        lr, decay, beta1, beta2, eps = numbers = [
            settings[name] for name in ("lr", "weight_decay", "beta1", "beta2", "eps")
        ]
        tensors = [*weights, *gradients, *means, *squares]
        unusual = ("amsgrad", "maximize", "capturable", "differentiable", "fused", "has_complex")
        if (
            any(settings[name] for name in unusual)
            or not all(isinstance(n, int | float) and getattr(n, "tensor", None) is None for n in numbers)
            or {tensor.dtype for tensor in tensors} not in ({torch.float32}, {torch.float64})
            or not all(weight.numel() for weight in weights)
            or any(map(recorder.is_live, counts))
        ):
            return original(*lists, **settings)
        with paused():
            steps = {float(compat.unpatched_item(count)) + 1 for count in counts}
        if len(steps) > 1:
            return original(*lists, **settings)
        step, decoupled = steps.pop(), settings["decoupled_weight_decay"]
        factors = [1 - lr * decay if decoupled else decay, 1 - beta1, 1 - beta2]
        correction = (1 - beta2**step) ** 0.5
        factors += [eps * correction, lr * (-correction / (1 - beta1**step))]
        # Once the run's values no longer matter, the update is only written down.
        skips = recorder.has_repeated and all(map(recorder.is_live, weights))
        with paused():
            for tensor in (*weights, *means, *squares):
                recorder.make_live(tensor)
            groups = list(zip(weights, gradients, means, squares, strict=True))
            numbers = [factor if is_symbol(factor) else float(factor) for factor in factors]
            recorder.note("adam", tensors=groups, numbers=numbers, decoupled=decoupled)
            if skips:
                return compat.add_to_each(counts, 1)
            plain = {name: v.value if type(v) is Symbol else v for name, v in settings.items()}
            if all(tensor.is_cpu and tensor.is_contiguous() for tensor in tensors):
                plain.update(fused=True, foreach=False)
            return original(*lists, **plain)

    return adam
