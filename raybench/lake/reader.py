"""Reads a table's files into a consistent snapshot, while other processes write or compact them."""

import io
import logging
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any

import polars as pl

from raybench.errors import RaybenchError
from raybench.lake import files
from raybench.lake.schemas import TableSchema
from raybench.lake.storage import Storage, StoredFile

log = logging.getLogger("raybench.lake")

DECODED_BELOW = 32 << 10
"""Parsing the footer of so small a file costs more than keeping its rows."""
HELD_OPEN_ABOVE = 8 << 20
ONE_LISTING = 100
"""Fewer names than this come from one call of the file system or the store, which is atomic."""
NAMED_AT_ONCE = 10


@dataclass(frozen=True)
class Problem:
    """A file that is left out of its table, and the reason."""

    path: str
    reason: str


@dataclass(frozen=True)
class Snapshot:
    """The files that a table had at one moment, and their rows, with one row for each key."""

    entries: frozenset[StoredFile]
    rows: pl.LazyFrame


class TableReader:
    """A reader of one table, which fetches each file once however often the table is scanned."""

    def __init__(self, storage: Storage, table: TableSchema) -> None:
        self._storage, self._table = storage, table
        self._empty = pl.DataFrame(schema=pl.Schema(table.schema))
        self._lock = threading.Lock()
        self._decoded: tuple[frozenset[StoredFile], pl.DataFrame] = frozenset(), self._empty
        self._encoded: dict[StoredFile, bytes | IO[bytes]] = {}
        self._unusable: dict[StoredFile, str] = {}
        self._latest = Snapshot(frozenset(), self._empty.lazy())
        weakref.finalize(self, _close, self._encoded.values())

    @property
    def problems(self) -> list[Problem]:
        """The damaged and foreign files that the last snapshot left out."""
        return [Problem(entry.path, reason) for entry, reason in sorted(self._unusable.items())]

    def snapshot(self, wanted: Callable[[str], bool] = files.is_table_file) -> Snapshot:
        """List the table's files, load those that are new, and return the rows of the `wanted` ones."""
        with self._lock:
            while True:
                listed = {entry for entry in self._list() if wanted(entry.path)}
                self._forget_all_but(listed)
                # A file that has gone was merged into one that the next listing shows.
                if self._load(listed - self._held() - self._unusable.keys()):
                    break
            if self._held() != self._latest.entries:
                self._latest = Snapshot(self._held(), earliest_rows(self._all_rows(), self._table.key))
            return self._latest

    def _held(self) -> frozenset[StoredFile]:
        return self._decoded[0].union(self._encoded)

    def _list(self) -> set[StoredFile]:
        """A long listing can miss both a merged file and its inputs, so repeat it until none goes."""
        listed = set(self._storage.entries(self._table.name))
        while len(listed) >= ONE_LISTING:
            before, listed = listed, set(self._storage.entries(self._table.name))
            if all(entry in listed for entry in before if files.is_table_file(entry.path)):
                break
        return listed

    def _forget_all_but(self, listed: set[StoredFile]) -> None:
        if not self._decoded[0] <= listed:
            self._decoded = frozenset(), self._empty
        _close([self._encoded.pop(entry) for entry in self._encoded.keys() - listed])
        self._unusable = {entry: reason for entry, reason in self._unusable.items() if entry in listed}

    def _load(self, entries: set[StoredFile]) -> bool:
        """Load new files. Return False if one of them has gone since it was listed."""
        ordered = sorted(entries)
        if self._storage.readers > 1 and len(ordered) > 1:
            pool = ThreadPoolExecutor(self._storage.readers)
            try:
                contents = list(pool.map(self._fetch, ordered))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
        else:
            contents = [self._fetch(entry) for entry in ordered]
        small: dict[StoredFile, bytes] = {}
        for entry, content in zip(ordered, contents, strict=True):
            if isinstance(content, bytes) and entry.size < DECODED_BELOW:
                small[entry] = content
            elif isinstance(content, str):
                self._unusable[entry] = content
            elif content is not None:
                self._encoded[entry] = content
        if small:
            rows = pl.concat([self._decoded[1], self._scan(list(small.values())).collect()], rechunk=True)
            self._decoded = self._decoded[0].union(small), rows
        self._warn([entry for entry in ordered if entry in self._unusable])
        return None not in contents

    def _fetch(self, entry: StoredFile) -> bytes | IO[bytes] | str | None:
        """A sound file's content, why it is unusable, or None if it has gone."""
        file = None
        try:
            file = self._storage.open(entry.path)
            if entry.size > HELD_OPEN_ABOVE:
                files.verify(file, entry.path, self._table, self._storage.location)
                file.seek(0)
                held, file = file, None
                return held
            content = file.read()
            files.verify(io.BytesIO(content), entry.path, self._table, self._storage.location)
            return content
        except FileNotFoundError:
            return None
        except PermissionError:
            return "unreadable: permission denied"
        except OSError as error:
            raise RaybenchError(
                f"Could not read {entry.path} of {self._storage.location}: {error.strerror or error}.",
                "Check the disk and try again.",
            ) from error
        except files.UnusableFile as reason:
            return str(reason)
        finally:
            if file is not None:
                file.close()

    def _warn(self, entries: list[StoredFile]) -> None:
        for entry in entries[:NAMED_AT_ONCE]:
            log.warning("Left out %r of %s (%s).", entry.path, self._storage.location, self._unusable[entry])
        if len(entries) > NAMED_AT_ONCE:
            log.warning("Left out %d more files. `raybench status` names all.", len(entries) - NAMED_AT_ONCE)

    def _scan(self, sources: list[Any]) -> pl.LazyFrame:
        return pl.scan_parquet(sources, schema=self._empty.schema, missing_columns="insert")

    def _all_rows(self) -> pl.LazyFrame:
        sources = [self._encoded[entry] for entry in sorted(self._encoded)]
        in_memory = [source for source in sources if isinstance(source, bytes)]
        on_disk = [source for source in sources if not isinstance(source, bytes)]
        scans = [self._scan(group) for group in (on_disk, in_memory) if group]
        return pl.concat([*scans, self._decoded[1].lazy()])


def earliest_rows(rows: pl.LazyFrame, key: tuple[str, ...]) -> pl.LazyFrame:
    """Keep the earliest row of each key. Only repeated keys are sorted, so filters reach the files."""
    digest = (pl.struct(key) if len(key) > 1 else pl.col(key[0])).hash()
    digests = rows.select(digest).collect().to_series().sort()
    repeated = digests.filter(digests == digests.shift())
    if repeated.is_empty():
        return rows
    is_repeated = digest.is_in(repeated.implode())
    earliest = (
        rows.filter(is_repeated)
        .sort("written_at", "sweep_id", nulls_last=True, maintain_order=True)
        .unique(key, keep="first", maintain_order=True)
    )
    return pl.concat([rows.filter(~is_repeated), earliest])


def _close(sources: Iterable[bytes | IO[bytes]]) -> None:
    for source in sources:
        if not isinstance(source, bytes):
            source.close()
