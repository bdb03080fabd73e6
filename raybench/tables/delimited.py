"""Finds the table in a text file: its separator, its header, and the lines around it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import polars as pl

from raybench import limits
from raybench.errors import InputError
from raybench.tables.numbers import MISSING, ROUGHLY_A_NUMBER, looks_numeric
from raybench.tables.table import Table, check_shape, unique_names

SEPARATORS = "\t;|,"
"""In order of preference: a comma may as well be a decimal mark."""
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 300, 2_000_000
_BLANKS = " \t\n\xa0\u2009\u202f\u3000\u200b\ufeff\x1a\0"
_HEADER_WITHIN, _DETAILS_LIKE_DATA = 100, 5
"""How far down a header is sought, and how many lines above it, such as "Rows,20", may look like data."""
_DECORATION = re.compile(r"```.*|sep=.?|[-:+= ]*---[-:+= ]*", re.IGNORECASE)
_UNIT = re.compile(
    r"[(\[].*[)\]]|[-%$€£]|°.?|[kcmµμn]?(m|g|s|l)[²³23]?|h|hrs?|min|sec|(hour|day|year|second|unit|point)s?|"
    r"usd|eur|gbp|sq ?ft|in|ft|lbs?|pcs|count|no\.?|text|n/a",
    re.IGNORECASE,
)


class Row(NamedTuple):
    """One row of a text file, with the line on which it starts and whether a blank line precedes it."""

    line: int
    cells: list[str]
    after_gap: bool


def read_delimited(text: str, name: str, most_rows: limits.Limit | None, separator: str = "") -> Table:
    """Read a table from CSV-like text, inferring its separator and header. `name` is for messages."""
    top = text[: text.find("\n", _SAMPLE_CHARACTERS) + 1 or None]
    declared = re.match(r'\s*"?sep=(.)', top, re.IGNORECASE)
    separator = separator or (declared[1] if declared else _separator(top))
    sample = _sample(top, separator)
    if len(sample) < _SAMPLE_ROWS:  # A quote may have been cut off, or left open.
        sample = list(islice(_rows(text, separator, name), _SAMPLE_ROWS))
    if not sample:
        raise InputError(f"{name} has no rows.", "Check the export that made it.")
    limits.TABLE_COLUMNS.check(max(len(row.cells) for row in sample), name)
    header, start = _header(sample, separator)
    if start == len(sample):
        return Table(name, pl.DataFrame())
    first_line = sample[start].line
    body = text.split("\n", first_line - 1)[-1]
    height = body.count("\n") + (not body.endswith("\n")) - body.count("\n\n")
    check_shape(height, len(header), name, most_rows)
    table = _rows_of_data(_cells(body, separator, len(header), name, first_line), header, name, first_line)
    table.point_is_usual = separator != ";"
    return table


def _sample(text: str, separator: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(InputError):  # The text may end inside a quoted cell.
        rows.extend(islice(_rows(text, separator, ""), _SAMPLE_ROWS))
    return rows


def _rows(text: str, separator: str, name: str, first_line: int = 1) -> Iterator[Row]:
    """The rows that hold anything. A space as the separator stands for any run of blanks."""
    lines: Iterator[str] = io.StringIO(text, newline="\n")
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    # One more line, which only a quote that was never closed can swallow.
    reader = csv.reader(chain(lines, ["\0"]), delimiter=separator, skipinitialspace=True)
    line, gap = first_line, False
    try:
        for record in reader:
            if record == ["\0"]:
                return
            if record and record[-1].endswith("\0"):
                raise csv.Error
            cells = [cell.strip(_BLANKS) for cell in record]
            whole = "".join(cells)
            if filled := bool(whole) and not _DECORATION.fullmatch(whole):
                yield Row(line, cells, gap)
            line, gap = reader.line_num + first_line, not filled
    except csv.Error:
        raise InputError(
            f"{name} has a quote on line {line} that is never closed, or a cell of over 131,072 characters.",
            "Close or remove the quote.",
            line=line,
        ) from None


def _separator(text: str) -> str:
    """Return the separator that gives most rows of one width, and numbers in their cells."""
    even_rows: Counter[str] = Counter()

    def merit(separator: str) -> tuple[float, int]:
        rows = [row.cells for row in _sample(text, separator)]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if not widths:
            return 0.0, len(rows)
        width, count = widths.most_common(1)[0]
        even_rows[separator] = count
        cells = [cell for row in rows if len(row) == width for cell in row[:50] if cell]
        return count * (1 + sum(map(looks_numeric, cells)) / max(1, len(cells))), len(rows)

    merits = {separator: merit(separator) for separator in SEPARATORS}
    # Decimal commas split rows evenly too, and into numbers, but they do not split the header.
    if even_rows[","] < max(even_rows[";"], even_rows["\t"]):
        del merits[","]
    best = max(merits, key=lambda separator: merits[separator][0])
    score, rows = merits[best]
    # Spaces must split nearly every line, header included, and better than anything else does.
    if (
        score < 2 * rows - 2
        and (by_spaces := merit(" ")[0]) > max(score, 1.2 * rows)
        and by_spaces > 1.5 * score
    ):
        return " "
    return best if score else ","


def _header(sample: list[Row], separator: str) -> tuple[list[str], int]:
    """The header's cells, and the position of the first row of data."""
    later = sample[len(sample) // 2 :]
    width = max(Counter(len(row.cells) for row in rows).most_common(1)[0][0] for rows in (sample, later))
    body = [row.cells for row in later if len(row.cells) == width] or [[""] * width]
    used = [i for i in range(width) if any(cells[i] for cells in body)]
    numeric = [i for i in used if _mostly_numbers([cells[i] for cells in body])]
    top = sample[:_HEADER_WITHIN]
    kinds = [_kind(row.cells, used, numeric) for row in top]
    first_data = kinds.index("data") if "data" in kinds else len(kinds)

    if not numeric and "names" in kinds and _recurs(sample[kinds.index("names") :], used):
        return [""] * width, kinds.index("names")
    if "names" in kinds and kinds[: kinds.index("names")].count("data") <= _DETAILS_LIKE_DATA:
        position = kinds.index("names")
        # A title or a row of group names may come first. Over one column of numbers, though, a second row of
        # words is as likely a row with a bad cell.
        for below in range(position + 1, len(top) if numeric else 0):
            if kinds[below] in ("data", "mixed"):
                break
            names, rival = ({cell for cell in top[i].cells if cell} for i in (position, below))
            plausible = len(numeric) > 1 or top[below].after_gap or len(rival) > len(names)
            if kinds[below] == "names" and len(rival) >= len(names) and plausible and not _units(top[below]):
                position = below
    elif above := [i for i in range(first_data) if len(top[i].cells) > 1 and kinds[i] != "remark"]:
        # Names that are numbers, as in "seed,0.1,0.3", or fewer names than columns.
        position = next((i for i in above if kinds[i] == "mixed"), above[-1])
    else:
        return [""] * width, first_data if "data" in kinds else 0

    header, start = top[position].cells, position + 1
    if numeric and start < len(top) and kinds[start] != "data" and _units(top[start]):
        start += 1
    if separator in " \t" and len(header) == width - 1 and width - 1 in used:
        header = ["", *header]  # R gives its row names no heading
    return header, start


def _kind(cells: list[str], used: list[int], numeric: list[int]) -> str:
    """What a row looks like, given which columns hold anything further down, and which hold numbers."""
    if cells[0].endswith(":") or (cells[0].startswith("#") and len(cells[0]) > 1 and len(cells) < len(used)):
        return "remark"
    if used and len(cells) <= used[-1]:
        return "short"
    if numeric == [0] and not cells[0] and all(cells[i] for i in used[1:]):  # Only pandas' index is numbers.
        return "names"
    given = [cells[i] for i in numeric if cells[i].lower() not in MISSING]
    words = sum(not looks_numeric(cell) for cell in given)
    if 2 * sum(bool(cells[i]) for i in used) <= len(used) and not (words and not cells[0]):
        return "remark"
    if not numeric or 0 < words == len(given):
        return "names"
    return "mixed" if words else "data"


def _recurs(rows: list[Row], used: list[int]) -> bool:
    """Return whether most of the first row's words come again in their columns, as names would not."""
    first = rows[0].cells
    others = [row.cells for row in rows if row.cells != first and len(row.cells) == len(first)]
    return 2 * sum(bool(first[i]) and any(cells[i] == first[i] for cells in others) for i in used) > len(used)


def _units(row: Row) -> bool:
    return all(_UNIT.fullmatch(cell) for cell in row.cells if cell)


def _mostly_numbers(cells: list[str]) -> bool:
    given = [cell for cell in cells if cell.lower() not in MISSING]
    return 2 * sum(map(looks_numeric, given)) > len(given)


def _cells(body: str, separator: str, width: int, name: str, first_line: int) -> pl.DataFrame:
    """Split the text below the header into cells, with a row of nulls for each line that holds no data."""
    schema = dict.fromkeys(map(str, range(width)), pl.String)
    read = partial(pl.read_csv, has_header=False, schema=schema, missing_columns="insert")
    marks = ("\n#", "---", "```", f'{separator} "', '  "', '\n "')
    if (
        separator != " "
        and separator.isascii()
        and not any(mark in f"\n{body[:3]}" or mark in body for mark in marks)
    ):
        with suppress(pl.exceptions.PolarsError):
            return read(body.encode(), separator=separator)
    # Polars reads only regular CSV. Comments, rules, stray quotes and long rows need it written again.
    regular = io.StringIO()
    writer, line = csv.writer(regular, lineterminator="\n"), first_line
    for row in _rows(body, separator, name, first_line):
        if row.cells[0].startswith("#") and len(row.cells) != width:
            continue
        if any(row.cells[width:]):
            raise InputError(
                f"{name} has {len(row.cells)} cells on line {row.line}, under a header of {width}.",
                "Put quotes round a cell that holds the separator, as a decimal comma may be.",
                line=row.line,
            )
        regular.write("\n" * (row.line - line))
        writer.writerow(row.cells[:width])
        line = row.line + 1 + "".join(row.cells).count("\n")
    return read(regular.getvalue().encode() or b"\n")


def _rows_of_data(cells: pl.DataFrame, header: list[str], name: str, first_line: int) -> Table:
    """Leave out blank rows, repeated headers, remarks below the table, and empty columns with no name."""
    spans = pl.sum_horizontal(pl.all().str.count_matches("\n", literal=True)) + 1
    lines = cells.select(spans.cum_sum() - spans + first_line).to_series()
    cells = cells.select(pl.all().str.strip_chars(_BLANKS).replace("", None))
    first, filled = cells.to_series(), cells.select(pl.sum_horizontal(pl.all().is_not_null())).to_series()
    same = (pl.nth(i).eq_missing(pl.lit(cell or None, pl.String)) for i, cell in enumerate(header))
    repeated = cells.select(pl.all_horizontal(same)).to_series()
    alone = (filled == 1) & ~first.str.contains(f"^{ROUGHLY_A_NUMBER}$").fill_null(True)
    alone &= sum(map(bool, header)) > 1
    remarks = alone & ((alone & (filled.shift() == 0).fill_null(False)).cum_sum() > 0)
    notes = [f"Line {lines[i]} is a remark, not a row: {first[i][:60]!r}." for i in remarks.arg_true()[:5]]
    kept = (filled > 0) & ~repeated & ~remarks
    cells.columns = unique_names(header)
    columns = [
        column for column, cell in zip(cells.filter(kept), header, strict=True) if cell or column.count()
    ]
    return Table(name, pl.DataFrame(columns).rechunk(), lines.filter(kept), notes=notes)
