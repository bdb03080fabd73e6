"""The track that `--data` makes of a table.

This file is never imported from here. A copy is saved beside each normalised table, with a subclass that
describes the table, so that it is hashed, shipped and replayed as a user's own track is.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

import raybench as rb

SHARES = (0.6, 0.2, 0.2)
SMALL_GROUP = 0.02
FURTHEST = 8.0
"""In standard deviations. One wild cell in a test row should not decide a mean."""


class _TableTrack(rb.Track):
    files = ["features.npy", "target.npy", "units.npy"]
    grid = {"lr": [0.001, 0.003, 0.01, 0.03], "weight_decay": [0.0, 1e-3, 1e-2, 1e-1]}
    model_name = "mlp_64x64"

    split_by = "row"
    """A row, a group or a time: the unit that is never divided between two splits."""
    classes = 0
    levels: list[int | None] = []
    """For each feature, how many of its categories get an input, or None for a number."""

    def data(self, seed: int) -> rb.Data:
        features, target, units = (np.load(self.path(file)) for file in _TableTrack.files)
        splits = self._split(target, units, np.random.default_rng(seed))
        train = splits[0]
        inputs = [
            _numbers(column, train) if levels is None else _categories(column, train, levels)
            for column, levels in zip(features.T, self.levels, strict=True)
        ]
        x = torch.from_numpy(np.concatenate(inputs, axis=1, dtype=np.float32))
        self.inputs = x.shape[1]
        if self.classes:
            y = torch.from_numpy(target).long()
        else:
            self.unit = float(target[train].std()) or 1.0
            y = torch.from_numpy((target - target[train].mean()) / self.unit).float().unsqueeze(1)
        return rb.Data(*((x[rows], y[rows]) for rows in map(torch.from_numpy, splits)))

    def _split(self, target: np.ndarray, units: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
        if self.split_by == "row":
            order = random.permutation(len(target))
            if self.classes:
                order = np.roll(order[np.argsort(target[order], kind="stable")], random.integers(5))
            # Dealt out like cards, so that each split has its share of every class.
            hands = np.resize([0, 1, 0, 2, 0], len(order))
            return [random.permutation(order[hands == hand]) for hand in range(3)]
        places = units if self.split_by == "time" else random.permutation(units.max() + 1)[units]
        ends = np.bincount(places).cumsum() / len(places)
        first = int(np.abs(ends[:-2] - SHARES[0]).argmin())
        second = first + 1 + int(np.abs(ends[first + 1 : -1] - SHARES[0] - SHARES[1]).argmin())
        order = np.argsort(places, kind="stable")
        splits = np.split(order, np.searchsorted(places[order], [first, second], side="right"))
        largest = np.bincount(units).max()
        if self.split_by == "time" or largest > SMALL_GROUP * len(units):
            return splits
        # Lanes need splits of one size on every seed, which costs each about a group's worth of rows.
        sizes = (int(share * len(units)) - largest for share in SHARES)
        return [random.permutation(rows)[:size] for rows, size in zip(splits, sizes, strict=True)]

    def model(self) -> nn.Module:
        hidden = [nn.Linear(self.inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
        return nn.Sequential(*hidden, nn.Linear(64, self.classes or 1))

    def criterion(self, output: Tensor, y: Tensor) -> Tensor:
        if self.classes:
            return nn.functional.cross_entropy(output, y, reduction="none")
        return (output - y).square().mean(1)

    def metric(self, output: Tensor, y: Tensor) -> Tensor:
        return self.criterion(output, y) if self.classes else self.criterion(output, y) * self.unit**2

    def lr_scale(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


def _numbers(column: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Standardised, with the median in the gaps and an input that marks them."""
    missing = np.isnan(column)
    known = column[train][~missing[train]]
    scaled = np.zeros_like(column)
    if len(known) and known.min() < known.max():
        scaled = (np.where(missing, np.median(known), column) - known.mean()) / known.std()
    marks = [missing & missing[train].any()] if missing.any() else []
    return np.stack([scaled.clip(-FURTHEST, FURTHEST), *marks], axis=1)


def _categories(column: np.ndarray, train: np.ndarray, levels: int) -> np.ndarray:
    """An input for each of the commonest in training. Any other category sets none."""
    counts = np.bincount(column[train].astype(int), minlength=levels)
    commonest = np.argsort(-counts, kind="stable")[:levels]
    return (column[:, None] == commonest) & (counts[commonest] > 1)
