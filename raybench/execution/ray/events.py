"""The dispatcher's event loop, into which Ray's threads post the outcomes of remote calls."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import ray


class Events:
    """A queue of handlers to call."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def post(self, handler: Callable[..., None], *arguments: Any) -> None:
        self._queue.put(partial(handler, *arguments))

    def when_done(self, call: ray.ObjectRef, handler: Callable[..., None], *arguments: Any) -> None:
        """Post `handler(*arguments, outcome)`, the outcome being the call's value or its exception."""
        call.future().add_done_callback(
            lambda future: self.post(handler, *arguments, future.exception() or future.result())
        )

    def take(self, timeout: float) -> list[Callable[[], None]]:
        """Return all that has been posted, waiting up to `timeout` for the first."""
        handlers = []
        with suppress(Empty):
            handlers.append(self._queue.get(timeout=timeout))
            while True:
                handlers.append(self._queue.get_nowait())
        return handlers
