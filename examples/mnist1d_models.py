"""The models of the MNIST-1D paper as rival ideas, each with and without shuffled features.

The architectures and the constant rate are Sam Greydanus and Dmitry Kobak's (arXiv:2011.14439).
docs/study.md has the commands and the results.
"""

import torch
from torch import Tensor, nn

import raybench as rb


class Residual(nn.Sequential):
    def forward(self, h: Tensor) -> Tensor:
        return h + super().forward(h)


class Shuffle(nn.Module):
    """Puts the 40 points of every example in one random order."""

    def __init__(self) -> None:
        super().__init__()
        self.order = nn.Buffer(torch.randperm(40))

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.order]


class _Published(rb.Intervention):
    track = "mnist1d"
    shuffled = False

    def layers(self) -> list[nn.Module]:
        raise NotImplementedError

    def model(self, run: rb.Run, model: nn.Module) -> nn.Module:
        layers = self.layers()
        return nn.Sequential(Shuffle() if self.shuffled else nn.Identity(), *layers)

    def lr_scale(self, run: rb.Run, progress: float) -> float:
        return 1.0


class Logistic(_Published):
    """Logistic regression."""

    def layers(self) -> list[nn.Module]:
        return [nn.Flatten(), nn.Linear(40, 10)]


class Mlp(_Published):
    """Two hidden layers of 100, with a skip connection around the second."""

    def layers(self) -> list[nn.Module]:
        first, second = nn.Linear(40, 100), Residual(nn.Linear(100, 100), nn.ReLU())
        return [nn.Flatten(), first, nn.ReLU(), second, nn.Linear(100, 10)]


class Cnn(_Published):
    """Three convolutions of 25 channels, each with a stride of 2."""

    def layers(self) -> list[nn.Module]:
        layers: list[nn.Module] = []
        for channels, kernel in ((1, 5), (25, 3), (25, 3)):
            layers += [nn.Conv1d(channels, 25, kernel, stride=2, padding=1), nn.ReLU()]
        return [*layers, nn.Flatten(), nn.Linear(125, 10)]


class ShuffledLogistic(Logistic):
    """Logistic regression on shuffled features."""

    shuffled = True


class ShuffledMlp(Mlp):
    """The MLP on shuffled features."""

    shuffled = True


class ShuffledCnn(Cnn):
    """The CNN on shuffled features."""

    shuffled = True
