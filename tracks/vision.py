from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import raybench as rb


@cache
def digits() -> tuple[Tensor, Tensor]:
    found = load_digits()
    return torch.tensor(found.images / 16).float().unsqueeze(1), torch.tensor(found.target).long()


class Vision(rb.Track):
    """Classify 8×8 handwritten digits, with a small CNN.

    The 1,797 images are E. Alpaydin and C. Kaynak's, from the UCI repository, as scikit-learn ships them.
    """

    task = "classification"
    model_name = "cnn_small"
    metric_name = "cross-entropy"
    sampling = "resplit"
    epochs = 10
    batch_size = 64
    grid = {"lr": [0.003, 0.01, 0.03, 0.1], "weight_decay": [0.0, 1e-3, 1e-2]}

    def data(self, seed: int) -> rb.Data:
        x, y = digits()
        return rb.Data(*((x[rows], y[rows]) for rows in torch.randperm(len(x)).split([1077, 360, 360])))

    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(8, 16, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * 4 * 4, 10),
        )

    def criterion(self, output: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(output, y, reduction="none")
