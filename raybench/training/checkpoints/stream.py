"""Brings a streamed training split back to where a run stood, by reading its epoch again."""

import io
import zlib
from collections.abc import Iterator
from typing import NamedTuple
from zipfile import ZipFile

from raybench.plugins.data import Batch, tensors_in
from raybench.plugins.run import Run
from raybench.training.checkpoints import archive
from raybench.training.checkpoints.objects import Unsavable
from raybench.training.checkpoints.start import Start


class StreamMark(NamedTuple):
    """A place in a stream."""

    epoch_start: bytes
    """The state of the dataset, such as a generator of its own, when the epoch began."""
    checksum: int
    """Of the last batch."""


class StreamPosition:
    """Makes the marks of one run's stream, and goes back to one."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._dataset = Start({}, {"stream": run.train._dataset}, (), skip=[run.track])
        self._epoch_start: bytes | Unsavable = b""

    def begin_epoch(self) -> Iterator[Batch]:
        content = io.BytesIO()
        try:
            with ZipFile(content, "w") as file:
                archive.save(self._dataset, None, file, "stream")
            self._epoch_start = content.getvalue()
        except Unsavable as problem:
            self._epoch_start = problem
        return iter(self._run.idea.batches(self._run))

    def mark(self, batch: Batch) -> StreamMark | Unsavable:
        """Return the place after this batch, on which no step may have worked yet."""
        start = self._epoch_start
        return start if isinstance(start, Unsavable) else StreamMark(start, _checksum(batch))

    def go_to(self, mark: StreamMark) -> Iterator[Batch]:
        """Return the batches after a mark, or raise if the stream does not repeat itself up to there."""
        run, self._epoch_start = self._run, mark.epoch_start
        with ZipFile(io.BytesIO(mark.epoch_start)) as file:
            archive.load(self._dataset, file, "stream")
        fetched, run._skip = run.train.fetched, run.position - 1
        batches = iter(run.idea.batches(run))
        if _checksum(next(batches)) != mark.checksum:
            raise ValueError("the stream gave other examples when it was read again")
        run.train.fetched = fetched
        return batches


def _checksum(batch: Batch) -> int:
    return zlib.crc32(
        b"".join(tensor.detach().cpu().double().numpy().tobytes() for tensor in tensors_in(batch))
    )
