"""A sweep's progress on standard error: a live bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from raybench.execution.executor import Info
from raybench.report.escaping import one_line

LINE_SECONDS = 5.0


@dataclass(frozen=True)
class Status:
    trained: int
    cached: int
    remaining: int
    decided: int
    comparisons: int
    seconds_left: float | None

    def __str__(self) -> str:
        parts = [f"{self.decided} of {self.comparisons} decided", f"{self.trained:,} runs trained"]
        parts += [f"{self.cached:,} from the lake"] if self.cached else []
        if self.remaining and self.seconds_left is not None:
            parts.append(f"about {duration(self.seconds_left)} left")
        return ", ".join(parts)


def duration(seconds: float) -> str:
    for size, unit in ((86_400, "days"), (3_600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(1, round(seconds))} s"


def _note(text: str) -> str:
    return one_line(text if isinstance(text, Info) else f"Warning: {text}")


@contextmanager
def watching(*, quiet: bool) -> Iterator[Callable[[Status | str], None]]:
    """A function to call with each new status, and with notes for the user. `quiet` keeps only the notes."""
    with _bar() if sys.stderr.isatty() and not quiet else _lines(quiet) as show:
        yield show


@contextmanager
def _lines(quiet: bool) -> Iterator[Callable[[Status | str], None]]:
    due, last = 0.0, ""

    def show(news: Status | str) -> None:
        nonlocal due, last
        if isinstance(news, str):
            print(_note(news), file=sys.stderr, flush=True)
        elif not quiet and news.remaining and time.monotonic() >= due and str(news) != last:
            # The longer a sweep has run, the less often a line is worth reading.
            due = time.monotonic() + min(60.0, LINE_SECONDS + (time.monotonic() - started) / 20)
            last = str(news)
            print(last, file=sys.stderr, flush=True)

    started = time.monotonic()
    yield show


@contextmanager
def _bar() -> Iterator[Callable[[Status | str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
    from rich.text import Text

    columns = SpinnerColumn(), BarColumn(20), TextColumn("{task.description}")
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("starting", total=None)

        def show(news: Status | str) -> None:
            if isinstance(news, str):
                bar.console.print(
                    Text(_note(news), "" if isinstance(news, Info) else "yellow"), soft_wrap=True
                )
            elif news.trained:
                bar.update(
                    task, description=str(news), completed=news.trained, total=news.trained + news.remaining
                )

        yield show
