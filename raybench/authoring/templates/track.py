# raybench check my_track.py
# raybench sweep clip --track my_track.py

import torch
from torch import Tensor, nn

import raybench as rb


class MyTrack(rb.Track):
    """Tell two noisy spirals apart."""

    task = "classification"
    model_name = "mlp"
    metric_name = "cross-entropy"
    lower_is_better = True
    sampling = "fresh"  # "resplit" if each seed splits one data set anew, "fixed" for one test set
    files = []  # the data files it reads, relative to this file; open them with self.path(name)
    epochs = 15
    batch_size = 64
    grid = {"lr": [0.003, 0.01, 0.03, 0.1], "weight_decay": [0.0, 1e-4, 1e-3]}

    def data(self, seed: int) -> rb.Data:
        # torch's generator is seeded already. A split is (x, y), or a Dataset of (x, y) examples.
        y = torch.randint(2, (2000,))
        radius = 2 * torch.rand(2000)
        angle = 3 * radius + torch.pi * y
        x = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1) + 0.2 * torch.randn(2000, 2)
        return rb.Data(
            train=(x[:1000], y[:1000]), val=(x[1000:1500], y[1000:1500]), test=(x[1500:], y[1500:])
        )

    def model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))

    def criterion(self, output: Tensor, y: Tensor) -> Tensor:
        # One value for each example. It is the metric too, unless `metric` is defined.
        return nn.functional.cross_entropy(output, y, reduction="none")
