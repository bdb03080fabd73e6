"""Chooses the executor for a short call that trains a few runs of a script."""

from contextlib import ExitStack
from functools import partial

from raybench.execution.executor import Executor
from raybench.execution.local import LocalExecutor
from raybench.execution.ray.executor import RayExecutor, Settings
from raybench.protocol.comparison import Platform


class OneAtATime(LocalExecutor):
    """Trains as an embedded Ray with one slot would, and under the same ids, without the seconds it takes."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.timeout, keep=settings.keep_ray, slots=1)
        self.ray = RayExecutor(settings, partial(self.fork_server, scripts=settings.scripts))

    def platform(self) -> Platform:
        return self.ray.platform()

    def notes(self) -> list[str]:
        return self.ray.notes()


def quickest_executor(settings: Settings, stack: ExitStack) -> Executor:
    """Return an executor that `stack` closes. Only a cluster, a GPU or a flag for resources needs Ray."""
    stack.enter_context(local := OneAtATime(settings))
    placed = (settings.workers, settings.gpus_per_trial, settings.cpus_per_trial) != (None, None, None)
    if placed or settings.cluster_address or local.platform().device != "cpu":
        return stack.enter_context(local.ray)
    return local
