import math
import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

import raybench as rb


class Ripples(rb.Track):
    """Twelve steps that use all that a run can carry: dropout, batch statistics and a schedule."""

    task = "regression"
    epochs = 3
    batch_size = 8

    def data(self, seed):
        x = torch.randn(96, 3)
        y = x.sum(1, keepdim=True).sin()
        return rb.Data(*zip(x.split(32), y.split(32), strict=True))

    def model(self):
        return nn.Sequential(
            nn.Linear(3, 80),
            nn.BatchNorm1d(80),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(80, 80),
            nn.Tanh(),
            nn.Linear(80, 1),
        )

    def criterion(self, output, y):
        return (output - y).square()

    def lr_scale(self, progress):
        return (1.1 + math.cos(3 * progress)) / 2.3


class Jittered(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, position):
        return self.x[position] + 0.1 * torch.randn(3), self.y[position]


class Augmented(Ripples):
    def data(self, seed):
        return rb.Data(*(Jittered(*split) for split in super().data(seed)))


class InWorkers(Augmented):
    loader_workers = 2


NOISE = np.random.default_rng(0)


class JittersItself(Jittered):
    def __init__(self, x, y):
        self.x, self.y, self.own = x, y, (torch.Generator().manual_seed(0), random.Random(0))

    def __getitem__(self, position):
        noise = torch.randn(3, generator=self.own[0]) + self.own[1].random() + NOISE.random()
        return self.x[position] + 0.1 * noise, self.y[position]


class OwnGenerators(Ripples):
    def data(self, seed):
        return rb.Data(*(JittersItself(*split) for split in super().data(seed)))


class OwnGeneratorsInWorkers(OwnGenerators):
    loader_workers = 2


class Counting(Jittered):
    reads = 0

    def __getitem__(self, position):
        self.reads += 1
        return self.x[position] + 0.01 * self.reads, self.y[position]


class CountsInWorkers(InWorkers):
    def data(self, seed):
        data = super().data(seed)
        return data._replace(train=Counting(data.train.x, data.train.y))


class MixedPrecision(Ripples):
    autocast = "bf16"
    micro_batch_size = 4


class Compiled(Ripples):
    compile = True


SHARED = torch.Generator().manual_seed(0)


class Stream(IterableDataset):
    def __init__(self, generator):
        self.generator, self.passes = generator, 0

    def __iter__(self):
        self.passes += 1
        for _ in range(32):
            x = torch.randn(3, generator=self.generator or SHARED) + torch.rand(3) / self.passes
            yield x, x.sum(0, keepdim=True).sin()


class Streamed(Ripples):
    steps = 12

    def data(self, seed):
        return super().data(seed)._replace(train=Stream(torch.Generator().manual_seed(seed)))


class StreamedByAWorker(Streamed):
    loader_workers = 1


class StreamedFromAGlobal(Streamed):
    def data(self, seed):
        return super().data(seed)._replace(train=Stream(None))


class Signs(Ripples):
    task = "classification"

    def data(self, seed):
        return rb.Data(*((x, (y[:, 0] > 0).long()) for x, y in super().data(seed)))

    def model(self):
        return super().model()[:-1].append(nn.Linear(80, 2))

    def criterion(self, output, y):
        return nn.functional.cross_entropy(output, y, reduction="none")


class Frozen(Ripples):
    """Frozen features of 400 KB under a readout, as in fine-tuning."""

    domain = [(-3.0, 3.0)] * 3

    def model(self):
        features = nn.Sequential(nn.Linear(3, 4000), nn.Tanh(), nn.Linear(4000, 24), nn.Tanh())
        return nn.Sequential(*features.requires_grad_(False), nn.Linear(24, 1))
