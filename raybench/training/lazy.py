"""Gives lazy modules, such as `nn.LazyLinear`, their weights before anything reads them."""

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from raybench.plugins.data import Split
from raybench.plugins.streamed import StreamedSplit
from raybench.plugins.track import Track


def materialise(model: nn.Module, track: Track, train: Split, val: Split) -> None:
    """Make one forward pass if the model has lazy weights. It leaves batch statistics as they were."""
    if not any(map(is_lazy, (*model.parameters(), *model.buffers()))):
        return
    # A stream cannot be read without being used up.
    split = val if isinstance(train, StreamedSplit) else train
    modes = [(module, module.training) for module in model.modules()]
    with torch.no_grad():
        track.forward(model.eval(), split[: track.micro_batch_size or track.batch_size].x)
    for module, training in modes:
        module.training = training
    for name, weight in model.named_parameters():
        if is_lazy(weight):
            raise ValueError(f"{name} is an uninitialized parameter, which the forward pass does not reach")
