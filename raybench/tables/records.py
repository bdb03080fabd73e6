"""Reads tables from JSON: records, columns, JSON Lines, and the layouts that pandas writes."""

import json
from collections import Counter
from typing import Any

import polars as pl

from raybench.errors import InputError
from raybench.tables.delimited import MOST_COLUMNS
from raybench.tables.table import Table, unique_names

MOST_CELLS = 100_000_000


def read_json(text: str, name: str) -> Table:
    """Read a table from JSON or JSON Lines text. `name` is for messages."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        record = dict(pairs)
        if len(record) < len(pairs):
            [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f"{name} has the key {repeated!r} twice in one object.", "Keep one of them.")
        return record

    decoder = json.JSONDecoder(object_pairs_hook=without_repeats, parse_int=str)
    values, position = [], 0
    try:
        while (position := _next_value(text, position)) < len(text):
            value, position = decoder.raw_decode(text, position)
            values.append(value)
        return table_of(values[0] if len(values) == 1 else values, name)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name} is not valid JSON: {error.msg.lower()} at line {error.lineno}, column {error.colno}.",
            "Correct it, or export it again.",
        ) from None
    except RecursionError:
        raise InputError(
            f"{name} is nested too deeply to be a table.", "Save a list of flat records."
        ) from None


def _next_value(text: str, position: int) -> int:
    while position < len(text) and (text[position].isspace() or text[position] == ","):
        position += 1
    return position


def table_of(value: Any, name: str) -> Table:
    """Turn a parsed JSON value into a table whose cells are text."""
    columns = _columns(value, name)
    height = max(map(len, columns.values()), default=0)
    check_shape(height, len(columns), name)
    series = [
        pl.Series(title, [*map(_text, cells), *[None] * (height - len(cells))], dtype=pl.String)
        for title, cells in zip(
            unique_names([_text(key) or "" for key in columns]), columns.values(), strict=True
        )
    ]
    return Table(name, pl.DataFrame(series))


def check_shape(height: int, width: int, name: str) -> None:
    """Raise `InputError` if a table has more columns or cells than the limits allow."""
    if width > MOST_COLUMNS or height * width > MOST_CELLS:
        raise InputError(
            f"{name} has {height:,} rows of {width:,} columns, and the limits are {MOST_COLUMNS:,} columns "
            f"and {MOST_CELLS:,} cells.",
            "Keep only what is needed.",
        )


def _columns(value: Any, name: str) -> dict[str, list[Any]]:
    if isinstance(value, list) and all(isinstance(row, dict) for row in value):
        records = [_flat(row) for row in value]
        keys = dict.fromkeys(key for record in records for key in record)
        check_shape(len(records), len(keys), name)
        return {key: [record.get(key) for record in records] for key in keys}
    if isinstance(value, list) and all(isinstance(row, list) and len(row) == len(value[0]) for row in value):
        header = unique_names([str(cell) for cell in value[0]])
        return {key: [row[i] for row in value[1:]] for i, key in enumerate(header)}
    if isinstance(value, dict):
        if isinstance(value.get("columns"), list) and _holds(value.get("data"), list):
            return _columns([value["columns"], *value["data"]], name)
        tables = [key for key, item in value.items() if _holds(item, dict)]
        if len(tables) == 1:
            return _columns(value[tables[0]], name)
        if tables:  # a list of records for each arm
            return _columns([{"name": key, **row} for key in tables for row in value[key]], name)
        if lists := {key: item for key, item in value.items() if isinstance(item, list)}:
            return lists
        if nested := {key: item for key, item in value.items() if isinstance(item, dict)}:
            if all(key.isdigit() for key in nested):
                return _columns([{"index": key, **row} for key, row in nested.items()], name)
            index = list(dict.fromkeys(label for column in nested.values() for label in column))
            check_shape(len(index), len(nested), name)
            return {"index": index, **{key: list(map(column.get, index)) for key, column in nested.items()}}
        return _columns([value], name)
    raise InputError(f"{name} holds JSON, but no table.", 'Save a list of records: [{"seed": 0, ...}, ...].')


def _holds(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in record.items():
        flat.update(_flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat


def _text(value: Any) -> str | None:
    if value is None:
        return None
    text = json.dumps(value) if isinstance(value, bool | list | dict) else str(value).strip()
    return text.encode(errors="replace").decode() or None
