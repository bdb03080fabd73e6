"""The time and memory of the reference loop on a large model, and its gain from loader workers.

    python benchmarks/large_model.py [--repeats 5] [--only model|loader]

The peer is a plain PyTorch loop with the same model, data, optimizer, schedule and evaluations. Each
measurement is a new process, and the two sides alternate. The model's time is CPU time, which other work on
the machine disturbs least. The loader's is wall time, since its workers wait.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import raybench as rb

CONFIG = {"lr": 1e-3, "weight_decay": 0.0}
WORKERS = 4
DECODING_SECONDS = 0.004


class Transformer(rb.Track):
    """A language model of 11 million parameters, on random tokens."""

    steps, batch_size, validate_every = 12, 4, 6
    vocabulary, width, length = 2048, 384, 64

    def data(self, seed: int) -> rb.Data:
        texts = (torch.randint(self.vocabulary, (size, self.length + 1)) for size in (256, 8, 8))
        return rb.Data(*((text[:, :-1], text[:, 1:]) for text in texts))

    def model(self) -> nn.Module:
        blocks = [nn.TransformerEncoderLayer(self.width, 6, 1792, 0.0, batch_first=True) for _ in range(5)]
        ends = nn.Embedding(self.vocabulary, self.width), nn.Linear(self.width, self.vocabulary)
        return nn.Sequential(ends[0], *blocks, ends[1])

    def criterion(self, output: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(output.flatten(0, 1), y.flatten(), reduction="none").view_as(y)

    def lr_scale(self, progress: float) -> float:
        return 1 - progress


class SlowRows(Dataset[tuple[Tensor, Tensor]]):
    """It waits, as a read from a network does, so that workers gain even where no core is idle."""

    def __len__(self) -> int:
        return 1024

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        time.sleep(DECODING_SECONDS)
        return (x := torch.randn(64)), x.sum()


class SlowData(rb.Track):
    steps, batch_size, validate_every = 64, 32, 64

    def data(self, seed: int) -> rb.Data:
        return rb.Data(SlowRows(), *[(x := torch.randn(32, 64), x.sum(1))] * 2)

    def model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))

    def criterion(self, output: Tensor, y: Tensor) -> Tensor:
        return (output[:, 0] - y) ** 2


def plain(kind: Any) -> int:
    """Train and score a track as a user's own loop would. Return the model's size."""
    track = kind()
    train, val, test = track.data(0)
    model = track.model()
    optimizer = torch.optim.Adam(model.parameters(), **CONFIG)  # type: ignore[arg-type]

    def batches() -> Iterable[Any]:
        if isinstance(train, Dataset):
            return DataLoader(train, track.batch_size, shuffle=True, num_workers=track.loader_workers)
        return (
            (train[0][rows], train[1][rows]) for rows in torch.randperm(len(train[0])).split(track.batch_size)
        )

    @torch.no_grad()
    def score(split: tuple[Tensor, Tensor]) -> float:
        model.eval()
        parts = zip(*(tensor.split(track.batch_size) for tensor in split), strict=True)
        mean = torch.cat([track.criterion(model(x), y) for x, y in parts]).mean().item()
        model.train()
        return mean

    step = 0
    while step < track.steps:
        for x, y in batches():
            optimizer.param_groups[0]["lr"] = CONFIG["lr"] * track.lr_scale(step / track.steps)
            optimizer.zero_grad()
            track.criterion(model(x), y).mean().backward()
            optimizer.step()
            if (step := step + 1) % track.validate_every == 0:
                score(val)
            if step == track.steps:
                break
    score(test)
    return sum(weight.numel() for weight in model.parameters())


def reference() -> Callable[[Any], int]:
    """Return a function that makes a confirmation run, ready for checkpoints as it is in a sweep."""
    from raybench.jobs import CheckpointPlan, RunSpec
    from raybench.training.checkpoints.checkpointer import Checkpointer
    from raybench.training.context import RunContext
    from raybench.training.factory import RunFactory
    from raybench.training.reference import train_run

    def train(kind: Any) -> int:
        factory, spec, context = RunFactory(kind), RunSpec("run", CONFIG, 1), RunContext("run")
        with tempfile.TemporaryDirectory() as folder:
            wanted: dict[str, Any] = {"score_test": True, "curve": True, "context": context}
            saver = Checkpointer(CheckpointPlan(folder, 600), factory, context)
            return saver.around(lambda **given: train_run(factory, spec, **wanted, **given)).parameters or 0

    return train


def measure_here(side: str, workers: int | None, steps: int) -> dict[str, float]:
    torch.set_num_threads(1)
    torch.optim.Adam([nn.Parameter(torch.zeros(1))]).zero_grad()  # This imports torch's compiler.
    train = plain if side == "plain" else reference()
    SlowData.loader_workers, Transformer.steps, Transformer.validate_every = workers or 0, steps, steps // 5
    wall, cpu = time.perf_counter(), time.process_time()
    parameters = train(Transformer if workers is None else SlowData)
    return {
        "wall": time.perf_counter() - wall,
        "cpu": time.process_time() - cpu,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        / (1 << (20 if sys.platform == "darwin" else 10)),
        "parameters": parameters,
    }


def medians(workers: int | None, steps: int, repeats: int) -> list[dict[str, float]]:
    """Return the figures of the plain loop and of the reference loop."""
    found: dict[str, list[dict[str, float]]] = {"plain": [], "reference": []}
    for repeat in range(repeats):
        for side in sorted(found, reverse=repeat % 2 == 1):
            command = [sys.executable, __file__, "--here", json.dumps([side, workers, steps])]
            found[side].append(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
    return [{key: statistics.median(run[key] for run in runs) for key in runs[0]} for runs in found.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--only", choices=["model", "loader"])
    parser.add_argument("--here", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.here:
        print(json.dumps(measure_here(*json.loads(given.here))))
        return
    if given.only != "loader":
        theirs, ours = medians(None, given.steps, given.repeats)
        print(f"{ours['parameters']:,.0f} parameters, {given.steps} steps")
        for key, name in (("cpu", "CPU seconds"), ("peak", "peak megabytes")):
            print(
                f"{name}: plain {theirs[key]:.1f}, reference {ours[key]:.1f}, {ours[key] / theirs[key]:.3f}x"
            )
    if given.only != "model":
        without, loaded = (medians(workers, given.steps, given.repeats) for workers in (0, WORKERS))
        for name, before, after in zip(("DataLoader", "reference"), without, loaded, strict=True):
            times = f"{before['wall']:.2f} s, and {after['wall']:.2f} s with {WORKERS} workers"
            print(f"{name}: {times}, {before['wall'] / after['wall']:.2f}x faster")


if __name__ == "__main__":
    main()
