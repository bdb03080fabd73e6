import torch
from torch import Tensor, nn

import raybench as rb

DT = 0.05
SEEN, AHEAD = 8, 7


def swings(n: int) -> tuple[Tensor, Tensor]:
    """(θ, ω, u) at `SEEN` steps of a damped pendulum under a steady torque u, and θ `AHEAD` steps later."""
    theta, omega, torque = (torch.rand(3, n) * 2 - 1) * torch.tensor([[1.5], [1.0], [1.0]])
    states = []
    for _ in range(SEEN + AHEAD):
        states.append(torch.stack([theta, omega, torque], dim=1))
        omega = omega + DT * (-9.81 * theta.sin() - 0.2 * omega + torque)
        theta = theta + DT * omega
    return torch.stack(states[:SEEN], dim=1), states[-1][:, :1]


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(3, 32, batch_first=True)
        self.head = nn.Linear(32, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(x)[0][:, -1])


class Dynamics(rb.Track):
    """Forecast a forced pendulum's angle, with a small GRU. A linear model beats it: prefer `lorenz`."""

    model_name = "rnn_small"
    metric_name = "MSE"
    epochs = 6
    batch_size = 128
    grid = {"lr": [0.003, 0.01, 0.03, 0.1], "weight_decay": [0.0, 0.001, 0.01, 0.1]}

    def data(self, seed: int) -> rb.Data:
        return rb.Data(train=swings(800), val=swings(300), test=swings(300))

    def model(self) -> nn.Module:
        return Forecaster()

    def criterion(self, output: Tensor, y: Tensor) -> Tensor:
        return (output - y).square().mean(1)
