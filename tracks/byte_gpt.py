import math
import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import raybench as rb

TEXT = Path(os.environ.get("BYTE_GPT_TEXT", "")).expanduser()
FIX = "Give a text file's absolute path, as in BYTE_GPT_TEXT=$PWD/book.txt raybench sweep ..."
HEAD_WIDTH = 16
MOST_HELD_OUT = 512
FEWEST_WINDOWS = 100

if not os.environ.get("BYTE_GPT_TEXT"):
    raise rb.InputError("byte_gpt needs a text, and BYTE_GPT_TEXT is not set.", FIX)
if not (TEXT.is_absolute() and TEXT.is_file()):
    raise rb.InputError(f"BYTE_GPT_TEXT is {TEXT}, which is not the absolute path of a file.", FIX)


class Block(nn.Module):
    """A pre-norm block. Attention is written out, since the fused kernels have no second derivative."""

    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.merge = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )
        # ALiBi: each head discounts earlier bytes at its own rate, and none sees a later one.
        heads, back = width // HEAD_WIDTH, torch.arange(context)[:, None] - torch.arange(context)
        slopes = 2 ** (-4 * torch.arange(heads) / heads)
        self.bias = nn.Buffer((-slopes[:, None, None] * back).masked_fill(back < 0, -math.inf))

    def forward(self, h: Tensor) -> Tensor:
        q, k, v = self.qkv(h).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attention = (q @ k.mT / math.sqrt(HEAD_WIDTH) + self.bias).softmax(-1)
        h = h + self.merge((attention @ v).transpose(1, 2).flatten(2))
        return h + self.mlp(h)


class ByteGpt(rb.Track):
    """Predict the next byte of any text file, with a small GPT. BYTE_GPT_TEXT names the file."""

    task = "classification"
    model_name = "gpt"
    metric_name = "bits per byte"
    sampling = "resplit"
    files = [str(TEXT)]
    width = 32
    depth = 1
    context = 32
    examples = 32_768
    steps = 300
    batch_size = 8
    grid = {"lr": [0.003, 0.01, 0.03, 0.1], "weight_decay": [0.0, 0.1, 1.0]}

    def data(self, seed: int) -> rb.Data:
        length = self.context + 1
        windows = TEXT.stat().st_size // length
        if windows < FEWEST_WINDOWS:
            raise rb.InputError(f"{TEXT} is too short.", f"Give at least {FEWEST_WINDOWS * length:,} bytes.")
        text = np.memmap(TEXT, mode="r", shape=(windows, length))
        if not text[:FEWEST_WINDOWS].all():
            raise rb.InputError(
                f"{TEXT} holds zero bytes, so it is compressed, binary or UTF-16.", "Save it as UTF-8 text."
            )
        held_out = min(windows // 10, MOST_HELD_OUT)
        rows = np.random.default_rng(seed).choice(windows, min(windows, 2 * held_out + self.examples), False)
        val, test, train = torch.tensor(text[rows]).long().tensor_split([held_out, 2 * held_out])
        return rb.Data(*((part[:, :-1], part[:, 1:]) for part in (train, val, test)))

    def model(self) -> nn.Module:
        if self.width % HEAD_WIDTH:
            raise rb.InputError(f"width is {self.width}.", f"Give a multiple of a head's, {HEAD_WIDTH}.")
        blocks = [Block(self.width, self.context) for _ in range(self.depth)]
        return nn.Sequential(
            nn.Embedding(256, self.width), *blocks, nn.LayerNorm(self.width), nn.Linear(self.width, 256)
        )

    def criterion(self, output: Tensor, y: Tensor) -> Tensor:
        losses = nn.functional.cross_entropy(output.flatten(0, 1), y.flatten(), reduction="none")
        return losses.view_as(y).mean(1)

    def metric(self, output: Tensor, y: Tensor) -> Tensor:
        return self.criterion(output, y) / math.log(2)

    def optimizer(self, run: rb.Run, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=run.hp.lr, weight_decay=run.hp.weight_decay)

    def lr_scale(self, progress: float) -> float:
        """Rise over the first tenth of the steps, then fall linearly to zero."""
        return min(0.1 + 9 * progress, (1 - progress) / 0.9)
