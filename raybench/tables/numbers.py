"""Parses numbers as people and spreadsheets write them."""

import re

import polars as pl

MISSING = frozenset({"", *"na n/a n.a. #n/a #na <na> null none nil missing - -- – — ? .".split()})  # noqa: SIM905
NOT_FINITE = {
    **dict.fromkeys(("nan", "+nan", "-nan"), float("nan")),
    **dict.fromkeys(("inf", "+inf", "infinity", "+infinity", "∞"), float("inf")),
    **dict.fromkeys(("-inf", "-infinity", "-∞"), float("-inf")),
}
ROUGHLY_A_NUMBER = r"[-+−–(]?\s*[$€£¥₹]?\s*[-−]?[.,]?\d[\d.,'’\s]*([eE][-+−]?\d+)?\s*[%$€£¥₹]?[-)]?"
_ROUGHLY_A_NUMBER = re.compile(ROUGHLY_A_NUMBER)
_ONE_READING = r"^-?([0-9]+([.,]([0-9]{1,2}|[0-9]{4,}))?|0[.,][0-9]+)$"


def looks_numeric(cell: str) -> bool:
    """Guess quickly whether a cell is a number, to find a table's layout before it is parsed."""
    return bool(_ROUGHLY_A_NUMBER.fullmatch(cell)) or cell.lower() in NOT_FINITE


def one_reading(values: pl.Series, missing: pl.Series) -> pl.DataFrame:
    """Return the `readings` of numbers whose decimal mark is not in doubt."""
    symbol = pl.Series(dtype=pl.String).clear(len(values))
    return pl.DataFrame({"missing": missing, "point": values, "comma": values, "symbol": symbol})


def readings(cells: pl.Series, expect_points: bool) -> pl.DataFrame:
    """Return each cell's value with a decimal `point` and `comma`, its `symbol`, and if it is `missing`."""
    if expect_points and (values := cells.cast(pl.Float64, strict=False)).count() == cells.count():
        return one_reading(values, cells.is_null())
    # Most cells need only a cast. The others are tidied first, once for each distinct text.
    cell = pl.col("cell")
    split = pl.DataFrame({"cell": cells}).select(
        plain=pl.when(cell.str.contains(_ONE_READING)).then(cell),
        cell=pl.when(~cell.str.contains(_ONE_READING)).then(cell),
    )
    plain = pl.col("plain")
    with_comma = plain.str.replace(",", ".", literal=True).cast(pl.Float64)
    return split.join(_tidied(split["cell"].unique()), on="cell", how="left", maintain_order="left").select(
        missing=pl.col("missing").fill_null(plain.is_null()),
        point=pl.coalesce(plain.cast(pl.Float64, strict=False), "point"),
        comma=pl.coalesce(pl.when(~plain.str.contains(".", literal=True)).then(with_comma), "comma"),
        symbol="symbol",
    )


def _tidied(distinct: pl.Series) -> pl.DataFrame:
    text = pl.col("text")
    cleaned = (
        distinct.to_frame()
        .with_columns(
            text=pl.col("cell")
            .str.normalize("NFKC")
            .str.strip_chars()
            .str.to_lowercase()
            .str.replace_all(r"[−‒]|^–\b", "-")
        )
        .with_columns(
            missing=text.is_in(list(MISSING)),
            symbol=text.str.extract("([%$€£¥₹])"),
            special=text.replace_strict(NOT_FINITE, default=None, return_dtype=pl.Float64),
            scale=pl.when(text.str.contains(r"%\)?$")).then(100.0).otherwise(1.0),
            text=text.str.replace(r"^\((.*)\)$", "-$1")
            .str.replace(r"^([^-].*)-$", "-$1")
            .str.replace(r"^([-+]?)[$€£¥₹] ?", "$1")
            .str.replace(r" ?[%$€£¥₹]$", ""),
        )
    )
    return cleaned.select("cell", "missing", "symbol", point=_reading(r"\.", ","), comma=_reading(",", r"\."))


def _reading(decimal: str, thousands: str) -> pl.Expr:
    text, gap = pl.col("text"), f"[{thousands} '’]"
    # Groups of two before the last are the Indian way.
    whole = rf"([0-9]+|[1-9][0-9]{{0,2}}({gap}[0-9]{{3}})+|[1-9][0-9]?({gap}[0-9]{{2}})+{gap}[0-9]{{3}})"
    plain = rf"([0-9]+({decimal}[0-9]*)?|{decimal}[0-9]+)(e[-+]?[0-9]+)?"
    valid = text.str.contains(rf"^[-+]?({plain}|{whole}({decimal}[0-9]+)?)$")
    value = text.str.replace_all(gap, "").str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    return pl.when(valid).then(value / pl.col("scale")).otherwise(pl.col("special"))
