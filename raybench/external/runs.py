"""Prepares the rows of a table of results: selects them, reads their labels, and finds unfinished runs."""

import ast
import decimal
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import polars as pl

from raybench.analysis.sentences import some
from raybench.errors import InputError, suggest
from raybench.external.headings import column_called, of_kind
from raybench.tables import Table, folded
from raybench.tables.records import frame_of

Label = int | float | str

_UNFINISHED = re.compile(
    r"crash(ed)?|fail(ed|ure)?|error(ed)?|killed|aborted|cancell?ed|interrupted|preempt\w+|timed?_?out|oom|"
    r"pruned|running|paused|pending|waiting|queued|scheduled|incomplete|diverged"
)
_NO_LABEL = ("", "nan", "na", "null", "-")


class ScoredRun(NamedTuple):
    """One score of one arm. A row of a wide table holds a run of each arm."""

    row: int
    arm: str
    score: float | None
    """NaN is a diverged run. None is a cell that was left empty, or a run that did not finish."""


@lru_cache(maxsize=50_000)
def label(cell: str) -> Label:
    """Normalise a label, so that 7, 07, 7.0 and 7e0 are equal, and so are words in any letter case."""
    text = folded(cell)
    if re.fullmatch(r"[-+]?\d{1,40}([.,]\d{0,40})?(e[-+]?\d{1,2})?", text):
        number = decimal.Decimal(text.replace(",", "."))
        return int(number) if number == int(number) else float(number)
    return text


def labels(table: Table, column: str, rows: Sequence[int]) -> list[Label]:
    """Return the labels of these rows in a column. A missing one is the empty text."""
    found = (label("" if cell is None else str(cell)) for cell in table.cells[column][rows].to_list())
    return ["" if each in _NO_LABEL else each for each in found]


def unpacked(table: Table) -> Table:
    """Give each key of the `config` and `summary` dicts, which W&B's API returns, a column of its own."""
    cells = table.cells
    for column in table.columns:
        if folded(column) not in ("config", "summary", "params", "metrics"):
            continue
        if cells[column].dtype == pl.Struct or (
            cells[column].dtype == pl.String and cells[column].str.starts_with("{").all()
        ):
            records = [{column: _dict(table, column, row)} for row in range(cells.height)]
            added = frame_of(records, table.name).drop(cells.columns, strict=False)
            cells = cells.drop(column).hstack(added.get_columns())
    return table if cells is table.cells else replace(table, cells=cells)


def _dict(table: Table, column: str, row: int) -> Any:
    cell = table.cells[column][row] or {}
    if isinstance(cell, dict):
        return cell
    try:
        if cell.startswith('{"'):
            return json.loads(cell)
        plain = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", cell)
        return ast.literal_eval(re.sub(r"(?<=[ \[])(-?inf|nan)(?=[,}\]])", r"'\1'", plain))
    except (ValueError, SyntaxError, TypeError, RecursionError):
        raise InputError(
            f"{table.name} has no dict in column {column!r} for {table.name_cells(column, [row])}.",
            "Export the runs with a column for each setting and metric.",
        ) from None


def selected(table: Table, where: Mapping[str, str]) -> Table:
    """Keep the rows that have these values in these columns."""
    for name, value in where.items():
        column = column_called(table, name)
        found = labels(table, column, range(table.cells.height))
        kept = pl.Series([each == label(value) for each in found])
        if not kept.any():
            raise InputError(
                f"{table.name} has no row where {column} is {value!r}.",
                suggest(value, list(map(str, dict.fromkeys(found)))[:50]),
            )
        lines = pl.int_range(1, len(kept) + 1, eager=True) if table.lines is None else table.lines
        table = replace(table, cells=table.cells.filter(kept), lines=lines.filter(kept))
    return table


def unfinished(table: Table, rows: Sequence[int], arms: Sequence[Any]) -> dict[int, str]:
    """Name each row whose run did not finish, since its score is only the last that it logged."""
    found = {}
    for column in of_kind(table, "status"):
        for row, state in zip(rows, labels(table, column, rows), strict=True):
            if _UNFINISHED.fullmatch(str(state)):
                found[row] = f"{_run_name(table, row)} is marked {table.cells[column][row]}"
    # Tune's table gives no state. A trial that failed, or that a scheduler stopped, is shorter than the rest.
    if (steps := table.find("training_iteration")) and table.find("trial_id"):
        found |= short_runs(table, steps, rows, arms)
    return found


def short_runs(table: Table, column: str, rows: Sequence[int], arms: Sequence[Any]) -> dict[int, str]:
    """Name each row whose run ended before the step that most runs of its arm reached."""
    length, usual = pl.col("length"), pl.col("length").max().over("arm")
    lengths = pl.DataFrame({"row": rows, "arm": map(str, arms), "length": table.numbers(column).values[rows]})
    short = lengths.with_columns(usual=usual).filter(
        length < usual, (length == usual).mean().over("arm") > 0.5
    )
    return {
        row: f"{_run_name(table, row)} stopped at {column} {done:g} of {most:g}"
        for row, _, done, most in short.iter_rows()
    }


def _run_name(table: Table, row: int) -> str:
    columns = filter(None, map(table.find, ("name", "tags.mlflow.runName", "run_id", "trial_id", "number")))
    name = next((cell for column in columns if (cell := table.cells[column][row]) is not None), None)
    return f"the run on {table.place(row)}" if name is None else f"run {str(name)!r} ({table.place(row)})"


def places(table: Table, rows: Sequence[int]) -> str:
    """Name the first few of these rows, for a message."""
    return some([table.place(row) for row in dict.fromkeys(rows)])
