import math

import torch
from torch import Tensor, nn

import raybench as rb


def solution(points: Tensor) -> Tensor:
    """u(x, t), which solves u_t − u_xx = f with zero boundary values for the f that it implies."""
    x, t = math.pi * points[:, :1], points[:, 1:]
    return (-t).exp() * x.sin() + (-4 * t).exp() * (2 * x).sin() / 2 + t * (3 * x).sin() / 4


def sample(n: int, noise: float) -> tuple[Tensor, Tensor]:
    points = torch.rand(n, 2)
    return points, solution(points) + noise * torch.randn(n, 1)


class Dictionary(nn.Module):
    """64 frozen tanh features of (x, t), and a constant."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Buffer(3 * torch.randn(2, 64))
        self.bias = nn.Buffer(3 * torch.rand(64) - 1.5)

    def forward(self, points: Tensor) -> Tensor:
        return nn.functional.pad(torch.tanh((points - 0.5) @ self.weight + self.bias), (0, 1), value=1.0)


class ManufacturedHeatPde(rb.Track):
    """Fit a known solution of the heat equation with a linear readout of frozen features."""

    model_name = "frozen_dictionary"
    metric_name = "MSE"
    epochs = 30
    batch_size = 64
    grid = {"lr": [0.01, 0.03, 0.1, 0.3], "weight_decay": [0.0, 1e-4, 1e-3]}
    domain = ((0.0, 1.0), (0.0, 1.0))
    """The box that the inputs fill, for ideas that integrate over it."""

    def data(self, seed: int) -> rb.Data:
        return rb.Data(train=sample(400, noise=0.01), val=sample(1000, noise=0), test=sample(1000, noise=0))

    def model(self) -> nn.Module:
        readout = nn.Linear(65, 1, bias=False)
        nn.init.zeros_(readout.weight)
        return nn.Sequential(Dictionary(), readout)

    def criterion(self, output: Tensor, y: Tensor) -> Tensor:
        return (output - y).square().mean(1)
