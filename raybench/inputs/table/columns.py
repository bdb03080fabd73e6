"""What each column of a table holds: numbers or categories, whichever way they were spelt."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from raybench.errors import InputError
from raybench.inputs.table.dates import DateOrder, read_dates
from raybench.tables import Table
from raybench.tables.numbers import MISSING

TRUTH = {"true": 1.0, "yes": 1.0, "y": 1.0, "t": 1.0, "false": 0.0, "no": 0.0, "n": 0.0, "f": 0.0}
NO_CATEGORY = sorted({*MISSING, "nan"} - {"none", "nil"})
"""A house whose garage is "None" has a known garage."""
FEW_VALUES = 20
SPREADSHEET_1970 = 25_569
"""Dates count as a spreadsheet's serial numbers do, so that a column saved as those is the same column."""
DIGITS = 13
"""12.3% and 0.123 are one number, though they may differ in their last bit."""


@dataclass(frozen=True)
class Column:
    name: str
    kind: Literal["number", "date", "category"]
    values: pl.Series
    """Floats, or folded text for categories. Null where a cell is missing or unreadable."""
    unreadable: list[int]
    """The rows whose cell is not missing, yet not of the column's kind."""


def read_column(table: Table, name: str, dates: DateOrder | None, *, coded: bool = False) -> Column:
    """A `coded` column holds categories, even if they are written as numbers."""
    cells = table.cells[name]
    if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object):
        raise InputError(
            f"Column {name!r} of {table.name} holds {cells.dtype}, not single values.",
            f"Leave it out with --drop {name!r}.",
        )
    if cells.dtype in (pl.Time, pl.Duration):
        seconds = cells.cast(pl.Duration("us")).dt.total_microseconds() / 1e6
        return Column(name, "number", seconds, [])
    share = table.numeric_share(name)
    if coded:
        codes = _numbers(table, name).values if share == 1 else cells
        return Column(name, "category", _folded(codes), [])
    if share == 1:
        return _numbers(table, name)
    text = _folded(cells)
    if text.drop_nulls().is_in(list(TRUTH)).all():
        return Column(name, "number", text.replace_strict(TRUTH, default=None, return_dtype=pl.Float64), [])
    if (days := read_dates(table, name, text, dates)) is not None:
        unreadable = (days.is_null() & text.is_not_null()).arg_true().to_list()
        return Column(name, "date", (days + SPREADSHEET_1970).round_sig_figs(DIGITS), unreadable)
    # Among a few values, "4+" is a category. Among many, it is a slip.
    if share >= 0.9 and text.n_unique() > FEW_VALUES:
        return _numbers(table, name)
    return Column(name, "category", text, [])


def _numbers(table: Table, name: str) -> Column:
    values, unreadable = table.numbers(name)
    infinite = values.is_infinite().fill_null(False)
    values = values.set(infinite, None).fill_nan(None).round_sig_figs(DIGITS)
    return Column(name, "number", values, (unreadable | infinite).arg_true().to_list())


def _folded(cells: pl.Series) -> pl.Series:
    cells = cells.cast(pl.String)
    distinct = cells.drop_nulls().unique()
    text = distinct.str.normalize("NFKC").str.to_uppercase().str.to_lowercase()
    text = text.str.replace_all(r"\s+", " ").str.replace_all("[‘’]", "'").str.strip_chars()
    text = text.set(text.is_in(NO_CATEGORY), None).str.strip_chars_end(".")
    return cells.replace_strict(distinct, text, default=None, return_dtype=pl.String)
