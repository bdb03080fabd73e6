"""A notebook's objects as bytes, which are the same whenever the objects are. Never used for the lake."""

import io
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


def dump(value: Any, is_written_out: Callable[[Any], bool]) -> tuple[bytes, list[Any]]:
    """The bytes, and the classes and functions that they refer to by position, since no module holds them."""
    referred: dict[int, tuple[int, Any]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            return referred.setdefault(id(item), (len(referred), item))[0] if is_written_out(item) else None

        def reducer_override(self, item: Any) -> Any:
            # torch names a tensor's storage by its address, which differs in each process.
            torch = sys.modules.get("torch")
            if torch and type(item) in (torch.Tensor, torch.nn.Parameter) and item.layout == torch.strided:
                flat = item.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
                facts = (
                    item.dtype,
                    tuple(item.shape),
                    item.requires_grad,
                    isinstance(item, torch.nn.Parameter),
                )
                return _tensor, (flat.view(torch.uint8).numpy().tobytes(), *facts)
            return NotImplemented

    content = io.BytesIO()
    Pickler(content, protocol=5).dump(value)
    return content.getvalue(), [item for _, item in referred.values()]


def load(content: bytes | str, referred: Sequence[Any], beside: str = "") -> Any:
    """`content` is the bytes, or the name of their file in the folder of the file `beside`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> Any:
            return referred[position]

    data = Path(beside).with_name(content).read_bytes() if isinstance(content, str) else content
    return Unpickler(io.BytesIO(data)).load()


def _tensor(data: bytes, dtype: Any, shape: tuple[int, ...], requires_grad: bool, is_parameter: bool) -> Any:
    import torch

    flat = torch.frombuffer(bytearray(data), dtype=dtype).clone() if data else torch.empty(0, dtype=dtype)
    tensor = flat.reshape(shape)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
