"""Formats a query's result as an aligned table, CSV, JSON or Parquet."""

import io
import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import polars as pl
from rich.cells import cell_len

from raybench.report.escaping import one_line, spreadsheet

WIDEST_CELL = 60
SHORT_ID = 12


def as_json(table: pl.DataFrame) -> bytes:
    """Return a JSON list with an object for each row. NaN and infinity become null."""
    return f"{table.write_json()}\n".encode()


def as_parquet(table: pl.DataFrame) -> bytes:
    """Return the bytes of a Parquet file."""
    content = io.BytesIO()
    table.write_parquet(content)
    return content.getvalue()


def as_csv(table: pl.DataFrame) -> bytes:
    """Return CSV in which lists and structs are JSON text, and no cell is a spreadsheet formula."""
    return pl.DataFrame([_for_csv(column) for column in table]).write_csv().encode()


def _for_csv(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration):
        texts = [None if value is None else json.dumps(value, default=str) for value in column.to_list()]
        column = pl.Series(column.name, texts, dtype=pl.String)
    if column.dtype in (pl.String, pl.Categorical, pl.Enum):
        column = column.cast(pl.String)
        suspects = column.filter(column.str.contains(r"^[\s=+\-@]")).unique()
        if len(suspects):
            column = column.replace({text: spreadsheet(text) for text in suspects})
    return column.alias(spreadsheet(column.name))


def as_lines(table: pl.DataFrame, width: int | None = None) -> Iterator[str]:
    """Yield aligned lines with no markup. Columns beyond `width` are only named, at the end."""
    columns: list[list[str]] = []
    for column in table:
        cells = [one_line(column.name), *(_cell(value, column.name) for value in column.to_list())]
        size = max(map(cell_len, cells))
        if width and columns and sum(len(shown[1]) + 2 for shown in columns) + size > width:
            break
        cells.insert(1, "-" * size)
        right = column.dtype.is_numeric()
        gaps = [" " * (size - cell_len(cell)) for cell in cells]
        columns.append([gap + cell if right else cell + gap for gap, cell in zip(gaps, cells, strict=True)])
    for row in zip(*columns, strict=True):
        yield "  ".join(row).rstrip()
    if hidden := table.columns[len(columns) :]:
        yield f"\nNo room for {one_line(', '.join(hidden))}. --all shows them."


def _cell(value: Any, column: str) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
    if isinstance(value, datetime):
        return f"{value.astimezone() if value.tzinfo else value:%Y-%m-%d %H:%M:%S}"
    if isinstance(value, list):
        value = ", ".join("null" if item is None else _cell(item, column) for item in value[:WIDEST_CELL])
    text = one_line(str(value))
    if column in ("arm_id", "idea_id", "baseline_id", "track_id", "comparison_id"):
        return text[:SHORT_ID]
    return text if len(text) <= WIDEST_CELL or column.endswith("_id") else f"{text[: WIDEST_CELL - 1]}…"
