"""Loads a table from a file or a frame. A file's content decides its format, whatever its name says."""

import io
import json
import os
import re
from collections.abc import Callable
from typing import Any

import polars as pl

from raybench.errors import InputError
from raybench.limits import Limit
from raybench.tables.delimited import read_delimited
from raybench.tables.files import decode, read_bytes
from raybench.tables.records import read_json
from raybench.tables.sheets import WORKBOOK_STARTS, file_and_sheet, sheet_as_text
from raybench.tables.table import Decimal, Table, check_shape, unique_names

MOST_BYTES = 200_000_000
_FRAME = "`table`"
_TYPED: dict[bytes, tuple[str, Callable[[io.BytesIO], pl.LazyFrame]]] = {
    b"PAR1": ("Parquet", pl.scan_parquet),
    b"ARROW1": ("Arrow", pl.scan_ipc),
    b"\xff\xff\xff\xff": ("Arrow", lambda file: pl.read_ipc_stream(file).lazy()),
    b"Obj\x01": ("Avro", lambda file: pl.read_avro(file).lazy()),
}
"""The formats whose columns have types, by their first bytes."""
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{\]])')
_NOT_JSON = re.compile(r"^[ \t]*(//|#|```).*", re.MULTILINE)


def load_table(source: Any, *, decimal: Decimal | None = None, most_rows: Limit | None = None) -> Table:
    """Load a table, inferring a file's format, separator, encoding and decimal mark.

    Args:
        source: A polars or pandas frame, or the path of a file, which may be gzipped. `-` is standard input,
            and `book.xlsx#Results` is one sheet of a workbook.
        decimal: `"point"` or `"comma"`, to settle a number with two readings, such as 1,234.
        most_rows: A limit on the rows, which is checked before they are parsed.

    Returns:
        The table, whose columns are converted to numbers only on demand.

    Raises:
        InputError: The file is missing, too large, damaged or empty, or holds no table.
    """
    if isinstance(source, str | os.PathLike):
        return parse_table(table_bytes(source), os.fspath(source), decimal=decimal, most_rows=most_rows)
    return _finished(Table(_FRAME, _polars_frame(source, most_rows)), decimal)


def table_bytes(path: str | os.PathLike[str]) -> bytes:
    """Return the content of the file that holds a table."""
    return read_bytes(file_and_sheet(os.fspath(path))[0], MOST_BYTES)


def parse_table(
    content: bytes, name: str, *, decimal: Decimal | None = None, most_rows: Limit | None = None
) -> Table:
    """Parse what `table_bytes` returned for the path `name`."""
    for start, (form, scan) in _TYPED.items():
        if content.startswith(start):
            try:
                return _finished(Table(name, _collected(scan(io.BytesIO(content)), name, most_rows)), decimal)
            except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
                raise InputError(f"{name} is a damaged {form} file: {error}", "Save it again.") from None
    if content.startswith(WORKBOOK_STARTS):
        return _finished(
            read_delimited(sheet_as_text(content, name, MOST_BYTES), name, most_rows, "\t"), decimal
        )
    text = decode(content, name)
    if _JSON_START.match(_NOT_JSON.sub("", text[:100_000])):
        # JSON's own numbers have a decimal point, whatever its strings may have.
        return _finished(read_json(_NOT_JSON.sub("", text), name, most_rows), None)
    return _finished(read_delimited(text, name, most_rows), decimal)


def _finished(table: Table, decimal: Decimal | None) -> Table:
    if decimal not in (None, "point", "comma"):
        raise InputError(f"{decimal!r} is not a decimal mark.", "Give point or comma.")
    if table.cells.is_empty():
        raise InputError(f"{table.name} has no rows of data.", "Check the export that made it.")
    table.decimal = decimal
    return table


def _collected(scan: pl.LazyFrame, name: str, most_rows: Limit | None) -> pl.DataFrame:
    check_shape(scan.select(pl.len()).collect().item(), len(scan.collect_schema()), name, most_rows)
    cells = scan.collect()
    cells.columns = unique_names(cells.columns)
    return cells


def _polars_frame(frame: Any, most_rows: Limit | None) -> pl.DataFrame:
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return _collected(frame.lazy(), _FRAME, most_rows)
    if not (hasattr(frame, "reset_index") and hasattr(frame, "columns")):
        raise InputError(
            f"A {type(frame).__name__} is not a table.", "Give a polars or pandas frame, or a file's path."
        )
    check_shape(len(frame), len(frame.columns), _FRAME, most_rows)
    named_index = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named_index) if named_index else frame
    parts = (name if isinstance(name, tuple) else (name,) for name in frame.columns)
    names = unique_names(["_".join(filter(None, map(str, name))) for name in parts])
    # A column of Python objects may hold several types, as a polars column may not.
    return pl.DataFrame(
        pl.Series(name, cells, nan_to_null=True)
        if cells.dtype.kind != "O"
        else pl.Series(name, list(map(_as_text, cells, cells.isna())), pl.String)
        for name, (_, cells) in zip(names, frame.items(), strict=True)
    )


def _as_text(cell: Any, missing: bool) -> str | None:
    return None if missing else json.dumps(cell, default=str) if isinstance(cell, dict) else str(cell)
