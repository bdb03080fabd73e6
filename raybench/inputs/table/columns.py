"""Decides what each column of a table holds, and says so wherever that is not plain from its cells."""

import shlex
from dataclasses import dataclass, replace
from typing import Literal

import polars as pl

from raybench.errors import InputError
from raybench.inputs.table.categories import as_truth, read_categories
from raybench.inputs.table.dates import DateOrder, read_dates, separated_dates
from raybench.tables import Table

Role = Literal["input", "target", "time", "group", "code"]
"""What a column is for. A `code` holds categories, even if they are written as numbers."""

FEW_VALUES, FEW_MARKERS = 10, 3
SPREADSHEET_1970 = 25_569
"""Dates count as a spreadsheet's serial numbers do, so that a column saved as those is the same column."""
DIGITS = 13
"""12.3% and 0.123 are one number, though they may differ in their last bit."""
_WITH_UNIT = (
    r"^(?<before>[A-Z]{3} |kr\.? |[A-Z]{0,2}[^\w\s.,+−-]{1,2} ?)?"
    r"(?<number>[-+−]?[.,]?\d(?:[\d.,'’ ]*\d)?(?:[eE][-+]?\d+)?)\s*"
    r"(?<after>[^\d\s.,–-]\D{0,15}\d?|(?::\d\d)+(?:\.\d+)?)?$"
)
_SAMPLE = 1_000


@dataclass(frozen=True)
class Column:
    """One column, read as numbers, dates or categories."""

    name: str
    kind: Literal["number", "date", "category"]
    values: pl.Series
    """Floats, or folded text for categories. Null where a cell is missing or unreadable."""
    unreadable: tuple[int, ...] = ()
    """The rows whose cell is not missing, yet not of the column's kind."""
    doubt: str | None = None
    """A warning, if the column could have been meant another way."""
    looks_numeric: bool = False
    """Whether most cells of a column of categories are numbers, with or without a unit."""


def read_column(table: Table, name: str, dates: DateOrder | None, role: Role = "input") -> Column:
    """Read a column as the kind of value that most of its cells hold."""
    cells = table.cells[name]
    if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object):
        raise InputError(
            f"Column {name!r} of {table.name} holds {cells.dtype}, not single values.",
            f"Leave it out with --drop {name!r}.",
        )
    if cells.dtype in (pl.Time, pl.Duration):
        return Column(name, "number", cells.cast(pl.Duration("us")).dt.total_microseconds() / 1e6)
    if role != "code" and cells.dtype in (pl.Date, pl.Datetime):
        return _dates(table, name, cells.cast(pl.Datetime("us")).dt.epoch("us") / 86_400e6, cells)
    share = table.numeric_share(name)
    if share == 1:
        return _only_numbers(table, name, dates, role)
    text, doubt = read_categories(table, name, exact=role == "code")
    if role == "code":
        return Column(name, "category", text, doubt=doubt)
    if (truth := as_truth(text)) is not None:
        if text.n_unique() > truth.n_unique():
            spellings = table.name_cells(name, (text.is_first_distinct() & text.is_not_null()).arg_true())
            doubt = f"Column {name!r} is taken as true and false, from {spellings}. {_if_codes(name)}"
        return Column(name, "number", truth, doubt=doubt)
    days = read_dates(table, name, text, dates)
    if days is not None and _strays_are_gaps(days, text, 0):
        return _dates(table, name, days, text)
    if role == "group":
        return Column(name, "category", text, doubt=doubt)
    if share and _strays_are_gaps(table.numbers(name).values, text, FEW_VALUES):
        return _numbers(table, name)
    if with_units := _with_units(table, name, text, share):
        return with_units
    if share or days is not None:
        read, kind = (table.numbers(name).values, "numbers") if share else (days, "dates")
        assert read is not None
        strays = (read.is_null() & text.is_not_null()).arg_true()
        doubt = (
            f"Column {name!r} holds {kind} and also {table.name_cells(name, strays[:3])}, so it is taken as "
            f"categories. For {kind}, correct or empty such cells. {_if_codes(name)}"
        )
    return Column(name, "category", text, doubt=doubt, looks_numeric=share > 0.5)


def as_categories(column: Column) -> Column:
    """Take the numbers of a column as its categories."""
    return replace(column, kind="category", values=column.values.cast(pl.String))


def _if_codes(name: str) -> str:
    return f"If they are codes, add --categorical {shlex.quote(name)}."


def _strays_are_gaps(values: pl.Series, text: pl.Series, few: int) -> bool:
    """Return whether the cells with no value are slips or markers. Among a few values, "4+" is a category."""
    markers = text.filter(values.is_null()).drop_nulls()
    distinct = values.drop_nulls().n_unique()
    only_markers = markers.n_unique() <= FEW_MARKERS < distinct
    return distinct > few and (len(markers) <= 0.1 * text.count() or only_markers)


def _dates(table: Table, name: str, days: pl.Series, text: pl.Series) -> Column:
    unreadable = tuple((days.is_null() & text.is_not_null()).arg_true())
    doubt = None
    if text.dtype == pl.String and not text.str.contains(r"\d{4}|[a-z]{3}|\d\d\D\d\d\D\d\d|/").any():
        first = table.name_cells(name, days.is_not_null().arg_true()[:1])
        doubt = f"Column {name!r} is taken as dates, such as {first}. {_if_codes(name)}"
    return Column(name, "date", (days + SPREADSHEET_1970).round_sig_figs(DIGITS), unreadable, doubt)


def _numbers(table: Table, name: str) -> Column:
    values, unreadable, symbols = table.numbers(name)
    infinite = values.is_infinite().fill_null(False)
    values = values.set(infinite, None).fill_nan(None).round_sig_figs(DIGITS)
    doubt = None
    kinds = symbols.filter(values.is_not_null() & (values != 0)).unique().to_list()
    if len(kinds) > 1 and ("%" in kinds or None not in kinds or len(kinds) > 2):
        examples = (symbols.is_first_distinct() & values.is_not_null()).arg_true()
        doubt = (
            f"Column {name!r} mixes units, as in {table.name_cells(name, examples)}. "
            "A percentage is divided by 100, and nothing else is converted. Write them in one unit."
        )
    return Column(name, "number", values, tuple((unreadable | infinite).arg_true()), doubt)


def _only_numbers(table: Table, name: str, dates: DateOrder | None, role: Role) -> Column:
    """Read a column in which every cell is a number, though it may stand for a date or an id."""
    column, cells = _numbers(table, name), table.cells[name]
    values = column.values
    if role in ("input", "time") and (written := separated_dates(values)) is not None:
        days = read_dates(table, name, written, dates)
        assert days is not None
        return _dates(table, name, days, written)
    long = (values.abs() >= 10**DIGITS).any()
    digits = cells.cast(pl.String).set(values.is_null(), None) if long or role != "target" else cells
    if role in ("code", "group", "time"):
        return _exact(table, column, digits, role, long)
    if long and digits.str.contains(r"^-?\d+$").all():
        doubt = f"has whole numbers too long to keep, and is taken as amounts of {DIGITS} digits"
    elif role == "input" and cells.dtype == pl.String and digits.str.contains(r"^0\d+$").any():
        doubt = "has leading zeros, and is taken as amounts"
    else:
        return column
    return replace(column, doubt=f"Column {name!r} {doubt}. {_if_codes(name)}")


def _exact(table: Table, column: Column, digits: pl.Series, role: Role, long: bool) -> Column:
    """Keep ids and times apart, however many digits they have, and name any that count as one."""
    name, values = column.name, column.values
    doubt = None
    whole = digits.str.replace(r"\.0*$", "").cast(pl.Int128, strict=False) if long else None
    if long and digits.n_unique() > values.n_unique() and whole is not None:
        exact = whole if whole.count() == values.count() else values if role == "time" else digits
        values = exact.rank("dense").cast(pl.Float64)
    if digits.n_unique() > values.n_unique():
        spellings = digits.is_first_distinct() & values.is_not_null()
        rows = spellings.arg_true().filter(values.filter(spellings).is_duplicated())
        twins = rows.filter(values[rows] == values[rows[0]])
        doubt = f"Column {name!r} has one value for the equal numbers {table.name_cells(name, twins)}."
    elif long and role != "time" and not digits.str.contains(r"^-?\d+$").all():
        doubt = f"Column {name!r} holds long ids as floats, which may have merged some. Save them as text."
    elif role == "time" and _may_be_short_dates(values):
        doubt = f"Column {name!r} is ordered as plain numbers. If they are dates, write them as 2024-03-31."
    return replace(column, values=values, doubt=doubt or column.doubt)


def _may_be_short_dates(values: pl.Series) -> bool:
    """Return whether whole numbers could all be dates that do not start with the year, as 310324 is."""
    if not values.is_between(10_100, 311_299).all():
        return False
    digits = values.drop_nulls().unique().cast(pl.Int64).cast(pl.String).str.zfill(6)
    written = [
        (digits, "%d%m%y"),
        (digits, "%m%d%y"),
        ("01" + digits.filter(digits.str.contains("(19|20)..$")), "%d%m%Y"),
    ]
    return any(text.str.to_date(form, strict=False).count() == len(digits) for text, form in written)


def _with_units(table: Table, name: str, text: pl.Series, share: float) -> Column | None:
    """Read a column that has numbers with a unit, as `175 m2` is. Return None if few values are such."""
    cells = table.cells[name].cast(pl.String).set(text.is_null(), None)
    distinct = cells.drop_nulls().unique(maintain_order=True)
    sample = distinct.gather_every(max(1, len(distinct) // _SAMPLE))
    if share > 0.5 or sample.str.contains(_WITH_UNIT).sum() <= max(1, len(sample) / 5):
        return None
    parts = cells.str.extract_groups(_WITH_UNIT).struct.unnest()
    units = (parts["before"].fill_null("") + parts["after"].fill_null("")).str.strip_chars()
    examples = (
        units.set(parts["number"].is_null(), None).is_first_distinct() & parts["number"].is_not_null()
    ).arg_true()
    bare = replace(table, cells=table.cells.with_columns(parts["number"].alias(name)))
    unit = units[examples[0]]
    if len(examples) == 1 and not unit:
        return None
    if len(examples) == 1 and bare.numeric_share(name) == 1:
        column = _numbers(bare, name)
        unreadable = tuple((column.values.is_null() & text.is_not_null()).arg_true())
        doubt = f"Column {name!r} is taken as numbers in the unit {unit!r}. {_if_codes(name)}"
        if not unreadable or _strays_are_gaps(column.values, text, FEW_VALUES):
            # Quotes round a number are no unit.
            return replace(column, unreadable=unreadable, doubt=None if unit == "''" else doubt)
    what = "several units" if len(examples) > 1 else "a unit among other text"
    doubt = (
        f"Column {name!r} has numbers with {what}, as in {table.name_cells(name, examples[:3])}, "
        f"so it is taken as categories. For amounts, write plain numbers in one unit. {_if_codes(name)}"
    )
    return Column(
        name, "category", text, doubt=doubt, looks_numeric=2 * parts["number"].count() > text.count()
    )
