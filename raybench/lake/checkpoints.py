"""Keeps the latest checkpoint of each unfinished run, as `checkpoints/<run id>.signed` in the lake.

A checkpoint is a pickle, so loading one can run any code. It is therefore signed with keys that the lake does
not hold, and handed out only if a signature fits its run and every one of its bytes.
"""

import hashlib
import hmac
import os
import time
from collections.abc import Container, Sequence
from pathlib import Path, PurePosixPath
from typing import IO

from raybench.lake.lake import Lake
from raybench.lake.storage import UNFINISHED, StoredFile

CHECKPOINTS, SUFFIX = "checkpoints", ".signed"
KEPT_DAYS = 14
"""An older checkpoint is taken for that of a run which nobody will ask for again."""
DRAFT_SECONDS = 3600
SIGNATURES, SIGNATURE_BYTES = 2, 32


def stored_checkpoints(lake: Lake) -> dict[str, StoredFile]:
    """Return the lake's checkpoints, by the ids of their runs."""
    entries = lake._storage.entries(CHECKPOINTS)
    return {PurePosixPath(entry.path).stem: entry for entry in entries if entry.path.endswith(SUFFIX)}


class LakeCheckpoints:
    """Copies checkpoints between a lake and local files. A signature by any one of `keys` is accepted."""

    def __init__(self, lake: Lake, keys: Sequence[bytes]) -> None:
        self._storage = lake._storage
        self._keys = [keys[0], keys[-1]]

    def put(self, run_id: str, source: Path) -> None:
        with source.open("rb") as content, self._storage.writing(CHECKPOINTS) as draft:
            with draft.open("wb") as copy:
                digest = _copy(content, copy, os.fstat(content.fileno()).st_size)
                copy.writelines(self._signatures(run_id, digest))
            self._storage.publish(draft, _path(run_id))

    def get(self, run_id: str, target: Path) -> bool:
        """Copy a checkpoint to `target` if it is whole and ours, and return whether it was."""
        draft = target.with_suffix(UNFINISHED)
        try:
            with self._storage.open(_path(run_id)) as content, draft.open("wb") as copy:
                size = os.fstat(content.fileno()).st_size - SIGNATURES * SIGNATURE_BYTES
                ours = self._signatures(run_id, _copy(content, copy, size))
                found = [content.read(SIGNATURE_BYTES) for _ in range(SIGNATURES)]
            if is_ours := any(hmac.compare_digest(one, other) for one in ours for other in found):
                draft.replace(target)
            return is_ours
        finally:
            draft.unlink(missing_ok=True)

    def delete(self, run_id: str) -> None:
        self._storage.delete(_path(run_id))

    def delete_leftovers(self, finished: Container[str]) -> None:
        """Delete the checkpoints of finished runs, old ones, and the drafts of killed sweeps."""
        for entry in self._storage.entries(CHECKPOINTS):
            path, age = PurePosixPath(entry.path), time.time() - entry.modified / 1e9
            is_spent = path.suffix == SUFFIX and (path.stem in finished or age > KEPT_DAYS * 24 * 3600)
            if is_spent or (path.suffix == UNFINISHED and age > DRAFT_SECONDS):
                self._storage.delete(entry.path)

    def _signatures(self, run_id: str, digest: bytes) -> list[bytes]:
        return [
            hmac.digest(key, b"raybench checkpoint" + digest + run_id.encode(), "sha256")
            for key in self._keys
        ]


def _path(run_id: str) -> str:
    return f"{CHECKPOINTS}/{run_id}{SUFFIX}"


def _copy(source: IO[bytes], target: IO[bytes], size: int) -> bytes:
    """Copy `size` bytes, and return their SHA-256."""
    digest = hashlib.sha256()
    while size > 0 and (piece := source.read(min(size, 4 << 20))):
        digest.update(piece)
        target.write(piece)
        size -= len(piece)
    return digest.digest()
