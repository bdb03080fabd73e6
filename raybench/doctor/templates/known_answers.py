"""A small track, and three ideas whose verdicts are known. `raybench doctor --sweep` sweeps them."""

import torch
from torch import Tensor, nn

import raybench as rb


class Energy(rb.Track):
    """Predict a signal's mean absolute value. The model is linear, so it can do no better than a constant."""

    metric_name = "MSE"
    epochs = 6
    batch_size = 32
    grid = {"lr": [0.01, 0.03, 0.1]}

    def data(self, seed: int) -> rb.Data:
        x = torch.randn(384, 1, 8) * 2 * torch.rand(384, 1, 1)
        train, val, test = zip(x.split(128), x.abs().mean(2).split(128), strict=True)
        return rb.Data(train, val, test)

    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Conv1d(1, 8, 3), nn.Identity(), nn.Dropout(0.05), nn.Flatten(), nn.Linear(48, 1)
        )

    def criterion(self, output: Tensor, y: Tensor) -> Tensor:
        return (output - y).square().mean(1)


def on_gpu(run: rb.Run) -> float:
    return float(next(run.model.parameters()).is_cuda)


class Rectifier(rb.Intervention):
    """Add a ReLU, which must help."""

    track = Energy

    def model(self, run: rb.Run, model: nn.Module) -> nn.Module:
        model.set_submodule("1", nn.ReLU())
        return model


class Branching(Rectifier):
    """Add a ReLU, and clip by a branch on a tensor's value, which only the reference loop can follow."""

    predictions = [rb.Bound("weights are on a GPU", on_gpu, at_least=1.0)]

    def gradients(self, run: rb.Run) -> None:
        for weight in run.model.parameters():
            if weight.grad is not None and (norm := weight.grad.norm().item()) > 0.5:
                weight.grad *= 0.5 / norm


class Placebo(rb.Intervention):
    """Draw random numbers and throw them away, which must change nothing."""

    track = Energy

    def gradients(self, run: rb.Run) -> None:
        torch.rand(3, device=run.device, generator=run.generator)
