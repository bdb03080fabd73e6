"""The runner that trains a pack as lanes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from raybench import lanes
from raybench.jobs import REFERENCE, Check, Checked, RunResult, Train
from raybench.plugins.space import Config
from raybench.training.context import JobContext
from raybench.training.factory import RunFactory
from raybench.training.loop import LoopRunner, loaded_arm


class LanesRunner(LoopRunner):
    """Trains all the runs of a pack at once, so they also end together."""

    def check(self, job: Check, context: JobContext) -> Checked:
        self._has_compiler = job.has_compiler
        return super().check(job, context)

    def with_kernels(
        self, checked: Checked, factory: RunFactory, configs: Sequence[Config], context: JobContext
    ) -> Checked:
        context.heartbeat()
        found = lanes.qualify(factory, configs, context.heartbeat, self._has_compiler)
        return replace(checked, message=found.reason, kernels=(*found.kernels, REFERENCE), lanes=found.lanes)

    def train(self, job: Train, context: JobContext) -> Iterator[RunResult]:
        factory = loaded_arm(job, job.arm).factory
        factory.keep_weights = job.keep_weights
        wanted = {"score_test": job.score_test, "curve": job.phase == "confirm"}
        yield from lanes.train_pack(factory, job.kernel, job.runs, tick=context.heartbeat, **wanted)
