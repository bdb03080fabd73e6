"""Dates and times as people write them, read as days since 1970."""

from typing import Literal

import polars as pl

from raybench.errors import InputError
from raybench.tables import Table

DateOrder = Literal["day-first", "month-first"]

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_PART = rf"\d{{1,4}}|(?:{'|'.join(_MONTHS)})[a-z]{{0,6}}"
_GAP = r"(?:st|nd|rd|th)?[-/., ] ?"
_WRITTEN = (
    rf"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?<a>{_PART}){_GAP}(?<b>{_PART})(?:{_GAP}(?<c>{_PART}))?"
    r"(?:,?[ t](?<hour>\d\d?):(?<minute>\d\d)(?::(?<second>\d\d(?:[.,]\d+)?))? ?(?<half>[ap]m)?"
    r" ?(?:z|utc|gmt|(?<zone>[-+]\d\d):?(?<zone_minutes>\d\d)?)?)?$"
)
_SAMPLE, _FEW = 200, 0.2


def read_dates(table: Table, column: str, text: pl.Series, order: DateOrder | None) -> pl.Series | None:
    """Return days since 1970, or None if few cells are dates. `text` is the column's folded cells."""
    cells = table.cells[column]
    distinct = text.drop_nulls().unique(maintain_order=True)
    sample = distinct.gather_every(max(1, len(distinct) // _SAMPLE))
    if sample.str.contains(_WRITTEN).sum() <= _FEW * len(sample):
        return None
    parts = distinct.str.extract_groups(_WRITTEN).struct.unnest()
    day_first, month_first = (
        text.replace_strict(
            distinct, parts.select(_days(first)).to_series(), default=None, return_dtype=pl.Float64
        )
        for first in (True, False)
    )
    if max(text.filter(days.is_not_null()).n_unique() for days in (day_first, month_first)) <= _FEW * len(
        distinct
    ):
        return None
    if order:
        return day_first if order == "day-first" else month_first
    if day_first.count() != month_first.count():
        return max(day_first, month_first, key=pl.Series.count)
    differing = (day_first != month_first).fill_null(False).arg_true()
    # Nobody writes the month first with full stops.
    if differing.is_empty() or text.drop_nulls().str.contains(r"^\d+\.").all():
        return day_first
    row = differing[0]
    one, other = (pl.Series([days[row] // 1]).cast(int).cast(pl.Date)[0] for days in (day_first, month_first))
    raise InputError(
        f"{table.name} has two readings: {cells[row]!r} in column {column!r} on {table.place(row)} "
        f"is {one} with the day first, and {other} with the month first.",
        "Say which with --dates day-first or --dates month-first.",
        line=table.line(row),
    )


def separated_dates(numbers: pl.Series) -> pl.Series | None:
    """Write numbers such as 03312024 as 03/31/2024, if all are dates with the year last. Else return None."""
    if not numbers.count() or not numbers.is_between(1_01_1900, 31_12_2099).all():
        return None
    if not ((numbers % 1 == 0) & (numbers % 10_000).is_between(1900, 2099)).all():
        return None
    digits = numbers.cast(pl.Int64).cast(pl.String).str.zfill(8)
    year_first, day_first, month_first = (
        digits.str.to_date(form, strict=False).count() == digits.count()
        for form in ("%Y%m%d", "%d%m%Y", "%m%d%Y")
    )
    if (year_first and numbers.is_between(19e6, 21e6).all()) or not (day_first or month_first):
        return None
    return digits.str.replace(r"(..)(..)(....)", "${1}/${2}/${3}")


def _days(day_first: bool) -> pl.Expr:
    a, b, c = (_number(name) for name in "abc")
    named_a, named_b = (pl.col(name).str.contains("^[a-z]") for name in "ab")
    year_first, no_day = pl.col("a").str.contains(r"^\d{4}$"), pl.col("c").is_null()
    day_leads = ~named_a & (named_b | day_first)
    last = pl.when(no_day).then(b).otherwise(c)
    short_year = pl.when(~no_day & (pl.col("c").str.len_chars() == 2)).then((last + 31) % 100 + 1969)
    year = pl.when(year_first).then(a).when(last >= 1000).then(last).otherwise(short_year)
    month = pl.when(year_first | (day_leads & ~no_day)).then(b).otherwise(a)
    day = pl.when(no_day).then(1).when(year_first).then(c).when(day_leads).then(a).otherwise(b)
    date = pl.format("{}-{}-{}", year, month, day).str.to_date("%Y-%m-%d", strict=False)

    hour, minute, second, zone, zone_minutes = (
        pl.col(name).str.replace(",", ".").cast(pl.Float64).fill_null(0)
        for name in ("hour", "minute", "second", "zone", "zone_minutes")
    )
    half = pl.col("half")
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "pm"))
    seconds = 3600 * (hour - zone) + 60 * (minute - zone.sign() * zone_minutes) + second
    return (date.cast(pl.Int64) * 86_400 + seconds) / 86_400


def _number(part: str) -> pl.Expr:
    months = {month: number for number, month in enumerate(_MONTHS, 1)}
    by_name = pl.col(part).str.head(3).replace_strict(months, default=None, return_dtype=pl.Int64)
    return pl.coalesce(pl.col(part).cast(pl.Int64, strict=False), by_name)
