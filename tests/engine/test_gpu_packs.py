"""A GPU computes every lane of a pack, so its packs are not split to occupy idle slots."""

import raybench as rb
from benchmarks.simulation import Idea, SimulatedExecutor, World, sweep
from raybench.jobs import Train


def test_packs_on_gpus_are_fuller_than_on_cores(tmp_path):
    class Counting(SimulatedExecutor):
        def platform(self):
            return super().platform()._replace(device=device)

        def submit(self, job):
            packs[device] += [len(job.runs)] if isinstance(job, Train) else []
            super().submit(job)

    packs = {"cpu": [], "cuda": []}
    for device in packs:
        sweep(Counting(World(0), [Idea("null")], slots=16), rb.Lake(tmp_path / device), seeds=32)
    assert sum(packs["cuda"]) == sum(packs["cpu"])
    assert (max(packs["cuda"]), len(packs["cuda"]) < len(packs["cpu"]) / 2) == (32, True)
