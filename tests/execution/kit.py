"""Jobs for the tests of execution, also for scripts that they run in other processes."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import psutil

from raybench.execution.executor import tickets
from raybench.execution.sandbox.client import JobStream
from raybench.execution.sandbox.fork_server import ForkServer
from raybench.jobs import REFERENCE, Describe, RunResult, RunSpec, Train, Trained
from raybench.plugins.description import BASELINE, Arm

PLUGINS = Path(__file__).parent / "plugins"


class Kit:
    def __init__(self, server: ForkServer):
        [self.track] = perform(server, Describe(str(PLUGINS / "speck.py"))).tracks
        ideas = perform(server, Describe(str(PLUGINS / "troubles.py"))).ideas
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


@dataclass
class Pack:
    """A pack that was trained to its end."""

    runs: list


@dataclass
class Ended:
    job: object
    result: object
    gpus: tuple
    worker: str


def outcome(events, result):
    runs = [event for event in events if isinstance(event, RunResult)]
    return Pack(runs) if isinstance(result, Trained) else result


def stream(server, job, gpus=None, timeout=None, ticket=None):
    """Each output of a job on a fork server."""
    outputs = JobStream(server.address, next(tickets) if ticket is None else ticket, job, gpus, timeout)
    while True:
        yield (output := outputs.read())
        if output.result:
            return


def perform(server, job, gpus=None, timeout=None):
    outputs = list(stream(server, job, gpus, timeout))
    return outcome([event for output in outputs for event in output.events], outputs[-1].result)


def finish(executor, jobs):
    """Submit the jobs, and return what each gave, in their order."""
    for job in jobs:
        executor.submit(job)
    return collect(executor, jobs)


def collect(executor, jobs):
    events, ended = defaultdict(list), {}
    while len(ended) < len(jobs):
        updates = executor.wait(180)
        assert updates, "no job finished"
        for update in updates:
            key, place = id(update.job), update.place
            assert key not in ended
            events[key] += update.events
            if update.result:
                ended[key] = Ended(update.job, outcome(events[key], update.result), place.gpus, place.worker)
    return [ended[id(job)] for job in jobs]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def logged(result, name):
    return result.runs[0].curves[name][1][0]


def scores(result):
    return [(run.run_id, run.val_metric) for run in result.runs]
