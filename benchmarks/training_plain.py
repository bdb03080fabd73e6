"""The peer of every benchmark: one run as a plain PyTorch loop, with nothing measured along the way.

It draws its data, weights and order as raybench does, so both train the very same run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from raybench.builtin_files import builtin_files
from raybench.plugins.loading import load_file
from raybench.plugins.run import epoch_order, stream_seed


@cache
def builtin(kind: Any, name: str) -> Any:
    return load_file(builtin_files(kind)[name])[-1]


@dataclass
class Changes:
    """What an idea changes in the loop. Each function takes the config first."""

    model: Callable[[dict, nn.Module], nn.Module] = lambda config, model: model
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam
    loss: Callable[[dict, nn.Module, Tensor, Tensor, int], Tensor] | None = None
    """Of the model, its output, the targets and the epoch."""
    after_backward: Callable[[dict, nn.Module, Callable[[], None]], Any] | None = None
    constant_rate: bool = False


def plain_run(track_name: str, changes: Changes, config: dict, seed: int, device: str = "cpu") -> float:
    """The test metric."""
    track = builtin("tracks", track_name)()
    torch.manual_seed(stream_seed(seed, "data"))
    (x, y), _, (test_x, test_y) = (
        [t.to(device, torch.get_default_dtype() if t.is_floating_point() else None) for t in split]
        for split in track.data(stream_seed(seed, "data"))
    )
    torch.manual_seed(stream_seed(seed, "init"))
    model = track.model()
    torch.manual_seed(stream_seed(seed, "setup"))
    model = changes.model(config, model).to(device)
    optimizer = changes.optimizer(model.parameters(), lr=config["lr"], weight_decay=config["weight_decay"])
    batches = -(-len(x) // track.batch_size)
    step, steps = 0, config.get("steps") or track.epochs * batches

    def backward() -> None:
        optimizer.zero_grad()
        output = model(x[rows])
        if changes.loss:
            changes.loss(config, model, output, y[rows], epoch).backward()
        else:
            track.criterion(output, y[rows]).mean().backward()

    for epoch in range(steps // batches):
        for rows in epoch_order(seed, epoch, len(x)).to(device).split(track.batch_size):  # noqa: B007
            if not changes.constant_rate:
                optimizer.param_groups[0]["lr"] = config["lr"] * track.lr_scale(step / steps)
            backward()
            if changes.after_backward:
                changes.after_backward(config, model, backward)
            optimizer.step()
            step += 1
    with torch.no_grad():
        return track.metric(model.eval()(test_x), test_y).double().mean().item()
