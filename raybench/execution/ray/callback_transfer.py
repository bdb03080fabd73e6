"""Carries the user's Tune callbacks to the Ray driver, and what they have recorded back again."""

import logging
import os
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from raybench.errors import InputError
from raybench.execution.ray.messages import CallbackStates, UseCallbacks

log = logging.getLogger(__name__)


def packed(callbacks: Sequence[Any], folder: Path) -> UseCallbacks:
    """Check the callbacks, and return the message that hands them over."""
    from ray import cloudpickle, tune

    for callback in callbacks:
        if not isinstance(callback, tune.Callback):
            raise InputError(
                f"`callbacks` holds {repr(callback)[:80]}, which is not a Tune callback.",
                "Give instances of ray.tune.Callback, as in callbacks=[CSVLoggerCallback()].",
            )
    try:
        content = cloudpickle.dumps(list(callbacks))
    except Exception as error:
        raise InputError(
            f"The callbacks run in another process, and cannot be pickled for it: {error}.",
            "Open files and connections in the callback's `setup`, and not in `__init__`.",
        ) from error
    return UseCallbacks(content, list(map(os.path.abspath, sys.path)), os.getcwd(), str(folder))


def states_of(callbacks: Sequence[Any]) -> CallbackStates:
    """Pickle each attribute that can be pickled. An open file, for one, stays behind."""
    from ray import cloudpickle

    states: list[dict[str, bytes]] = [{} for _ in callbacks]
    for callback, state in zip(callbacks, states, strict=True):
        for name, value in vars(callback).items():
            with suppress(Exception):
                state[name] = cloudpickle.dumps(value)
    return CallbackStates(states)


def restore(callbacks: Sequence[Any], returned: CallbackStates) -> None:
    """Give the user's own callback objects the attributes that their copies ended with."""
    for callback, state in zip(callbacks, returned.states, strict=True):
        for name, content in state.items():
            try:
                value = pickle.loads(content)
            except Exception as error:
                log.info("%s.%s was not copied back: %r", type(callback).__name__, name, error)
                continue
            # The caller may hold the list or the dict that it gave to the callback.
            held = vars(callback).get(name)
            if isinstance(held, list) and isinstance(value, list):
                held[:] = value
            elif isinstance(held, dict) and isinstance(value, dict):
                held.clear()
                held.update(value)
            else:
                vars(callback)[name] = value
