"""Carries checkpoints between a cluster's nodes and the driver's machine, which share no files.

They travel in pieces, through the node agents, on threads that hold up no job.
"""

import json
import logging
import os
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from ray.exceptions import RayError

log = logging.getLogger(__name__)

PIECE_BYTES = 16 << 20
TRANSFERS_AT_ONCE = 4

Caller = Callable[..., Any]
"""Calls a function on some machine."""


def folder_beside(fork_server: str) -> Path:
    """Return where a node keeps its checkpoints."""
    return Path(fork_server).with_name("checkpoints")


def _step_of(file: Path) -> int:
    with suppress(OSError, BadZipFile), ZipFile(file) as archive:
        return json.loads(archive.comment)["step"]
    return -1


def _read_piece(file: Path, link: Path, offset: int) -> bytes:
    """Read through a link of this transfer's own, since the run may replace the file meanwhile."""
    if not offset:
        os.link(file, link)
    with link.open("rb") as content:
        content.seek(offset)
        piece = content.read(PIECE_BYTES)
    if len(piece) < PIECE_BYTES:
        link.unlink()
    return piece


def _write_piece(file: Path, draft: Path, piece: bytes, offset: int) -> None:
    """Write a piece. The file appears with the last, which is short."""
    draft.parent.mkdir(exist_ok=True)
    with draft.open("r+b" if offset else "wb") as content:
        content.seek(offset)
        content.write(piece)
    if len(piece) < PIECE_BYTES:
        draft.replace(file)


def _here(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _copy(at_source: Caller, source: Path, at_target: Caller, target: Path) -> None:
    """Copy a checkpoint, unless the target has one that is as far on."""
    suffix, offset = f".{uuid.uuid4().hex}", 0
    link, draft = source.with_suffix(suffix), target.with_suffix(suffix)
    try:
        if at_source(_step_of, source) <= at_target(_step_of, target):
            return
        while not offset % PIECE_BYTES:
            piece = at_source(_read_piece, source, link, offset)
            at_target(_write_piece, target, draft, piece, offset)
            offset += len(piece) or 1
    except (OSError, RayError) as error:
        log.warning("The checkpoint of run %.8s was not copied: %s", source.name, str(error).splitlines()[-1])
        for at, leftover in ((at_source, link), (at_target, draft)):
            with suppress(OSError, RayError):
                at(os.unlink, leftover)


class Courier:
    """Copies checkpoints in the background. Of those that wait, only a run's latest is copied."""

    def __init__(self) -> None:
        self._collecting = ThreadPoolExecutor(TRANSFERS_AT_ONCE)
        self._delivering = ThreadPoolExecutor(TRANSFERS_AT_ONCE)
        self._latest: dict[Path, Any] = {}

    def collect(self, on_node: Caller, source: Path, target: Path) -> None:
        """Have a checkpoint that a run has just saved copied to this machine."""
        earlier = self._latest.get(target)
        was_dropped = earlier is not None and earlier[0].cancel()
        # One that has begun must end first, or it could replace a later checkpoint.
        running = earlier and (earlier[1] if was_dropped else earlier[0])

        def copy() -> None:
            if running:
                running.exception()
            _copy(on_node, source, _here, target)

        self._latest[target] = self._collecting.submit(copy), running

    def deliver(self, on_node: Caller, sources: list[Path], folder: Path) -> Future[None]:
        """Have checkpoints copied to a node's folder. A run whose checkpoint does not arrive starts again."""

        def copy() -> None:
            for source in sources:
                _copy(_here, source, on_node, folder / source.name)

        return self._delivering.submit(copy)
