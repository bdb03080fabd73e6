"""What runs in a Tune trial, and the mailbox through which it gets its order."""

import asyncio
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Any, Literal

import ray
from ray import tune

from raybench.execution.ray.task import Task, TaskOutput
from raybench.jobs import Progress, RunResult, Train
from raybench.plugins.space import distinct

MAILBOX = "raybench-mailbox"
OUTPUT = "raybench_output"
"""The key under which a trial's result carries its `TaskOutput`. Users' callbacks do not see it."""

TrialOrder = Task | Literal["hand over", "quit"]
"""A trial trains a task, or ends and leaves its actor to the next trial, or ends and frees its device."""


@dataclass(frozen=True)
class Device:
    """Where Ray put a trial."""

    node: str
    gpus: tuple[str, ...]

    def __str__(self) -> str:
        return f"node {self.node[:8]}" + "".join(f", GPU {gpu}" for gpu in self.gpus)


@ray.remote(num_cpus=0, max_restarts=-1, max_concurrency=1_000_000)
class Mailbox:
    """Tells the dispatcher where each trial has started, and gives the trial the dispatcher's order."""

    def __init__(self) -> None:
        self._arrivals: asyncio.Queue[tuple[str, Device]] = asyncio.Queue()
        self._orders: dict[str, asyncio.Future[TrialOrder]] = {}

    async def check_in(self, trial_id: str, device: Device) -> TrialOrder:
        order = self._orders[trial_id] = asyncio.get_running_loop().create_future()
        self._arrivals.put_nowait((trial_id, device))
        return await order

    async def next_arrival(self) -> tuple[str, Device]:
        return await self._arrivals.get()

    async def give(self, trial_id: str, order: TrialOrder) -> None:
        if waiting := self._orders.pop(trial_id, None):
            waiting.set_result(order)


@cache
def _mailbox() -> Any:
    return ray.get_actor(MAILBOX)


class TuningTrial(tune.Trainable):
    """Holds one slot's device. It trains a tuning pack on it, or stands by while the pool uses it."""

    def setup(self, config: dict[str, Any]) -> None:
        self._outputs: Iterator[TaskOutput] | None = None
        self._scores: list[float] = []
        self._metrics: dict[str, Any] = {}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.setup(new_config)
        return True

    def step(self) -> dict[str, Any]:
        if self._outputs is None:
            device = Device(ray.get_runtime_context().get_node_id(), tuple(map(str, ray.get_gpu_ids())))
            order = ray.get(_mailbox().check_in.remote(self.trial_id, device))
            if order == "quit":
                raise RuntimeError("The sweep no longer needs this slot.")
            if order == "hand over":
                return self._done()
            self._outputs, self._metric_name = order.outputs(), order.job.track.metric_name
        output = next(self._outputs)
        for event in output.events:
            if isinstance(event, Progress | RunResult):
                self._record(event)
        return {**self._metrics, OUTPUT: output, **(self._done() if output.result else {})}

    def _record(self, event: Progress | RunResult) -> None:
        if isinstance(event, Progress):
            self._metrics |= {"step": event.step, **event.metrics}
            return
        self._scores.append(float("nan") if event.val_metric is None else event.val_metric)
        self._metrics |= {} if event.steps is None else {"step": event.steps}
        self._metrics |= dict.fromkeys((self._metric_name, "val_metric"), fmean(self._scores))

    def _done(self) -> dict[str, Any]:
        # Tune makes a folder for each trial, and they would pile up on every node.
        shutil.rmtree(self.logdir, ignore_errors=True)
        return {"done": True}


def trial_config(job: Train) -> dict[str, Any]:
    """Return a pack's config as Tune shows it. A value that differs between its runs becomes a list."""
    runs = [{**spec.config, "seed": spec.seed, "run_id": spec.run_id} for spec in job.runs]
    columns = {key: [run.get(key) for run in runs] for run in runs for key in run}
    shown = {key: values[0] if len(distinct(values)) == 1 else values for key, values in columns.items()}
    return {"track": job.track.name, "arm": job.arm.name, **shown}
