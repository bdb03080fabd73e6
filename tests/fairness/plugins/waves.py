"""Tiny tracks, each of which leaves something within an idea's reach."""

import random
from functools import cache

import numpy as np
import torch
from torch import nn

import raybench as rb

POWER = 2
FLOOR = torch.zeros(1)


def draw(n):
    x = torch.randn(n, 3)
    return x, x[:, :1].sin() + x[:, 1:2] * x[:, 2:]


def moments():
    return torch.zeros(3), torch.ones(3)


def centred(x):
    return (x - x.mean(0)) / moments()[1]


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1))


class Waves(rb.Track):
    """16 steps on 48 examples, with 41 parameters."""

    epochs, batch_size = 4, 12
    grid = {"lr": [0.03]}

    def data(self, seed):
        x, self.labels = draw(96)
        self.unit, self.offsets = 2.0, torch.zeros(1)
        self.distance = nn.SmoothL1Loss(reduction="none", beta=0.1)
        return rb.Data(*zip(centred(x).split([48, 24, 24]), self.labels.split([48, 24, 24]), strict=True))

    def model(self):
        return network()

    def criterion(self, output, y):
        return (output - y).abs().pow(POWER).mean(1)

    def metric(self, output, y):
        distance = self.distance(output, y)[:, 0] + FLOOR
        return self.unit * self.criterion(output, y) + self.offsets + distance


class Falling(Waves):
    def lr_scale(self, progress):
        return 1 - progress


class Jittered(torch.utils.data.Dataset):
    def __init__(self, n, noise):
        (self.x, self.y), self.noise = draw(n), noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i] + 0.3 * float(self.noise()), self.y[i]


class GlobalJitter(rb.Track):
    epochs, batch_size = 3, 12

    def noise(self, seed):
        return lambda: torch.randn(()) + np.random.normal() + random.random()

    def data(self, seed):
        noise = self.noise(seed)
        return rb.Data(Jittered(24, noise), Jittered(12, noise), draw(12))

    def model(self):
        return network()

    def criterion(self, output, y):
        return (output - y).square().mean(1)


class NumpyJitter(GlobalJitter):
    def noise(self, seed):
        generator = np.random.default_rng(seed)
        return lambda: generator.normal()


class TorchJitter(GlobalJitter):
    def noise(self, seed):
        self.generator = torch.Generator().manual_seed(seed)
        return lambda: torch.randn((), generator=self.generator)


@cache
def pretrained():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return network()


@cache
def random_network():
    return network()


class CachedModel(Waves):
    def model(self):
        return pretrained()


class CachedRandomModel(Waves):
    def model(self):
        return random_network()


class KeptModel(Waves):
    def data(self, seed):
        self.network = network()
        return super().data(seed)

    def model(self):
        return self.network


class SizedFromItsData(Waves):
    def model(self):
        return nn.Sequential(nn.Linear(draw(2)[0].shape[1], self.labels.shape[1]))
