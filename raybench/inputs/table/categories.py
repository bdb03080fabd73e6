"""Reads a column of text as categories, and finds the spellings that may or may not be one value."""

import shlex

import polars as pl

from raybench.tables import Table
from raybench.tables.numbers import MISSING

NO_CATEGORY = sorted({*MISSING, "nan"} - {"none", "nil"})
"""A house whose garage is "None" has a known garage."""
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_TRUTHS = ({**_WORDS, "y": 1.0, "n": 0.0}, {**_WORDS, "t": 1.0, "f": 0.0})
"""Letters from both, such as T, N and F, are codes."""
_LONGEST_CODE = 2


def read_categories(table: Table, name: str, *, exact: bool) -> tuple[pl.Series, str | None]:
    """Return a column's categories, and a warning if some of them differ only in spelling.

    Words are folded, so that `Bonn` and `BONN` are one value. Codes, such as `AA` and `Aa`, keep their letter
    case, and so does everything that differs by it in an `exact` column.
    """
    cells = table.cells[name].cast(pl.String)
    cell, text = pl.col("cell"), pl.col("text")
    spellings = cells.drop_nulls().unique().to_frame("cell")
    tidy = cell.str.normalize("NFKC").str.replace_all(r"\s+", " ").str.replace_all("[‘’]", "'")
    spellings = spellings.with_columns(tidy=tidy.str.strip_chars()).with_columns(
        text=pl.col("tidy").str.to_uppercase().str.to_lowercase()
    )
    spellings = spellings.with_columns(
        text=pl.when(~text.is_in(NO_CATEGORY)).then(text.str.strip_chars_end("."))
    )
    twins = spellings.filter(text.is_duplicated()).sort("text", "cell", nulls_last=True)
    # A marker such as NA may be a value, beside the empty cells that it is merged with.
    if twins.is_empty() and cells.has_nulls():
        twins = spellings.filter(text.is_null())
    doubt = None
    if not twins.is_empty():
        first = twins.filter(text.eq_missing(text.first()))
        rows = (cells.is_first_distinct() & cells.is_in(first["cell"].implode())).arg_true()
        named, flag = table.name_cells(name, rows), f"--categorical {shlex.quote(name)}"
        if first["text"][0] is None:
            doubt = f"Column {name!r} has these as missing: {named}. If one is a value, spell it out."
        elif exact or _are_codes(twins["tidy"].filter(twins["text"].is_not_null()), spellings["text"]):
            spellings = spellings.with_columns(text=pl.when(text.is_not_null()).then(cell))
            doubt = f"Column {name!r} keeps apart {named}. If they are one value, spell them one way."
        else:
            doubt = f"Column {name!r} has one value for {named}. If they differ, add {flag}."
    return cells.replace_strict(
        spellings["cell"], spellings["text"], default=None, return_dtype=pl.String
    ), doubt


def _are_codes(twins: pl.Series, folded: pl.Series) -> bool:
    """Return whether letter case carries meaning, as it does in `Aa` and in `xQ7b`."""
    if set(folded.drop_nulls().unique().head(3)) in ({"y", "n"}, {"t", "f"}):
        return False
    return bool((twins.str.len_chars() <= _LONGEST_CODE).all() or twins.str.contains(r"\p{Ll}\p{Lu}").any())


def as_truth(text: pl.Series) -> pl.Series | None:
    """Return 1 and 0 for a column of true and false, or of yes and no. Return None for any other."""
    for truth in _TRUTHS:
        if text.drop_nulls().is_in(list(truth)).all():
            return text.replace_strict(truth, default=None, return_dtype=pl.Float64)
    return None
