"""A nursery that starts on first need, and in a notebook stays warm for the next call."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from raybench.errors import InputError
from raybench.execution.nursery import Nursery

_kept: list[tuple[object, Nursery]] = []


class LazyNursery:
    """Started by its first user, since a sweep whose results are all in the lake needs none."""

    def __init__(self, *, keep: bool) -> None:
        self.on_start: Callable[[], None] = lambda: None
        self._keep = keep
        self._nursery: Nursery | None = None
        self._lock = threading.Lock()
        # All that a nursery inherits, and so all that a kept one must share with this call.
        self._setting = (os.getcwd(), dict(os.environ), list(sys.path))

    def __call__(self) -> Nursery:
        with self._lock:
            if self._nursery is None:
                self._nursery = self._take_kept() or Nursery()
                self.on_start()
            return self._nursery

    def __enter__(self) -> "LazyNursery":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._nursery is None:
            return
        # After a mistake in the input it is as good as new. After anything else it may be the cause.
        if self._keep and not _kept and (error is None or isinstance(error, InputError)):
            _kept.append((self._setting, self._nursery))
        else:
            self._nursery.close()

    def _take_kept(self) -> Nursery | None:
        with suppress(IndexError):
            setting, nursery = _kept.pop()
            if setting == self._setting and os.path.exists(nursery.address):
                return nursery
            nursery.close()
        return None
