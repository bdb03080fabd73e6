"""Parses numbers as people and spreadsheets write them."""

import re

import polars as pl

MISSING = (
    "",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "#na",
    "<na>",
    "null",
    "none",
    "nil",
    "missing",
    "-",
    "--",
    "–",
    "—",
    "?",
    ".",
)
NOT_FINITE = {
    **dict.fromkeys(("nan", "+nan", "-nan"), float("nan")),
    **dict.fromkeys(("inf", "+inf", "infinity", "+infinity", "∞"), float("inf")),
    **dict.fromkeys(("-inf", "-infinity", "-∞"), float("-inf")),
}
_ROUGHLY_A_NUMBER = re.compile(
    r"[-+−–(]?\s*[$€£¥₹]?\s*[-−]?[.,]?\d[\d.,'’\s]*([eE][-+−]?\d+)?\s*[%$€£¥₹]?[-)]?"
)


def looks_numeric(cell: str) -> bool:
    """Guess quickly whether a cell is a number, to find a table's layout before it is parsed."""
    return bool(_ROUGHLY_A_NUMBER.fullmatch(cell)) or cell.lower() in NOT_FINITE


def readings(cells: pl.Series) -> pl.DataFrame:
    """Return each cell's value with a decimal `point`, with a decimal `comma`, and if it is `missing`."""
    text = pl.col("text")
    distinct = cells.unique().alias("cell").to_frame()
    cleaned = distinct.with_columns(
        text=pl.col("cell")
        .str.normalize("NFKC")
        .str.strip_chars()
        .str.to_lowercase()
        .str.replace_all(r"[−‒]|^–\b", "-")
        .fill_null("")
    ).with_columns(
        missing=text.is_in(MISSING),
        special=text.replace_strict(NOT_FINITE, default=None, return_dtype=pl.Float64),
        scale=pl.when(text.str.contains(r"%\)?$")).then(100.0).otherwise(1.0),
        text=text.str.replace(r"^\((.*)\)$", "-$1")
        .str.replace(r"^([^-].*)-$", "-$1")
        .str.replace(r"^([-+]?)[$€£¥₹] ?", "$1")
        .str.replace(r" ?[%$€£¥₹]$", ""),
    )
    read = cleaned.select("cell", "missing", point=_reading(r"\.", ","), comma=_reading(",", r"\."))
    return (
        cells.alias("cell")
        .to_frame()
        .join(read, on="cell", how="left", nulls_equal=True, maintain_order="left")
    )


def _reading(decimal: str, thousands: str) -> pl.Expr:
    text, gap = pl.col("text"), f"[{thousands} '’]"
    # Groups of two before the last are the Indian way.
    whole = rf"([0-9]+|[1-9][0-9]{{0,2}}({gap}[0-9]{{3}})+|[1-9][0-9]?({gap}[0-9]{{2}})+{gap}[0-9]{{3}})"
    plain = rf"([0-9]+({decimal}[0-9]*)?|{decimal}[0-9]+)(e[-+]?[0-9]+)?"
    valid = text.str.contains(rf"^[-+]?({plain}|{whole}({decimal}[0-9]+)?)$")
    value = text.str.replace_all(gap, "").str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    return pl.when(valid).then(value / pl.col("scale")).otherwise(pl.col("special"))
