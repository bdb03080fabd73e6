import torch
from torch import Tensor, nn

import raybench as rb

DT = 0.05
SETTLE, SEEN, AHEAD = 100, 4, 10
NOISE = 0.01
CENTRE, SPREAD = torch.tensor([0.0, 0.0, 23.5]), 8.5


def velocity(state: Tensor) -> Tensor:
    x, y, z = state
    return torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


def advanced(state: Tensor) -> Tensor:
    """Return the state `DT` later, by one step of the classical Runge–Kutta method."""
    a = velocity(state)
    b = velocity(state + DT / 2 * a)
    c = velocity(state + DT / 2 * b)
    return state + DT / 6 * (a + 2 * b + 2 * c + velocity(state + DT * c))


def orbits(n: int) -> tuple[Tensor, Tensor]:
    """Return `SEEN` noisy states of each of n orbits, and its true state `AHEAD` steps after the last."""
    states = [(CENTRE + SPREAD * torch.randn(n, 3)).T.double().contiguous()]
    for _ in range(SETTLE + SEEN + AHEAD - 1):
        states.append(advanced(states[-1]))
    path = (torch.stack(states[SETTLE:]).permute(2, 0, 1).float() - CENTRE) / SPREAD
    return path[:, :SEEN].flatten(1) + NOISE * torch.randn(n, 3 * SEEN), path[:, -1].clone()


class Lorenz(rb.Track):
    """Forecast the chaotic Lorenz system from a few noisy states, with an MLP.

    The equations are Edward Lorenz's, from "Deterministic nonperiodic flow" (1963).
    """

    model_name = "mlp"
    metric_name = "MSE"
    width = 64
    examples = 8192
    steps = 512
    batch_size = 64
    grid = {"lr": [0.003, 0.01, 0.03, 0.1], "weight_decay": [0.0, 0.01, 0.1]}

    def data(self, seed: int) -> rb.Data:
        val, test = orbits(4000), orbits(4000)
        return rb.Data(orbits(self.examples), val, test)

    def model(self) -> nn.Module:
        width = self.width
        return nn.Sequential(
            nn.Linear(3 * SEEN, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, 3),
        )

    def criterion(self, output: Tensor, y: Tensor) -> Tensor:
        return (output - y).square().mean(1)

    def optimizer(self, run: rb.Run, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=run.hp.lr, weight_decay=run.hp.weight_decay)

    def lr_scale(self, progress: float) -> float:
        """Rise over the first tenth of the steps, then fall linearly to zero."""
        return min(0.1 + 9 * progress, (1 - progress) / 0.9)
