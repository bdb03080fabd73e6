"""Keeps the log of a sweep in its lake, as `logs/<sweep id>.log`."""

import logging
import sys
import time
from contextlib import suppress
from pathlib import Path

from raybench.cache import cache_folder
from raybench.errors import RaybenchError
from raybench.lake import Lake
from raybench.lake.logs import LOGS
from raybench.report.escaping import one_line

UPLOAD_SECONDS = 60

logging.getLogger("raybench").addHandler(logging.NullHandler())


def local_logs_folder(lake: Lake) -> Path:
    """Return where a running sweep writes its logs, which is in the cache if the lake is on S3."""
    return cache_folder() / LOGS if "://" in lake.location else Path(lake.location, LOGS)


class _Formatter(logging.Formatter):
    """Stamps lines in UTC, and keeps users' text from holding a terminal's control codes."""

    converter = staticmethod(time.gmtime)

    def format(self, record: logging.LogRecord) -> str:
        return "\n    ".join(map(one_line, super().format(record).splitlines()))


class _Handler(logging.StreamHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore a full disk. The sweep reports that itself when it cannot store a result."""


class SweepLog:
    """Sends all that raybench logs to the sweep's file, and with `verbose` to standard error too."""

    def __init__(self, lake: Lake, sweep_id: str, *, verbose: bool) -> None:
        self._lake = lake
        self._path = local_logs_folder(lake) / f"{sweep_id}.log"
        self._handlers: list[logging.Handler] = [_Handler(sys.stderr)] if verbose else []
        self._next_upload = 0.0

    def __enter__(self) -> "SweepLog":
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("w", encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise RaybenchError(
                f"Cannot write the log {self._path}: {error.strerror}.", "Check the disk and its permissions."
            ) from None
        self._handlers.append(_Handler(self._file))
        logger = logging.getLogger("raybench")
        self._settings = logger.level, logger.propagate
        logger.setLevel(logging.DEBUG)
        logger.propagate = False
        for handler in self._handlers:
            handler.setFormatter(_Formatter("%(asctime)s %(levelname)-7s %(message)s"))
            logger.addHandler(handler)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        logger = logging.getLogger("raybench")
        if error:
            logger.error("The sweep stopped: %s", str(error) or type(error).__name__)
        for handler in self._handlers:
            logger.removeHandler(handler)
        logger.setLevel(self._settings[0])
        logger.propagate = self._settings[1]
        with suppress(OSError):
            self._file.close()
        if "://" in self._lake.location:
            with suppress(RaybenchError, OSError):
                self._upload()
                self._path.unlink()

    def sync(self) -> None:
        """Copy the log to a lake on S3, about once a minute."""
        if "://" in self._lake.location and time.monotonic() >= self._next_upload:
            self._next_upload = time.monotonic() + UPLOAD_SECONDS
            self._upload()

    def _upload(self) -> None:
        self._lake.put_file(f"{LOGS}/{self._path.name}", self._path.read_bytes())
