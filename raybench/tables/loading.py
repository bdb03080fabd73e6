"""Loads a table from a path. The file's content decides its format, whatever its name says."""

import io
import os
import re

import polars as pl

from raybench.errors import InputError
from raybench.tables.delimited import read_delimited
from raybench.tables.files import decode, read_bytes
from raybench.tables.records import check_shape, read_json
from raybench.tables.table import Decimal, Table, unique_names

MOST_BYTES = 200_000_000
_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{\]])')
_COMMENT = re.compile(r"^[ \t]*(//|#).*", re.MULTILINE)
_FENCED = re.compile(r"\s*```\w*\n(.*)```\s*", re.DOTALL)


def load_table(path: str | os.PathLike[str], *, decimal: Decimal | None = None) -> Table:
    """Load a CSV, TSV, Parquet or JSON table, inferring its separator, encoding and decimal mark.

    Args:
        path: The file, which may be gzipped. `-` is standard input.
        decimal: `"point"` or `"comma"`, to settle a number with two readings, such as 1,234.

    Returns:
        The table, whose columns are converted to numbers only on demand.

    Raises:
        InputError: The file is missing, too large, damaged or empty, or holds no table.
    """
    if decimal not in (None, "point", "comma"):
        raise InputError(f"{decimal!r} is not a decimal mark.", "Give point or comma.")
    name, content = os.fspath(path), read_bytes(path, MOST_BYTES)
    if content.startswith(b"PAR1"):
        table = _read_parquet(content, name)
    elif content.startswith(_SPREADSHEETS):
        raise InputError(
            f"{name} is a spreadsheet or an archive.", "Save the sheet as CSV, or unpack the file."
        )
    else:
        text = decode(content, name)
        unfenced = fenced[1] if (fenced := _FENCED.fullmatch(text)) else text
        unfenced = _COMMENT.sub("", unfenced)
        table = read_json(unfenced, name) if _JSON_START.match(unfenced) else read_delimited(text, name)
        # JSON's own numbers have a decimal point, whatever its strings may have.
        decimal = decimal if table.lines is not None else None
    if table.cells.is_empty():
        raise InputError(f"{name} has no rows of data.", "Check the export that made it.")
    table.decimal = decimal
    return table


def _read_parquet(content: bytes, name: str) -> Table:
    try:
        scan = pl.scan_parquet(io.BytesIO(content))
        check_shape(scan.select(pl.len()).collect().item(), len(scan.collect_schema()), name)
        cells = scan.collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise InputError(f"{name} is a damaged Parquet file: {error}", "Copy or save it again.") from None
    cells.columns = unique_names(cells.columns)
    return Table(name, cells)
