import torch
from torch import nn

import raybench as rb


class Speck(rb.Track):
    """Linear regression on a handful of points: nearly free to train."""

    metric_name = "MSE"
    epochs = 2
    batch_size = 16
    grid = {"lr": [0.03, 0.3, 3.0]}

    def data(self, seed):
        inputs = [torch.randn(32, 3) for _ in range(3)]
        return rb.Data(*((x, x.sum(1, keepdim=True) + 0.1 * torch.randn(32, 1)) for x in inputs))

    def model(self):
        return nn.Linear(3, 1)

    def criterion(self, output, y):
        return (output - y).square().mean(1)
