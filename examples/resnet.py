# apt install dataset-fashion-mnist
# raybench sweep weight_ema --track examples/resnet.py --protocol lean --grid ema_decay=0.9

import gzip
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

import raybench as rb

FOLDER = "/usr/share/datasets/fashion-mnist"
"""Zalando's pictures, published by Han Xiao, Kashif Rasul and Roland Vollgraf (arXiv:1708.07747)."""


@cache
def read(path: str, header: int) -> Tensor:
    content = bytearray(gzip.decompress(Path(path).read_bytes()))
    return torch.frombuffer(content, dtype=torch.uint8, offset=header)


class Pictures(Dataset[tuple[Tensor, int]]):
    def __init__(self, files: list[str], rows: Tensor, augmented: bool) -> None:
        self.x, self.y = read(files[0], 16).view(-1, 1, 28, 28)[rows], read(files[1], 8)[rows]
        self.augmented = augmented

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        picture = self.x[row]
        if self.augmented:  # The global generators are seeded for each batch, alike on both arms.
            top, left = torch.randint(5, (2,)).tolist()
            picture = nn.functional.pad(picture, (2, 2, 2, 2))[:, top : top + 28, left : left + 28]
            picture = picture.flip(2) if torch.rand(()) < 0.5 else picture
        return (picture - 73.0) / 90, int(self.y[row])


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            convolution(inputs, outputs, 3, 2), nn.ReLU(), convolution(outputs, outputs)
        )
        self.shortcut = convolution(inputs, outputs, 1, 2)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))


class Clothes(rb.Track):
    """A small residual network on Fashion-MNIST, with random crops and flips."""

    task = "classification"
    model_name = "resnet"
    metric_name = "error rate"
    sampling = "resplit"
    files = [f"{FOLDER}/train-images-idx3-ubyte.gz", f"{FOLDER}/train-labels-idx1-ubyte.gz"]
    width = 8
    steps = 150
    batch_size = 32
    loader_workers = 1
    grid = {"lr": [0.1, 0.3], "weight_decay": [5e-4]}

    def data(self, seed: int) -> rb.Data:
        parts = torch.randperm(60_000)[:11_500].split([10_000, 500, 1000])
        return rb.Data(*(Pictures(self.files, rows, augmented=rows is parts[0]) for rows in parts))

    def model(self) -> nn.Module:
        width = self.width
        return nn.Sequential(
            convolution(1, width, 3, 2),
            nn.ReLU(),
            Block(width, 2 * width),
            Block(2 * width, 4 * width),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(4 * width, 10),
        )

    def criterion(self, output: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(output, y, reduction="none")

    def metric(self, output: Tensor, y: Tensor) -> Tensor:
        return (output.argmax(1) != y).float()

    def further_metrics(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {"cross-entropy": self.criterion(output, y)}

    def optimizer(self, run: rb.Run, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), run.hp.lr, 0.9, weight_decay=run.hp.weight_decay)

    def lr_scale(self, progress: float) -> float:
        return min(0.1 + 9 * progress, (1 - progress) / 0.9)
