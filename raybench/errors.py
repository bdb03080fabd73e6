"""The errors that reach users as a message and an exit code, without a traceback."""

import difflib
from collections.abc import Iterable


class RaybenchError(Exception):
    """The work could not be finished. `cause` says what happened and `fix` what to do about it."""

    exit_code = 1

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause}\n{self.fix}"


class InputError(RaybenchError):
    """A mistake in what the user gave."""

    exit_code = 2


class RunFailed(Exception):
    """A run ended with no score, in a way that has no traceback of its own."""

    def __init__(self, message: str, detail: str) -> None:
        super().__init__(message, detail)
        self.message = message
        self.detail = detail


class Unfit(Exception):
    """Raised by an idea's hook to say that the idea cannot run on this track, and why."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A fix for an unknown name: the nearest valid names, or all of them when none is near."""
    names = sorted(known)
    by_lower_case = {known_name.lower(): known_name for known_name in names}
    nearest = [
        by_lower_case[n] for n in difflib.get_close_matches(name.lower(), by_lower_case, n=3, cutoff=0.5)
    ]
    if nearest:
        return f"Did you mean {' or '.join(nearest)}?"
    return f"Choose from: {', '.join(names)}."
