"""Do lanes and the reference loop give the same distribution of results, where training is chaotic?

    python benchmarks/training_seeds.py [--seeds 32] [--first-seed 101] [--only Mlp]

It trains MNIST-1D's MLP and CNN for 6,000 steps both ways, on the same seeds, and trains some runs again in
other packs. It fails if a result depends on its pack, or if the two ways differ at a joint level of 5%.
"""

import argparse
import math
import sys
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import stats
from training import MNIST_1D, Case, qualify

from raybench import lanes
from raybench.jobs import RunResult, RunSpec
from raybench.lanes.packs import best_kernel
from raybench.training.reference import train_run

FIGURES = ("validation error", "log of last loss", "weight norm")
TESTS = {"paired t": stats.ttest_rel, "Kolmogorov-Smirnov": stats.ks_2samp, "Levene": stats.levene}
LEVEL = 0.05 / (len(MNIST_1D) * len(FIGURES) * len(TESTS))


def figures(result: RunResult) -> list[Any]:
    return [result.val_metric, math.log(result.curves["train_loss"][1][-1]), result.weight_norm]


def in_lanes(case: Case, specs: list[RunSpec]) -> list[RunResult]:
    """Train one pack, and exit if two of its runs give other results alone or beside other knobs."""
    factory = case.factory()
    qualify(factory, case.config)

    def train(specs: list[RunSpec]) -> list[RunResult]:
        kernel = best_kernel(factory.device)
        results = lanes.train_pack(factory, kernel, specs, score_test=False, curve=False, tick=lambda: None)
        return [replace(result, seconds=0) for result in results]

    results, diverging = train(specs), RunSpec("", {**case.config, "lr": 1e30}, 0)
    if [*train(specs[-1:]), train([diverging, specs[0]])[1]] != [results[-1], results[0]]:
        sys.exit(f"{case.idea}: a result depends on its pack")
    return results


def agree(name: str, ours: list[list[float]], theirs: list[list[float]]) -> bool:
    """Print each figure's two distributions, and return whether no test tells them apart."""
    smallest = 1.0
    for figure, one, other in zip(FIGURES, np.transpose(ours), np.transpose(theirs), strict=True):
        chances = {test: function(one, other).pvalue for test, function in TESTS.items()}
        low, high = stats.ttest_rel(one, other).confidence_interval()
        print(
            f"{name} {figure:17}lanes {one.mean():.4f} ± {one.std(ddof=1):.4f}",
            f"reference {other.mean():.4f} ± {other.std(ddof=1):.4f}",
            f"difference {low:+.4f} to {high:+.4f}",
            *(f"{test} p={chance:.2f}" for test, chance in chances.items()),
            sep="   ",
            flush=True,
        )
        smallest = min(smallest, *chances.values())
    return smallest > LEVEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=32)
    parser.add_argument("--first-seed", type=int, default=101)
    parser.add_argument("--only", choices=[case.idea for case in MNIST_1D])
    options = parser.parse_args()
    torch.set_num_threads(1)
    agreed = True
    for case in (case for case in MNIST_1D if options.only in (None, case.idea)):
        specs = [RunSpec("", case.config, options.first_seed + k) for k in range(options.seeds)]
        ours, factory = in_lanes(case, specs), case.factory()
        theirs = [train_run(factory, spec, score_test=False) for spec in specs]
        agreed &= agree(case.idea, [*map(figures, ours)], [*map(figures, theirs)])
    if not agreed:
        sys.exit("Lanes and the reference loop differ.")


if __name__ == "__main__":
    main()
