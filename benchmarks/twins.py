"""Real training of two identical trainers, where every claim is false.

python -m benchmarks.twins [--repeats 1000]

Each trainer fits a small network by SGD, over a grid of rate × decay. The two share each seed's data, but
draw their own initial weights and batches. With the same draws every difference would be exactly zero.
"""

import argparse
from functools import cache

import numpy as np

from benchmarks.calibration import CLAIMS, share
from benchmarks.simulation import Unchecked, run_campaign
from raybench.plugins.space import Config, Grid, canonical
from raybench.protocol.design import Design
from raybench.protocol.needs import Need, Scores
from raybench.protocol.outcome import ROLES, Outcome
from raybench.protocol.plan import Plan

GRID = {"rate": Grid([0.01, 0.03, 0.1, 0.3]), "decay": Grid([0.0, 0.001, 0.01, 0.1])}
PLAN = Plan(GRID, GRID, descends=False)
INPUTS, HIDDEN, TRAINING_ROWS, HELD_OUT_ROWS, BATCH, STEPS = 5, 12, 96, 200, 16, 80


class Twins:
    """One repeat of the study, with data and random draws that no other repeat shares."""

    def __init__(self, repeat: int) -> None:
        self.repeat = repeat
        self.trained: dict[tuple[str, str, str, int], float] = {}
        self._rows = cache(self._draw_rows)
        self._start = cache(self._draw_start)

    def sweep(self, design: Design) -> Outcome:
        return run_campaign(PLAN, design, lambda _, need: self.scores(need))[0]

    def scores(self, need: Need) -> Scores:
        key = (need.role, need.phase, canonical(need.config))
        if new := [seed for seed in need.seeds if (*key, seed) not in self.trained]:
            errors = self._train(need.role, need.config, new, held_out=1 + (need.phase == "confirm"))
            self.trained.update(zip([(*key, seed) for seed in new], errors.tolist(), strict=True))
        return Scores([self.trained[*key, seed] for seed in need.seeds])

    def _draw_rows(self, seed: int, split: int) -> tuple[np.ndarray, np.ndarray]:
        generator = np.random.default_rng([self.repeat, seed, 0, split])
        x = generator.standard_normal((HELD_OUT_ROWS if split else TRAINING_ROWS, INPUTS))
        y = np.sin(2 * x[:, :1]) + x[:, 1:2] * x[:, 2:3] / 2 + generator.standard_normal((len(x), 1)) / 2
        return x, y

    def _draw_start(self, role: str, seed: int) -> tuple[np.ndarray, ...]:
        generator = np.random.default_rng([self.repeat, seed, 1, ROLES.index(role)])
        first = generator.standard_normal((INPUTS, HIDDEN)) / INPUTS**0.5
        second = generator.standard_normal((HIDDEN, 1)) / HIDDEN**0.5
        rows = generator.integers(TRAINING_ROWS, size=(STEPS, BATCH))
        x, y = self._rows(seed, 0)
        return first, second, x[rows], y[rows]

    @np.errstate(all="ignore")
    def _train(self, role: str, config: Config, seeds: list[int], held_out: int) -> np.ndarray:
        """Return the held-out MSE on each seed. The seeds train together, along the first axis."""
        first, second, xs, ys = map(np.stack, zip(*(self._start(role, seed) for seed in seeds), strict=True))
        for step in range(STEPS):
            x, rate = xs[:, step], config["rate"] * (1 - step / STEPS)
            hidden = np.maximum(x @ first, 0)
            error = (hidden @ second - ys[:, step]) * (2 / BATCH)
            first -= rate * (x.mT @ (error * second.mT * (hidden > 0)) + config["decay"] * first)
            second -= rate * (hidden.mT @ error + config["decay"] * second)
        x, y = map(np.stack, zip(*(self._rows(seed, held_out) for seed in seeds), strict=True))
        return np.square(np.maximum(x @ first, 0) @ second - y).mean((1, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1000)
    repeats = parser.parse_args().repeats
    designs = {"No cross-check": Unchecked(), "Default": Design()}
    claims, runs = dict.fromkeys(designs, 0), dict.fromkeys(designs, 0)
    for repeat in range(repeats):
        # The second design needs all the runs of the first, and trains only the rest.
        twins = Twins(repeat)
        for name, design in designs.items():
            claims[name] += twins.sweep(design).verdict in CLAIMS
            runs[name] += len(twins.trained)
    print("| Protocol | Repeats | False claims (95% interval) | Mean runs |\n|---|---|---|---|")
    for name in designs:
        print(f"| {name} | {repeats} | {share(claims[name], repeats)} | {runs[name] / repeats:.0f} |")


if __name__ == "__main__":
    main()
