"""Tiny tracks for the tests of lanes: a dozen steps each, with a last batch that is short."""

import math

import torch
from torch import nn
from torch.nn import functional as F

import raybench as rb


class Mlp(rb.Track):
    epochs = 4
    batch_size = 16

    def data(self, seed):
        x = torch.randn(100, 5)
        y = (x[:, :1] * x[:, 1:2]).sin() + x[:, 2:3]
        self.scale = y.std().item()
        self.centre = x.mean(0)
        return rb.Data(*zip(x.split([40, 30, 30]), y.split([40, 30, 30]), strict=True))

    def model(self):
        return nn.Sequential(nn.Linear(5, 12), nn.ReLU(), nn.Linear(12, 9), nn.Tanh(), nn.Linear(9, 1))

    def forward(self, model, x):
        return model(x - self.centre.to(x.device))

    def criterion(self, output, y):
        return (output - y).square().mean(1)

    def metric(self, output, y):
        return self.criterion(output, y) * self.scale**2

    def lr_scale(self, progress):
        return (1 + math.cos(math.pi * progress)) / 2


class Classifier(rb.Track):
    epochs = 2
    batch_size = 16

    def inputs(self, n):
        raise NotImplementedError

    def data(self, seed):
        return rb.Data(*((self.inputs(n), torch.randint(3, (n,))) for n in (40, 20, 20)))

    def criterion(self, output, y):
        return F.cross_entropy(output, y, reduction="none")


class Cnn(Classifier):
    def inputs(self, n):
        return torch.randn(n, 2, 6, 6)

    def model(self):
        return nn.Sequential(
            *(nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(4, 6, 2), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3)),
        )

    def metric(self, output, y):
        return (output.argmax(1) != y).float() + self.criterion(output, y)


class Last(nn.Module):
    def forward(self, outputs):
        return (outputs[0] if isinstance(outputs, tuple) else outputs)[:, -1]


class Gru(Classifier):
    def inputs(self, n):
        return torch.randn(n, 3, 2)

    def model(self):
        return nn.Sequential(nn.GRU(2, 6, batch_first=True), Last(), nn.Linear(6, 3))


class Lstm(Gru):
    def model(self):
        return nn.Sequential(nn.LSTM(2, 6, batch_first=True), Last(), nn.Linear(6, 3))


class Transformer(Classifier):
    def inputs(self, n):
        return torch.randint(7, (n, 5))

    def model(self):
        block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
        return nn.Sequential(nn.Embedding(7, 8), block, Last(), nn.Linear(8, 3))
