"""Defines a user's table, whose cells have been found and whose columns are parsed on demand."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

import polars as pl

from raybench import limits
from raybench.errors import InputError, suggest
from raybench.tables.numbers import one_reading, readings

Decimal = Literal["point", "comma"]
NAMED_AT_ONCE = 5


@lru_cache(maxsize=50_000)
def folded(name: str) -> str:
    """Normalise a name's case, spacing and accents, which people vary freely."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).casefold().strip())


class Numbers(NamedTuple):
    """A column parsed as floats, with a mask of the cells that could not be parsed."""

    values: pl.Series
    """A value is null if its cell is missing or unreadable. NaN and infinities stay as written."""
    unreadable: pl.Series
    """This is true where a cell holds something that is neither a number nor a mark for a missing value."""
    symbols: pl.Series
    """The percent or currency sign of each number, which is null if it has none."""


@dataclass
class Table:
    """The cells of a user's table, with what is needed to parse them and to name them in messages."""

    name: str
    """The file's name, for messages."""
    cells: pl.DataFrame
    """A text file's cells are text, and null if empty. A Parquet file's keep their types."""
    lines: pl.Series | None = None
    """The line of the file on which each row starts, if it has lines."""
    decimal: Decimal | None = None
    """The decimal mark, if the user has named it."""
    point_is_usual: bool = True
    """This is false if semicolons separate the cells, since such files often have decimal commas."""
    notes: list[str] = field(default_factory=list)
    """Sentences that say what was left out of the rows."""
    _readings: dict[str, pl.DataFrame] = field(default_factory=dict, init=False, repr=False)

    @property
    def columns(self) -> list[str]:
        return self.cells.columns

    def line(self, row: int) -> int | None:
        """Return the line on which a row starts, if the file has lines."""
        return None if self.lines is None else self.lines[row]

    def place(self, row: int) -> str:
        """Name a row as the user would find it, as in "line 7"."""
        return f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"

    @cached_property
    def _by_folded_name(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for column in self.columns:
            names.setdefault(folded(column), []).append(column)
        return names

    def find(self, name: str) -> str | None:
        """Return the column of this name in any letter case, or None if there is none."""
        twins = [c for key in (name, f"{name} (2)") for c in self._by_folded_name.get(folded(key), ())]
        if name in twins and f"{name} (2)" not in twins:
            return name
        if len(twins) > 1:
            raise InputError(f"{self.name} has two columns called {name!r}.", "Rename or remove one.")
        return twins[0] if twins else None

    def column(self, name: str) -> str:
        """Return the column of this name in any letter case, or raise `InputError`."""
        if (found := self.find(name)) is None:
            raise InputError(f"{self.name} has no column {name!r}.", suggest(name, self.columns))
        return found

    def numeric_share(self, column: str) -> float:
        """Return the share of a column's non-missing cells that are numbers, or 0 if it has none."""
        read = self._read(column)
        numbers = (read["point"].is_not_null() | read["comma"].is_not_null()).sum()
        return int(numbers) / max(1, len(read) - int(read["missing"].sum()))

    def numbers(self, column: str) -> Numbers:
        """Parse a column. Raise `InputError` if the file does not settle a number's decimal mark."""
        read = self._read(column)
        mark = self.decimal or self._decimal_mark(column)
        values = (
            read[mark]
            if self.decimal
            else read[mark].fill_null(read["comma" if mark == "point" else "point"])
        )
        return Numbers(values.alias(column), values.is_null() & ~read["missing"], read["symbol"])

    def name_cells(self, column: str, rows: Sequence[int] | pl.Series) -> str:
        """Quote the first few of these cells with their places, for a message."""
        shown = [
            f"{str(self.cells[column][row])[:40]!r} on {self.place(row)}" for row in rows[:NAMED_AT_ONCE]
        ]
        more = len(rows) - len(shown)
        return ", ".join(shown) + (f" and {more:,} more" if more else "")

    def _read(self, column: str) -> pl.DataFrame:
        if column not in self._readings:
            cells = self.cells[column]
            if cells.dtype in (pl.String, pl.Categorical, pl.Enum):
                read = readings(cells.cast(pl.String), self.point_is_usual and self.decimal != "comma")
            elif cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
                read = one_reading(cells.cast(pl.Float64), cells.is_null())
            else:
                read = one_reading(pl.Series(dtype=pl.Float64).clear(len(cells)), cells.is_null())
            self._readings[column] = read
        return self._readings[column]

    def _marks_shown(self, column: str) -> set[Decimal]:
        """The decimal marks that some cell of the column can only be read with."""
        read = self._read(column)
        point, comma = read["point"].is_not_null(), read["comma"].is_not_null()
        shown: dict[Decimal, bool] = {"point": (point & ~comma).any(), "comma": (comma & ~point).any()}
        if self.cells[column].dtype == pl.String and not any(shown.values()):
            shown["point"] = self.cells[column].str.contains(r"^-?0\.|\.(\d{1,2}|\d{4,})$").any()
        return {mark for mark, seen in shown.items() if seen}

    @cached_property
    def _marks_in_file(self) -> set[Decimal]:
        numeric = (column for column in self.columns if self.numeric_share(column) > 0.5)
        return {mark for column in numeric for mark in self._marks_shown(column)}

    def _decimal_mark(self, column: str) -> Decimal:
        read = self._read(column)
        doubtful = (read["point"] != read["comma"]).arg_true()
        if doubtful.is_empty():
            return "point"
        marks = self._marks_shown(column) or self._marks_in_file
        if len(marks) == 1:
            return next(iter(marks))
        row, cells = doubtful[0], self.cells[column].cast(pl.String)
        cell, point, comma = cells[row], read["point"][row], read["comma"][row]
        if not marks and self.point_is_usual and not cells[doubtful].str.contains(",").any():
            return "point"
        raise InputError(
            f"{self.name} has two readings: "
            f"{cell!r} in column {column!r} on {self.place(row)} is {point:.15g} "
            f"with a decimal point, and {comma:.15g} with a decimal comma.",
            "Say which with --decimal point or --decimal comma.",
            line=self.line(row),
        )


def check_shape(height: int, width: int, name: str, rows: limits.Limit | None) -> None:
    """Raise `InputError` if a table has too many columns or cells, or more rows than `rows` allows."""
    limits.TABLE_COLUMNS.check(width, name)
    if rows:
        rows.check(height, name)
    limits.TABLE_CELLS.check(height * width, name)


def unique_names(header: list[str]) -> list[str]:
    """Give each column a unique name: `column_3` if it has none, and `loss (2)` for a second `loss`."""
    names: dict[str, None] = {}
    for position, cell in enumerate(header, 1):
        name = base = " ".join(unicodedata.normalize("NFC", cell).split()) or f"column_{position}"
        copies = 1
        while name in names:
            copies += 1
            name = f"{base} ({copies})"
        names[name] = None
    return list(names)
