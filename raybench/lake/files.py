"""Writes one Parquet file of a table, and tells a sound file from a damaged or foreign one.

A file is named `<sweep>.<random>.<CRC-32 of its bytes>.parquet`, so that a flipped bit is found
before it can become a wrong number.
"""

import re
import uuid
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from raybench.errors import InputError
from raybench.lake.schemas import FORMAT_KEY, FORMAT_VERSION, TableSchema
from raybench.lake.storage import Storage

_CHECKSUM = re.compile(r"\.[0-9a-f]{12}\.([0-9a-f]{8})\.parquet$")


class UnusableFile(Exception):
    """A file is damaged or foreign, and is left out of its table. The message says why."""


def prefix(table: TableSchema, label: str) -> str:
    """Return the prefix that the paths of one sweep's files share."""
    return f"{table.name}/{re.sub(r'[^A-Za-z0-9-]', '-', label)[:80] or 'sweep'}."


def is_table_file(path: str) -> bool:
    """Return whether a path names a Parquet file that is not hidden."""
    return path.endswith(".parquet") and not path.rpartition("/")[2].startswith(".")


def write(storage: Storage, table: TableSchema, label: str, row_groups: Iterable[pa.Table]) -> str:
    """Write the row groups as one new file, which appears whole or not at all, and return its path."""
    with storage.writing(table.name) as draft:
        with (
            draft.open("wb") as sink,
            pq.ParquetWriter(
                sink,
                table.schema,
                compression="zstd",
                write_page_checksum=True,
                # Statistics of whole documents and sources would only swell the footer.
                write_statistics=[name for name in table.columns if name.endswith("_id") or name == "phase"],
            ) as writer,
        ):
            for rows in row_groups:
                writer.write_table(rows)
        path = f"{prefix(table, label)}{uuid.uuid4().hex[:12]}.{_checksum_of(draft)}.parquet"
        storage.publish(draft, path)
    return path


def verify(file: IO[bytes], path: str, table: TableSchema, location: str) -> None:
    """Raise `UnusableFile` unless this is a whole file of this table, or `InputError` if it is too new."""
    named = _CHECKSUM.search(path)
    try:
        parquet = pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)
        schema = parquet.schema_arrow
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UnusableFile("damaged: it is cut short, or is not Parquet") from error
    version = (schema.metadata or {}).get(FORMAT_KEY, b"")
    if version.isdigit() and int(version) > FORMAT_VERSION:
        raise InputError(
            f"The lake {location} has format {int(version)} (in {path}), "
            f"and this raybench reads format {FORMAT_VERSION}.",
            "Upgrade raybench, or name another lake with --lake.",
        )
    if named and named[1] != _checksum(file):
        raise UnusableFile("damaged: its bytes have changed since it was written")
    if not version.isdigit():
        raise UnusableFile("foreign: raybench did not write it")
    if not schema.equals(table.schema) and not _fits(schema, table):
        raise UnusableFile(f"foreign: its columns are not those of {table.name}")
    if not named:
        try:
            for _ in parquet.iter_batches(use_threads=False):
                pass
        except (pa.ArrowException, OSError, ValueError) as error:
            raise UnusableFile("damaged: its rows cannot be read") from error


def _fits(schema: pa.Schema, table: TableSchema) -> bool:
    """A file may lack columns, which then read as null, but not its key."""
    return set(table.key) <= set(schema.names) and all(
        field.name in table.columns and field.type == table.columns[field.name][0] for field in schema
    )


def _checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return _checksum(file)


def _checksum(file: IO[bytes]) -> str:
    file.seek(0)
    value = 0
    while chunk := file.read(1 << 20):
        value = zlib.crc32(chunk, value)
    return f"{value:08x}"
