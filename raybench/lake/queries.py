"""Runs a ready-made query, a user's file or SQL over a lake."""

import ast
import os
import re
import sys
import traceback
import types
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from raybench import limits
from raybench.builtin_files import builtin_files
from raybench.errors import InputError, RaybenchError, suggest
from raybench.lake.lake import Lake, Location
from raybench.lake.schemas import TABLES
from raybench.tables.files import decode, read_bytes

Frame = pl.LazyFrame | pl.DataFrame
Query = str | os.PathLike[str] | Callable[[Lake], Frame]

RELATIONS = (*TABLES, "knobs", "standings")
"""What SQL can select from, besides the ready-made queries."""

_SQL = re.compile(
    r"\s*(--|/\*|\(|(select|with|from|show|explain|values|table)\b\s*[^\w.]|\w+\s+.*\bfrom\b)", re.I | re.S
)
_TEXT_IN_SQL = re.compile(r"'(?:[^']|'')*'")
_FILE_FIX = "A query file defines `query(lake)`, which returns a polars frame. See `raybench query --help`."


@dataclass(frozen=True)
class Answer:
    """The table that a query gave, with the query's own note on it."""

    table: pl.DataFrame
    note: str | None = None
    """What the query's own `note(table)` says about it."""


def query(
    what: Query, lake: Location = None, *, idea: str | None = None, track: str | None = None
) -> pl.DataFrame:
    """Ask a lake a question, and return the answer as a polars frame.

    Args:
        what: The name of a ready-made query or of a table, SQL, a `.sql` file, a `.py` file that defines
            `query(lake)`, or a function that takes a `Lake` and returns a frame.
        lake: A `Lake`, a folder or an `s3://` address. The default is `RAYBENCH_LAKE`, or `./raybench-lake`.
        idea: If given, only the rows of this idea are kept.
        track: If given, only the rows of this track are kept.

    Returns:
        The query's result, collected.

    Raises:
        InputError: The lake or the query does not exist, or the query's file or SQL failed.

    >>> query("leaderboard")
    >>> query("SELECT arm, count(*) AS runs FROM runs GROUP BY arm", lake="results/lake")
    """
    return answer(what, lake, idea=idea, track=track).table


def answer(
    what: Query, lake: Location = None, *, idea: str | None = None, track: str | None = None
) -> Answer:
    """Run a query as `query` does, and return its note as well as its table."""
    lake = Lake(lake)
    lake.check_exists()

    def narrowed(frame: Frame) -> pl.DataFrame:
        return _keep(_keep(frame.lazy().collect(), idea, "idea", "arm"), track, "track")

    if callable(what):
        return Answer(narrowed(what(lake)))
    text = os.fspath(what)
    if text in builtin_files("analysis"):
        return _from_file(builtin_files("analysis")[text], lake, narrowed)
    if text in RELATIONS:
        return Answer(narrowed(getattr(lake, text)))
    if text.lower().endswith((".py", ".sql")):
        path = Path(text).expanduser()
        if path.suffix.lower() == ".py":
            return _from_file(path, lake, narrowed)
        return Answer(narrowed(_from_sql(_read(path), lake)))
    if _SQL.match(text):
        return Answer(narrowed(_from_sql(text, lake)))
    raise InputError(
        f"{text!r} is not a query's name, a table's name, a .py or .sql file, or SQL.",
        suggest(text, {*builtin_files("analysis"), *RELATIONS}),
    )


def ready_made() -> dict[str, str]:
    """Return the first line of each ready-made query's docstring, by the query's name."""
    return {
        name: (ast.get_docstring(ast.parse(_read(path))) or "").partition("\n")[0]
        for name, path in builtin_files("analysis").items()
    }


def source_of(name: str) -> str:
    """Return the source code of a ready-made query."""
    queries = builtin_files("analysis")
    if name not in queries:
        raise InputError(f"There is no ready-made query {name!r}.", suggest(name, queries))
    return _read(queries[name])


def _keep(table: pl.DataFrame, name: str | None, *columns: str) -> pl.DataFrame:
    if name is None:
        return table
    column = next((column for column in columns if column in table.columns), None)
    if column is None:
        raise InputError(f"This query's result has no column {columns[0]!r}.", f"Leave out --{columns[0]}.")
    return table.filter(pl.col(column).cast(pl.String) == name)


def _read(path: Path) -> str:
    return decode(read_bytes(path, limits.SOURCE_BYTES.most), str(path))


def _from_file(path: Path, lake: Lake, finish: Callable[[Frame], pl.DataFrame]) -> Answer:
    source = _read(path)
    module = types.ModuleType(f"raybench_query_{uuid.uuid4().hex}")
    module.__file__ = str(path)
    with _running(module, path):
        exec(compile(source, path, "exec"), module.__dict__)
        if not callable(getattr(module, "query", None)):
            raise InputError(f"{path} defines no function `query`.", _FILE_FIX)
        frame = module.query(lake)
        if not isinstance(frame, Frame):
            raise InputError(f"The query in {path} returned {type(frame).__name__}.", _FILE_FIX)
        table = finish(frame)
        note = getattr(module, "note", None)
        return Answer(table, note(table) if callable(note) else None)


@contextmanager
def _running(module: types.ModuleType, path: Path) -> Iterator[None]:
    """Let a file import its neighbours, keep its prints out of the result, and explain its errors."""
    folder = str(path.absolute().parent)
    sys.modules[module.__name__] = module
    sys.path.append(folder)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except RaybenchError:
        raise
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        raise InputError(
            f"The query in {path} failed{f' at line {line}' if line else ''}: "
            f"{type(error).__name__}: {_without_plan(error)}",
            "Put the file right and run it again.",
            *("error", str(path.absolute()), line),
        ) from error
    finally:
        sys.path.remove(folder)
        del sys.modules[module.__name__]


def _from_sql(sql: str, lake: Lake) -> pl.DataFrame:
    # Opening a table reads it, so only those that the SQL names are opened.
    words = set(re.findall(r"\w+", _TEXT_IN_SQL.sub("", sql).lower()))
    queries = builtin_files("analysis")
    frames = {name: getattr(lake, name) for name in RELATIONS if name in words}
    for name in queries.keys() - set(RELATIONS):
        if re.search(rf'\b(from|join)\s+"?{name}\b', sql, re.I):
            frames[name] = query(name, lake)
    frames |= {
        spelling: frames[spelling.lower()]
        for spelling in re.findall(r"\w+", sql)
        if spelling.lower() in frames
    }
    try:
        return pl.SQLContext(frames).execute(sql).collect()
    except pl.exceptions.PolarsError as error:
        raise InputError(
            f"The SQL failed: {_without_plan(error)}",
            f"It is polars' dialect. It can select from {', '.join(dict.fromkeys([*RELATIONS, *queries]))}.",
        ) from error


def _without_plan(error: Exception) -> str:
    return str(error).partition("\n\nResolved plan")[0].strip()
