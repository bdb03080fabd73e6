"""Real training with ideas whose speed-up is known, on many independent draws of a small task.

python -m benchmarks.speedups_trained [--draws 20] [--protocol lean]
"""

import argparse
import math
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import raybench as rb

TRACK = """
import math

import torch
from torch import nn

import raybench as rb


class Waves(rb.Track):
    epochs = 4
    draw = 0
    grid = {"lr": [0.01, 0.03, 0.1]}

    def data(self, seed):
        generator = torch.Generator().manual_seed(seed % 2**40 * 1000 + self.draw)
        x = torch.randn(3, 512, 4, generator=generator)
        y = (2 * x[..., :1]).sin() + x[..., 1:2] * x[..., 2:3]
        return rb.Data(*zip(x, y))

    def model(self):
        torch.rand(1000 * self.draw + 1)
        return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))

    def criterion(self, output, y):
        return (output - y).square().mean(1)

    def lr_scale(self, progress):
        return (1 + math.cos(math.pi * progress)) / 2
"""
IDEAS = """
import raybench as rb


class Nothing(rb.Intervention):
    pass


class Twice(rb.Intervention):
    space = {"epochs": [8]}


class Redrawn(rb.Intervention):
    def model(self, run, model):
        return run.track.model()


class RedrawnTwice(Redrawn):
    space = {"epochs": [8]}
"""
TRUTHS = {"nothing": 1, "twice": 2, "redrawn": 1, "redrawn_twice": 2}
"""The first two repeat the baseline's runs exactly. The others start from other weights, and are noisy."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--protocol", default="default")
    arguments = parser.parse_args()
    found = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        track, ideas = Path(folder, "waves.py"), Path(folder, "known.py")
        track.write_text(TRACK)
        ideas.write_text(IDEAS)
        for draw in range(arguments.draws):
            for document in rb.sweep(
                ideas,
                track=track,
                grid={"draw": draw},
                speedup=True,
                allow="unequal_budget",
                protocol=arguments.protocol,
                lake=Path(folder, f"lake-{draw}"),
                quiet=True,
            ):
                found[document["idea"]].append(document["bench_report"]["comparison"]["speedup"])
    print("| Idea | Truth | Covered | Median estimate | High end / low end | Said to save steps |")
    for idea, truth in TRUTHS.items():
        ends = [(low or 0, high or math.inf) for low, high in (speedup["ci95"] for speedup in found[idea])]
        cells = (
            f"{sum(low <= truth <= high for low, high in ends)} of {len(ends)}",
            f"{median(speedup['estimate'] or math.inf for speedup in found[idea]):.2f}",
            f"{median(high / low if low else math.inf for low, high in ends):.2f}",
            sum("steps" in speedup["saves"] for speedup in found[idea]),
        )
        print("| " + " | ".join(map(str, (idea, truth, *cells))) + " |")


if __name__ == "__main__":
    main()
