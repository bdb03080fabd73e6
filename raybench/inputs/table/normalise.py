"""From a table as it was saved to arrays that depend only on what it says.

Spelling, and the order of rows and columns, leave no trace, so the same data has the same run ids.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from raybench import limits
from raybench.errors import InputError
from raybench.ids import digest
from raybench.inputs.options import Options
from raybench.inputs.table import suspects
from raybench.inputs.table.columns import Column, Role, as_categories, read_column
from raybench.tables import Table, folded

FEWEST_ROWS, FEWEST_UNITS = 30, 5
GUESSED_CLASSES = 10
"""A target of whole numbers with at most this many values is taken for classes."""
MOST_LEVELS = 32
ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
TOTALS = re.compile(r"(grand |sub-?)?totals?:?|sum:?|mean:?|average:?|summe|gesamt", re.IGNORECASE)
UNNAMED = re.compile(r"column_1|unnamed:_0|_?index_level_0_?")


@dataclass(frozen=True)
class Normalised:
    features: np.ndarray
    """Numbers with NaN for a gap, or the codes of categories."""
    levels: list[int | None]
    target: np.ndarray
    classes: int
    """0 for regression."""
    units: np.ndarray
    """Each row's group or time, counted from 0."""
    labels: str
    """A hash of the categories' names."""
    warnings: list[str]


def normalise(table: Table, options: Options) -> Normalised:
    assert options.target
    unit_name = options.group or options.time
    names = [table.column(name) for name in (options.target, unit_name) if name]
    dropped = _named(table, options.drop)
    if len(set(names)) < len(names) or names[0] in dropped:
        raise InputError(f"{names[0]!r} is the target, and is also dropped or split by.", "Give it one part.")
    roles: list[Role] = ["target", "time" if options.time else "group"]
    keys = [read_column(table, name, options.dates, role) for name, role in zip(names, roles, strict=False)]
    if options.time and keys[1].kind == "category":
        raise InputError(
            f"Column {names[1]!r} of {table.name} does not hold dates or numbers: "
            f"{table.name_cells(names[1], keys[1].values.is_not_null().arg_true().head(3).to_list())}.",
            "Write times as 2024-03-31 or 2024-03-31 14:30.",
        )
    warnings = [*table.notes, *(key.doubt for key in keys if key.doubt)]
    rows = _usable_rows(table, keys, warnings)
    columns = _features(
        table, [n for n in table.columns if n not in {*names, *dropped}], rows, options, warnings
    )

    target, classes = _target(table, keys[0], rows, options.task, warnings)
    units = _units(table, keys[1], rows) if unit_name else np.zeros(len(rows), np.int64)
    arrays = [_codes(c, rows).astype(float) if c.kind == "category" else _floats(c, rows) for c in columns]
    levels = [_levels(column, rows) for column in columns]
    width = sum(1 if count is None else count for count in levels)
    if not width:
        raise InputError(
            f"{table.name} has no column to predict {names[0]!r} from.",
            "Keep a column of numbers, or of categories that recur.",
        )

    by_content = sorted(range(len(columns)), key=lambda i: _signature(columns[i], arrays[i], target))
    features = np.column_stack([arrays[i] for i in by_content])
    order = np.lexsort([_row_hashes([target, *(arrays[i] for i in by_content)]), units])
    features, target, units = features[order], target[order], units[order]
    warnings += suspects.suspicions([columns[i] for i in by_content], features, target, classes)
    warnings += filter(None, (_cut(column, rows) for column in columns))
    warnings += () if unit_name else suspects.repeats(features, target)
    named = (c.values.gather(rows) for c in (*keys, *columns) if c.kind == "category")
    labels = digest(sorted(values.drop_nulls().unique().sort().to_list() for values in named))
    return Normalised(features, [levels[i] for i in by_content], target, classes, units, labels, warnings)


def _named(table: Table, given: list[str]) -> set[str]:
    names = (name for text in given for name in ([text] if table.find(text) else text.split(",")))
    return {table.column(name.strip()) for name in names}


def _usable_rows(table: Table, keys: list[Column], warnings: list[str]) -> np.ndarray:
    usable = np.ones(len(table.cells), bool)
    if _ends_in_totals(table):
        usable[-1] = False
        warnings.append(f"{table.place(len(usable) - 1).capitalize()} is left out, as a row of totals.")
    for key in keys:
        if unreadable := [row for row in key.unreadable if usable[row]]:
            raise InputError(
                f"Column {key.name!r} of {table.name} holds {key.kind}s, "
                f"but also {table.name_cells(key.name, unreadable)}.",
                "Correct those cells, or empty them to leave their rows out.",
                line=table.line(unreadable[0]),
            )
        if len(gaps := np.flatnonzero(key.values.is_null().to_numpy() & usable)):
            places = ", ".join(table.place(int(row)) for row in gaps[:10])
            more = f" and {len(gaps) - 10:,} more" if len(gaps) > 10 else ""
            count = "1 row has" if len(gaps) == 1 else f"{len(gaps):,} rows have"
            warnings.append(f"{count} no {key.name!r}, and cannot be used: {places}{more}.")
            usable[gaps] = False
    if usable.sum() < FEWEST_ROWS:
        raise InputError(
            f"{table.name} has {usable.sum()} rows with a value in {keys[0].name!r}.",
            f"Three splits need {FEWEST_ROWS} at the least.",
        )
    return np.flatnonzero(usable)


def _ends_in_totals(table: Table) -> bool:
    label = next((cell for cell in table.cells.row(-1) if cell is not None), None)
    if not (isinstance(label, str) and TOTALS.fullmatch(label)):
        return False
    return not any((column.head(-1) == label).any() for column in table.cells.select(pl.col(pl.String)))


def _features(
    table: Table, names: list[str], rows: np.ndarray, options: Options, warnings: list[str]
) -> list[Column]:
    columns, coded, width = [], _named(table, options.categorical), 0
    for name in names:
        column = read_column(table, name, options.dates, "code" if name in coded else "input")
        column = as_categories(column) if name in coded else column
        warnings += [column.doubt] if column.doubt else []
        if unreadable := _among(column.unreadable, rows):
            warnings.append(
                f"Column {column.name!r} holds {column.kind}s, so these are taken as missing: "
                f"{table.name_cells(column.name, unreadable)}."
            )
        has_header = "column_2" not in table.columns
        if has_header and UNNAMED.fullmatch(folded(column.name)) and _numbers_the_rows(column, rows):
            warnings.append("The column with no heading only numbers the rows, and is left out.")
        elif column.values.gather(rows).n_unique() > 1:
            columns.append(column)
            width += 1 if (levels := _levels(column, rows)) is None else levels
            limits.TABLE_INPUTS.check(width * len(rows), f"{table.name}, up to its column {name!r},")
    return columns


def _among(some: Sequence[int], rows: np.ndarray) -> list[int]:
    found = np.array(some, int)
    return found[np.isin(found, rows, kind="table")].tolist()


def _counts(column: Column, rows: np.ndarray) -> pl.Series:
    return column.values.gather(rows).alias("value").value_counts()["count"].sort(descending=True)


def _levels(column: Column, rows: np.ndarray) -> int | None:
    """Return how many of a column's categories get an input, or None if it holds numbers."""
    return min(MOST_LEVELS, int((_counts(column, rows) > 1).sum())) if column.kind == "category" else None


def _cut(column: Column, rows: np.ndarray) -> str | None:
    """Say so if a column has more categories than get an input, unless it is so varied as to be an id."""
    if column.kind != "category":
        return None
    counts, levels = _counts(column, rows), _levels(column, rows)
    lost = int(counts[levels:].sum())
    if len(counts) > 0.9 * len(rows) or (lost <= 0.05 * len(rows) and lost == len(counts[levels:])):
        return None
    return (
        f"Column {column.name!r} has {len(counts):,} categories, and only the {levels} commonest "
        f"get an input, so {lost:,} rows have none. Merge the rare ones, or write a track."
    )


def _numbers_the_rows(column: Column, rows: np.ndarray) -> bool:
    values = column.values.gather(rows)
    return column.kind == "number" and values.n_unique() == len(rows) and (values == values.round()).all()


def _target(
    table: Table, column: Column, rows: np.ndarray, task: str | None, warnings: list[str]
) -> tuple[np.ndarray, int]:
    values, where = column.values.gather(rows), f"Column {column.name!r} of {table.name}"
    distinct = values.n_unique()
    if distinct < 2:
        raise InputError(f"{where} has only one value, so there is nothing to predict.", "Check --target.")
    if column.looks_numeric and task is None:
        raise InputError(
            f"{where} is the target, and holds numbers that are not all plain. {column.doubt}",
            "Correct those cells, or use --task classification.",
        )
    if column.kind == "category" and task == "regression":
        text = _among(table.numbers(column.name).unreadable.arg_true().to_list(), rows)
        raise InputError(
            f"{where} cannot be regressed on, as it holds {table.name_cells(column.name, text)}.",
            "Correct those cells, or use --task classification.",
        )
    if column.kind == "category" or (task is None and distinct == 2):
        task = "classification"
    elif task is None and distinct <= GUESSED_CLASSES and (values == values.round()).all():
        task = "classification"
        warnings.append(
            f"The {distinct} whole numbers in {column.name!r} are taken as classes. "
            "If they are amounts, add --task regression."
        )
    if task != "classification":
        return _floats(column, rows), 0
    if distinct > len(rows) / 3:
        raise InputError(
            f"{where} has {distinct:,} classes in {len(rows):,} rows, too few of each to learn from.",
            "Check --target. If it holds amounts, write them as plain numbers and use --task regression.",
        )
    limits.CLASSES.check(distinct, where)
    codes = _codes(column, rows)
    if lone := rows[np.bincount(codes)[codes] == 1].tolist():
        warnings.append(
            f"These classes have one row each, and may be slips: {table.name_cells(column.name, lone)}."
        )
    return codes, distinct


def _units(table: Table, column: Column, rows: np.ndarray) -> np.ndarray:
    units = _codes(column, rows)
    if units.max() + 1 < FEWEST_UNITS:
        raise InputError(
            f"Column {column.name!r} of {table.name} has {units.max() + 1} distinct values.",
            f"Three splits need {FEWEST_UNITS} at the least. Split by a finer column.",
        )
    return units


def _floats(column: Column, rows: np.ndarray) -> np.ndarray:
    return column.values.gather(rows).fill_null(np.nan).to_numpy() + 0.0


def _codes(column: Column, rows: np.ndarray) -> np.ndarray:
    """Each value's place in sorted order. Being missing is a category too, the last."""
    ranks = column.values.gather(rows).rank("dense").cast(pl.Int64) - 1
    return ranks.fill_null(ranks.drop_nulls().n_unique()).to_numpy()


def _signature(column: Column, values: np.ndarray, target: np.ndarray) -> tuple[int, str]:
    return int(_row_hashes([target, values]).sum()), folded(column.name)


def _row_hashes(columns: list[np.ndarray]) -> np.ndarray:
    """The same on every machine and in every version, which polars does not promise of its own."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes ^= np.nan_to_num(column.astype(float), nan=np.inf).view(np.uint64)
        for _ in range(2):
            hashes = (hashes ^ (hashes >> 31)) * ODD_MULTIPLIER + 1
    return hashes
