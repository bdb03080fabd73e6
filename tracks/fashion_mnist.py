import gzip
import math
import os
import struct
import zlib
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

import raybench as rb

FOLDER = Path(os.environ.get("FASHION_MNIST_DIR") or "/usr/share/datasets/fashion-mnist").expanduser()
FIX = (
    "Run `apt install dataset-fashion-mnist`, or set FASHION_MNIST_DIR to the absolute path of a folder with "
    "the four files from github.com/zalandoresearch/fashion-mnist."
)
HELD_OUT = (2000, 4000)
MEAN, STD = 72.9, 90.0


def located(name: str) -> str:
    """Return the path of one of the data set's files, gzipped or not."""
    if not FOLDER.is_absolute():
        raise rb.InputError(f"FASHION_MNIST_DIR is {FOLDER}, which is not an absolute path.", FIX)
    for path in (FOLDER / f"{name}.gz", FOLDER / name):
        if path.is_file():
            return str(path)
    raise rb.InputError(f"Fashion-MNIST is not here: {FOLDER} holds no {name}.gz.", FIX)


def read_idx(path: str, *shape: int) -> Tensor:
    """Return the bytes of an IDX file, which must have this shape."""
    header = struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *shape)
    try:
        with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
            content = file.read(len(header) + math.prod(shape) + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise rb.InputError(f"{path} cannot be read: {error}.", FIX) from error
    if not content.startswith(header) or len(content) != len(header) + math.prod(shape):
        raise rb.InputError(f"{path} is not a whole IDX file of shape {shape}.", FIX)
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=len(header)).view(shape)


@cache
def pictures(train_x: str, train_y: str, test_x: str, test_y: str) -> tuple[Tensor, Tensor]:
    """Return all 70,000 pictures and their labels."""
    x = torch.cat([read_idx(train_x, 60_000, 28, 28), read_idx(test_x, 10_000, 28, 28)])
    return x.unsqueeze(1), torch.cat([read_idx(train_y, 60_000), read_idx(test_y, 10_000)]).long()


class FashionMnist(rb.Track):
    """Classify 28×28 pictures of clothes, with a CNN. Reads Debian's package or FASHION_MNIST_DIR.

    The pictures are Zalando's, published by Han Xiao, Kashif Rasul and Roland Vollgraf (arXiv:1708.07747).
    """

    task = "classification"
    model_name = "cnn_batch_norm"
    metric_name = "error rate"
    sampling = "resplit"
    files = [
        located(f"{part}-{kind}-ubyte")
        for part in ("train", "t10k")
        for kind in ("images-idx3", "labels-idx1")
    ]
    width = 8
    examples = 12_800
    steps = 200
    batch_size = 64
    grid = {"lr": [0.003, 0.01, 0.03, 0.1], "weight_decay": [0.0, 0.1, 1.0]}

    def data(self, seed: int) -> rb.Data:
        x, y = pictures(*self.files)
        if not 0 < self.examples <= (most := len(x) - sum(HELD_OUT)):
            raise rb.InputError(f"examples is {self.examples}.", f"Train on between 1 and {most:,}.")
        val, test, rest = torch.randperm(len(x)).split([*HELD_OUT, most])
        return rb.Data(*(((x[rows] - MEAN) / STD, y[rows]) for rows in (rest[: self.examples], val, test)))

    def model(self) -> nn.Module:
        width = self.width
        return nn.Sequential(
            nn.Conv2d(1, width, 4, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(2 * width * 7 * 7, 8 * width, bias=False),
            nn.BatchNorm1d(8 * width),
            nn.ReLU(),
            nn.Linear(8 * width, 10),
        )

    def criterion(self, output: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(output, y, reduction="none")

    def metric(self, output: Tensor, y: Tensor) -> Tensor:
        return (output.argmax(1) != y).to(output.dtype)

    def optimizer(self, run: rb.Run, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=run.hp.lr, weight_decay=run.hp.weight_decay)

    def lr_scale(self, progress: float) -> float:
        """Rise over the first tenth of the steps, then fall linearly to zero."""
        return min(0.1 + 9 * progress, (1 - progress) / 0.9)
