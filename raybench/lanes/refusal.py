"""This module defines the error that refuses lanes, and finds the line of the user's code to blame."""

import inspect
import os
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

from raybench.plugins.intervention import HOOKS, Intervention, overrides
from raybench.plugins.locations import is_users
from raybench.plugins.track import Track


class Refused(Exception):
    """Lanes cannot replay this code faithfully, so it must take the reference loop. The message says why."""


def line_of(frame: FrameType, line: int) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{line}"


def _innermost(frames: Iterable[tuple[FrameType, int]]) -> str:
    for frame, line in frames:
        if (
            frame.f_globals.get("__name__") == f"{__package__}.trace.tracing"
            and frame.f_code.co_name == "trace"
        ):
            break
        if is_users(frame.f_code.co_filename):
            return line_of(frame, line)
    return "the track or the idea"


def users_line(error: BaseException | None = None) -> str:
    """Return the file and line of the user's code that is running now, or that raised `error`."""
    if error is None:
        return _innermost(traceback.walk_stack(sys._getframe()))
    return _innermost(reversed(list(traceback.walk_tb(error.__traceback__))))


def hooks_line(idea: type[Intervention]) -> str:
    """Return the line of the idea's first hook, to blame when no single line is known to be at fault."""
    hooks = [inspect.unwrap(getattr(idea, hook)) for hook in HOOKS if overrides(idea, hook)]
    codes = [hook.__code__ for hook in hooks if hasattr(hook, "__code__")]
    return f"{os.path.basename(codes[0].co_filename)}:{codes[0].co_firstlineno}" if codes else "the track"


def check_track(track: type[Track]) -> None:
    """Refuse a track that asks for a part of the reference loop which lanes do not reproduce."""
    settings = [name for name in ("autocast", "compile", "micro_batch_size") if getattr(track, name)]
    if settings := settings + ["counted"] * (track.counted is not Track.counted):
        raise Refused(f"the track sets `{settings[0]}`, which only the reference loop has")
