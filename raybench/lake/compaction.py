"""Merges a table's files into one.

The merged file holds every key of its inputs, and is durable before any input is deleted. So at
each moment every row is in some file, whoever else reads, writes or compacts, and wherever this is
killed. It needs no lock.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl
import pyarrow as pa

from raybench.lake import files
from raybench.lake.reader import TableReader
from raybench.lake.schemas import TableSchema
from raybench.lake.storage import Storage

ROW_GROUP = 65_536
ROW_GROUP_OF_TEXTS = 1_024


@dataclass(frozen=True)
class Compacted:
    """The number of files that a table had before and after compaction, and its number of rows."""

    table: str
    files_before: int
    files_after: int
    rows: int


def compact_table(storage: Storage, table: TableSchema, sweep_id: str | None) -> Compacted:
    """Merge a table's files into one. With a `sweep_id`, merge only the files of that sweep."""
    start = "" if sweep_id is None else files.prefix(table, sweep_id)
    reader = TableReader(storage, table)
    snapshot = reader.snapshot(lambda path: path.startswith(start) and files.is_table_file(path))
    if len(snapshot.entries) > 1:
        files.write(storage, table, sweep_id or "merged", _row_groups(snapshot.rows, table))
        storage.delete_all(sorted(entry.path for entry in snapshot.entries))
    if sweep_id is None:
        storage.remove_abandoned_drafts(table.name)
    rows = snapshot.rows.select(pl.len()).collect().item()
    return Compacted(table.name, len(snapshot.entries), min(1, len(snapshot.entries)), rows)


def _row_groups(rows: pl.LazyFrame, table: TableSchema) -> Iterator[pa.Table]:
    size = ROW_GROUP_OF_TEXTS if {"document", "text"} & table.columns.keys() else ROW_GROUP
    for batch in rows.collect_batches(chunk_size=size):
        yield batch.to_arrow().cast(table.schema)
