"""Times a checkpoint of a sizeable model, as a share of the default interval and against `torch.save`.

python benchmarks/checkpoints.py [MILLIONS OF PARAMETERS]
"""

import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn

import raybench as rb
from raybench.engine.checkpoints import DEFAULT_SECONDS
from raybench.jobs import CheckpointPlan, RunSpec
from raybench.lake.checkpoints import LakeCheckpoints
from raybench.training.checkpoints.checkpointer import Checkpointer
from raybench.training.context import RunContext
from raybench.training.factory import RunFactory
from raybench.training.reference import train_run

LAYERS = int(sys.argv[1]) if sys.argv[1:] else 50
TIMES: dict[str, list[tuple[float, float]]] = {}


class Wide(rb.Track):
    """A million parameters to a layer, trained with Adam for three steps."""

    epochs, batch_size = 1, 4

    def data(self, seed):
        return rb.Data(*((torch.randn(12, 1000), torch.randn(12, 1000)) for _ in range(3)))

    def model(self):
        return nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(LAYERS)))

    def criterion(self, output, y):
        return (output - y).square().mean(1)


def timed(name, action):
    wall, cpu = time.perf_counter(), time.process_time()
    action()
    TIMES.setdefault(name, []).append((time.perf_counter() - wall, time.process_time() - cpu))


class Timed(Checkpointer):
    def _save(self, iterator=None):
        state = self._run.model.state_dict(), self._run.optimizer.state_dict()
        timed(
            "torch.save of the model and optimizer", partial(torch.save, state, self._file.with_name("plain"))
        )
        timed("a checkpoint, while the run waits", partial(super()._save, iterator))


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        factory, context, file = RunFactory(Wide), RunContext("run"), Path(folder, "run")
        run = partial(train_run, factory, RunSpec("run", {"lr": 1e-4}, 1), score_test=False, context=context)
        Timed(CheckpointPlan(folder, 0.0), factory, context).around(run)
        lake = LakeCheckpoints(rb.Lake(Path(folder, "lake")), [os.urandom(32)])
        timed("signing and storing it, in the background", partial(lake.put, "run", file))
        print(f"{LAYERS} million parameters, {file.stat().st_size / 1e6:.0f} MB")
    for name, times in TIMES.items():
        wall, cpu = map(statistics.median, zip(*times, strict=True))
        print(
            f"{name}: {wall:.2f} s, of CPU {cpu:.2f} s, which is {cpu / DEFAULT_SECONDS:.2%} of the interval"
        )


if __name__ == "__main__":
    main()
