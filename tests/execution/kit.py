"""Jobs for the tests of execution, also for scripts that they run in other processes."""

from pathlib import Path

from raybench.execution.nursery import Nursery
from raybench.jobs import REFERENCE, Describe, RunSpec, Train
from raybench.plugins.description import BASELINE, Arm

PLUGINS = Path(__file__).parent / "plugins"


class Kit:
    def __init__(self, nursery: Nursery):
        [self.track] = nursery.perform(Describe(str(PLUGINS / "speck.py"))).tracks
        ideas = nursery.perform(Describe(str(PLUGINS / "troubles.py"))).ideas
        self.arms = {BASELINE: Arm(BASELINE)} | {idea.name: Arm(idea.name, (idea,)) for idea in ideas}

    def job(self, arm=BASELINE, phase="confirm", seeds=(0,), **knobs):
        config = {"lr": 0.3, "weight_decay": 0.0, "pause": 0, **knobs}
        runs = tuple(RunSpec(f"{arm}/{seed}", config, seed) for seed in seeds)
        return Train(self.track, "cpu", self.arms[arm], REFERENCE, phase, False, runs)

    def meeting(self, room, phases, party=None):
        """Jobs that end only once `party` are at work, so that a test need not count on their speed."""
        room.mkdir(exist_ok=True)
        knobs = {"room": str(room), "party": party or len(phases)}
        return [self.job("meets", phase, [seed], **knobs) for seed, phase in enumerate(phases)]


def finish(workers, jobs):
    """Submit the jobs, and return what each gave, in their order."""
    for job in jobs:
        workers.submit(job)
    return collect(workers, jobs)


def collect(workers, jobs):
    finished = []
    while len(finished) < len(jobs):
        arrived = workers.wait(180)
        assert arrived, "no job finished"
        finished += arrived
    by_job = {id(each.job): each for each in finished}
    assert len(by_job) == len(finished) == len(jobs)
    return [by_job[id(job)] for job in jobs]


def logged(result, name):
    return result.runs[0].curves[name][1][0]


def scores(result):
    return [(run.run_id, run.val_metric) for run in result.runs]
