"""The interface that every way to train implements."""

from collections.abc import Iterator
from typing import Protocol

from raybench.jobs import Check, Checked, RunResult, SmokeResult, SmokeRun, Train, Trained
from raybench.training.context import JobContext


class Runner(Protocol):
    """A way to train one arm: the reference loop, lanes, a trainer or a script.

    A runner works in a process that serves only its arm. It may raise anything, and the caller turns the
    exception into a `Failure`.
    """

    def check(self, job: Check, context: JobContext) -> Checked:
        """Find out, without finishing a run, whether the arm can be trained and with which kernels."""

    def smoke_run(self, job: SmokeRun, context: JobContext) -> SmokeResult:
        """Train briefly for `raybench check`, and return a hash of each outcome."""

    def train(self, job: Train, context: JobContext) -> Iterator[RunResult]:
        """Train the job's runs in their order, and yield each result as soon as it is known."""


def perform_with(
    runner: Runner, job: Check | SmokeRun | Train, context: JobContext
) -> Checked | SmokeResult | Trained:
    """Have a runner perform a job. Each finished run is sent to `context` on the way."""
    if isinstance(job, Check):
        return runner.check(job, context)
    if isinstance(job, SmokeRun):
        return runner.smoke_run(job, context)
    for result in runner.train(job, context):
        context.send(result)
    return Trained()
