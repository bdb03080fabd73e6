"""Brings the default `batches` hook back to where a run stood in an epoch."""

import io
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple
from zipfile import ZipFile

from raybench.plugins.data import Batch, Split, tensors_in
from raybench.plugins.run import Run
from raybench.plugins.streamed import StreamedSplit
from raybench.training.checkpoints import archive
from raybench.training.checkpoints.objects import Unsavable
from raybench.training.checkpoints.start import Start


class EpochStart(NamedTuple):
    """What the hook read when the epoch began, which an idea may have changed since."""

    split: Split
    batch_size: int
    stream: bytes | None
    """The state of a streamed dataset, such as a generator of its own."""


class Mark(NamedTuple):
    """A place in an epoch."""

    start: EpochStart
    checksum: int | None
    """That of the last batch, if it came from a stream or a worker, whose state no checkpoint holds."""


class DataPosition:
    """Makes the marks of one run, and goes back to one."""

    def __init__(self, run: Run) -> None:
        self._run = run
        streams = isinstance(run.train, StreamedSplit)
        self._stream = Start({}, {"stream": run.train._dataset}, (), skip=[run.track]) if streams else None
        self._start: EpochStart | Unsavable

    def begin_epoch(self) -> Iterator[Batch]:
        run = self._run
        try:
            self._start = EpochStart(run.train, run.hp.batch_size, self._saved_stream())
        except Unsavable as problem:
            self._start = problem
        return iter(run.idea.batches(run))

    def _saved_stream(self) -> bytes | None:
        if not self._stream:
            return None
        with ZipFile(content := io.BytesIO(), "w") as file:
            archive.save(self._stream, None, file, "stream")
        return content.getvalue()

    @property
    def compares(self) -> bool:
        """Whether a mark holds a checksum, which is too costly to make for every batch."""
        start = self._start
        return isinstance(start, EpochStart) and bool(start.stream or start.split._reads_in_workers)

    def mark(self, batch: Batch) -> Mark | Unsavable:
        """Return the place after this batch, on which no step may have worked yet."""
        if isinstance(start := self._start, Unsavable):
            return start
        return Mark(start, _checksum(batch) if self.compares else None)

    def go_to(self, mark: Mark) -> Iterator[Batch]:
        """Return the batches after a mark, or raise if the last one before it cannot be made again."""
        run, self._start = self._run, mark.start
        now, split = (run.train, run.hp.batch_size), mark.start.split
        run.train, vars(run.hp)["batch_size"] = split, mark.start.batch_size
        if self._stream and mark.start.stream:
            with ZipFile(io.BytesIO(mark.start.stream)) as file:
                archive.load(self._stream, file, "stream")
            fetched, run._skip = split.fetched, run.position - 1
            batches = iter(run.idea.batches(run))
            repeats = _checksum(next(batches)) == mark.checksum
            split.fetched = fetched
        else:
            rows = run.order().split(mark.start.batch_size)[run.position - 1]
            repeats = mark.checksum is None or mark.checksum in map(_checksum, split._earlier_reads(rows))
            run._skip = run.position
            batches = iter(run.idea.batches(run))
            batches = chain(list(islice(batches, 1)), batches)
        run.train, vars(run.hp)["batch_size"] = now
        if not repeats:
            raise ValueError("the training data gave other examples when it was read again")
        return batches


def _checksum(batch: Batch) -> int:
    return zlib.crc32(
        b"".join(tensor.detach().cpu().double().numpy().tobytes() for tensor in tensors_in(batch))
    )
