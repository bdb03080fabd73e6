"""The actors of the pool, which perform every job but tuning."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raybench.execution.ray.task import Task, TaskOutput


@ray.remote(num_cpus=0)
class PoolWorker:
    """Performs one task at a time. It reserves nothing, since a standby trial holds its device for it."""

    def start(self, task: Task) -> str:
        """Take a task, and return this actor's id."""
        self._outputs = task.outputs()
        return ray.get_runtime_context().get_actor_id()

    def read(self) -> TaskOutput:
        return next(self._outputs)


def actor_on(node: str, actor_class: Any, **options: Any) -> Any:
    """Start an actor on the node with this id, and on no other."""
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    return actor_class.options(scheduling_strategy=there, **options).remote()
