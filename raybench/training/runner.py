"""The interface that every way to train implements."""

from collections.abc import Iterator
from typing import Protocol

from raybench.jobs import Check, Checked, RunResult, SmokeResult, SmokeRun, Train
from raybench.training.context import JobContext


class Runner(Protocol):
    """A way to train one arm: the reference loop, lanes, or a user's function.

    A runner works in a process that serves only its arm. It may raise anything, and the caller turns the
    exception into a `Failure`.
    """

    def check(self, job: Check, context: JobContext) -> Checked:
        """Find out, without finishing a run, whether the arm can be trained and with which kernels."""

    def smoke_run(self, job: SmokeRun, context: JobContext) -> SmokeResult:
        """Train briefly for `raybench check`, and return a hash of each outcome."""

    def train(self, job: Train, context: JobContext) -> Iterator[RunResult]:
        """Train the job's runs in their order, and yield each result as soon as it is known."""
