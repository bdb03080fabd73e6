import random
from functools import cache

import numpy as np
import torch
from mnist1d.data import get_dataset_args, make_dataset
from torch import Tensor, nn

import raybench as rb

SPLITS = (4000, 1000, 1000)


@cache
def signals() -> tuple[Tensor, Tensor]:
    """Return the examples that every seed shares, made with the generator's own settings and seed."""
    settings = get_dataset_args()
    settings.num_samples, settings.train_split = sum(SPLITS), 1
    # The generator seeds NumPy and Python, which would give every run the same draws from them.
    numpy_state, python_state = np.random.get_state(), random.getstate()
    made = make_dataset(settings)
    np.random.set_state(numpy_state)
    random.setstate(python_state)
    return torch.tensor(made["x"]).float().unsqueeze(1), torch.tensor(made["y"]).long()


class Mnist1d(rb.Track):
    """Classify MNIST-1D's noisy, shifted digits of 40 points, with a CNN.

    The generator is Sam Greydanus and Dmitry Kobak's (arXiv:2011.14439), from the package `mnist1d`.
    """

    name = "mnist1d"
    task = "classification"
    model_name = "cnn_1d"
    metric_name = "error rate"
    sampling = "resplit"
    width = 32
    steps = 240
    batch_size = 100
    grid = {"lr": [0.01, 0.03, 0.1, 0.3], "weight_decay": [0.0, 0.1, 1.0]}

    def data(self, seed: int) -> rb.Data:
        x, y = signals()
        return rb.Data(*((x[rows], y[rows]) for rows in torch.randperm(len(x)).split(SPLITS)))

    def model(self) -> nn.Module:
        layers: list[nn.Module] = []
        for channels, kernel in ((1, 5), (self.width, 3), (self.width, 3)):
            convolution = nn.Conv1d(channels, self.width, kernel, stride=2, padding=kernel // 2, bias=False)
            layers += [convolution, nn.BatchNorm1d(self.width), nn.ReLU()]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(self.width, 10))

    def criterion(self, output: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(output, y, reduction="none")

    def metric(self, output: Tensor, y: Tensor) -> Tensor:
        return (output.argmax(1) != y).to(output.dtype)

    def optimizer(self, run: rb.Run, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=run.hp.lr, weight_decay=run.hp.weight_decay)

    def lr_scale(self, progress: float) -> float:
        """Rise over the first tenth of the steps, then fall linearly to zero."""
        return min(0.1 + 9 * progress, (1 - progress) / 0.9)
