"""The dispatcher's event loop. Other threads only post to it, so its state needs no lock."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import ray


class Events:
    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def post(self, handler: Callable[..., None], *arguments: Any) -> None:
        self._queue.put(partial(handler, *arguments))

    def when_done(self, call: ray.ObjectRef, handler: Callable[..., None], *arguments: Any) -> None:
        """Post `handler(*arguments, outcome)`, the outcome being the call's value or its exception."""
        call.future().add_done_callback(
            lambda future: self.post(handler, *arguments, future.exception() or future.result())
        )

    def handle(self, timeout: float) -> None:
        """Handle all that is posted, waiting up to `timeout` for the first."""
        with suppress(Empty):
            self._queue.get(timeout=timeout)()
            while True:
                self._queue.get_nowait()()
