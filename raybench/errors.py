"""The errors that reach users as a message and an exit code, without a traceback."""

import difflib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

FIX = "\nFix: "
"""In the detail of a failure, this sets any advice apart from the traceback."""


class Fault(NamedTuple):
    """What a program needs to act on an error: its code, and the file and the line to edit, if known."""

    code: str = ""
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class ErrorReport:
    """An error that ended a command. `message` is its cause."""

    code: str
    message: str
    fix: str
    file: str | None
    line: int | None
    exit_code: int


@dataclass(frozen=True)
class ErrorDocument:
    """What a command prints under `--json` in place of its result."""

    error: ErrorReport


class RaybenchError(Exception):
    """The work could not be finished.

    Attributes:
        cause: What happened.
        fix: What to do about it.
        code: The kind of error, as a word that programs can match.
        file: The file that is at fault, if one is.
        line: The line in it, if that is known.
    """

    exit_code = 1
    code = "failed"

    def __init__(
        self, cause: str, fix: str, code: str = "", file: str | None = None, line: int | None = None
    ) -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix
        self.code, self.file, self.line = code or self.code, file, line

    def __str__(self) -> str:
        return f"{self.cause}\n{self.fix}"

    @property
    def fault(self) -> Fault:
        """The code, the file and the line, to hand on to an error that replaces this one."""
        return Fault(self.code, self.file, self.line)

    def as_json(self) -> dict[str, Any]:
        """Return what a command prints for this error under `--json`."""
        report = ErrorReport(self.code, self.cause, self.fix, self.file, self.line, self.exit_code)
        return asdict(ErrorDocument(report))


class InputError(RaybenchError):
    """A mistake in what the user gave."""

    exit_code = 2
    code = "input"


class RunFailed(Exception):
    """A run ended with no score, in a way that has no traceback of its own."""

    def __init__(self, message: str, detail: str) -> None:
        super().__init__(message, detail)
        self.message = message
        self.detail = detail


class Unfit(Exception):
    """Raised by an idea's hook to say that the idea cannot run on this track, and why."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a fix for an unknown name: the nearest valid names, or all of them when none is near."""
    names = sorted(known)
    by_lower_case = {known_name.lower(): known_name for known_name in names}
    nearest = [
        by_lower_case[n] for n in difflib.get_close_matches(name.lower(), by_lower_case, n=3, cutoff=0.5)
    ]
    if nearest:
        return f"Did you mean {' or '.join(nearest)}?"
    return f"Choose from: {', '.join(names)}."
