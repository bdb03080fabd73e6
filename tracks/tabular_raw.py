import math

import torch
from torch import Tensor, nn

import raybench as rb


def friedman(n: int) -> tuple[Tensor, Tensor]:
    x = torch.rand(n, 10)
    y = 10 * torch.sin(math.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
    return x, (y + torch.randn(n)).unsqueeze(1)


class TabularRaw(rb.Track):
    """Friedman #1 regression with few examples, no standardising and no schedule: a weak baseline."""

    model_name = "mlp_tiny"
    metric_name = "MSE"
    epochs = 15
    batch_size = 64
    grid = {"lr": [0.003, 0.01, 0.03, 0.1], "weight_decay": [0.0, 0.01, 0.1]}

    def data(self, seed: int) -> rb.Data:
        return rb.Data(train=friedman(400), val=friedman(1000), test=friedman(1000))

    def model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))

    def criterion(self, output: Tensor, y: Tensor) -> Tensor:
        return (output - y).square().mean(1)
