import math

import torch
from torch import Tensor, nn

import raybench as rb


def friedman(n: int) -> tuple[Tensor, Tensor]:
    """Friedman's first problem: five of ten uniform inputs matter, and the noise has variance 1."""
    x = torch.rand(n, 10)
    y = 10 * torch.sin(math.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
    return x, (y + torch.randn(n)).unsqueeze(1)


class Tabular(rb.Track):
    """Friedman #1 regression, standardised, with a small MLP."""

    model_name = "mlp_tiny"
    metric_name = "MSE"
    epochs = 20
    batch_size = 64
    grid = {"lr": [0.003, 0.01, 0.03, 0.1], "weight_decay": [0.0, 1e-3, 3e-3, 1e-2]}

    def data(self, seed: int) -> rb.Data:
        splits = [friedman(1000) for _ in range(3)]
        train_x, train_y = splits[0]
        x_mean, x_std, y_mean = train_x.mean(0), train_x.std(0), train_y.mean()
        self.y_std = train_y.std().item()
        return rb.Data(*(((x - x_mean) / x_std, (y - y_mean) / self.y_std) for x, y in splits))

    def model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))

    def criterion(self, output: Tensor, y: Tensor) -> Tensor:
        return (output - y).square().mean(1)

    def metric(self, output: Tensor, y: Tensor) -> Tensor:
        return self.criterion(output, y) * self.y_std**2

    def lr_scale(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2
