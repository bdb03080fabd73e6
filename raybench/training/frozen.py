"""Tells which of a model's weights were never trained, so that they can be left out of a saved one."""

import zlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

Checksum = tuple[torch.Size, torch.dtype, int]


def checksum(tensor: Any) -> Checksum | None:
    """Return a tensor's shape, its type and the CRC-32 of its values, or None if it is no plain tensor."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return None
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return None
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().reshape(-1))
    return tensor.shape, tensor.dtype, zlib.crc32(flat.view(torch.uint8).numpy().data)


def weight_checksums(model: nn.Module) -> set[Checksum]:
    """Return the checksums of a model's weights."""
    return {found for weight in model.parameters() if (found := checksum(weight))}


def frozen_weights(model: nn.Module, initial: Collection[Checksum]) -> dict[str, Checksum]:
    """Return the checksums, by name, of the weights that take no gradient and have an `initial` value."""
    named = model.named_parameters(remove_duplicate=False)
    frozen = {name: checksum(weight) for name, weight in named if not weight.requires_grad}
    return {name: found for name, found in frozen.items() if found and found in initial}


def kept_state(state: Mapping[str, Any], frozen: Mapping[str, Checksum]) -> dict[str, Any]:
    """Return a `state_dict` without those of the frozen weights that still have the same values."""
    return {k: value for k, value in state.items() if k not in frozen or checksum(value) != frozen[k]}
