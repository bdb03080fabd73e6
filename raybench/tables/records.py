"""Reads tables from JSON: records, columns, JSON Lines, and the layouts that pandas writes."""

import json
import re
from collections import Counter
from contextlib import suppress
from typing import Any

import polars as pl

from raybench import limits
from raybench.errors import InputError
from raybench.tables.table import Table, check_shape, unique_names

_VALUE = re.compile(r"[^\s,]")


def read_json(text: str, name: str, most_rows: limits.Limit | None) -> Table:
    """Read a table from JSON or JSON Lines text. `name` is for messages."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        record = dict(pairs)
        if len(record) < len(pairs):
            [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f"{name} has the key {repeated!r} twice in one object.", "Keep one of them.")
        return record

    decoder = json.JSONDecoder(
        object_pairs_hook=without_repeats, parse_int=str, parse_float=str, parse_constant=str
    )
    if (lines := text.count("\n{") + text.startswith("{")) > 1:
        check_shape(lines, 1, name, most_rows)
        # Polars reads JSON Lines, but not Python's NaN, nor a key whose values are nested in several ways.
        with suppress(pl.exceptions.PolarsError):
            cells = pl.read_ndjson(text.encode(), infer_schema_length=None)
            check_shape(*cells.shape, name, most_rows)
            if not any(dtype.is_nested() for dtype in cells.dtypes):
                cells.columns = unique_names(cells.columns)
                return Table(name, cells.with_columns(pl.col(pl.String).str.strip_chars().replace("", None)))
    values, position = [], 0
    try:
        while start := _VALUE.search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            values.append(value)
        cells = frame_of(values[0] if len(values) == 1 else values, name)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name} is not valid JSON: {error.msg.lower()} at line {error.lineno}, column {error.colno}.",
            "Correct it, or export it again.",
            line=error.lineno,
        ) from None
    except RecursionError:
        raise InputError(
            f"{name} is nested too deeply to be a table.", "Save a list of flat records."
        ) from None
    check_shape(*cells.shape, name, most_rows)
    return Table(name, cells)


def frame_of(value: Any, name: str) -> pl.DataFrame:
    """Turn a parsed JSON value into columns of text. A nested key is named by its path, as in `eval.loss`."""
    columns = _columns(value, name)
    names = unique_names([_text(key) or "" for key in columns])
    height = max(map(len, columns.values()), default=0)
    return pl.DataFrame(
        pl.Series(title, list(map(_text, cells)), pl.String).extend_constant(None, height - len(cells))
        for title, cells in zip(names, columns.values(), strict=True)
    )


def _columns(value: Any, name: str) -> dict[str, list[Any]]:
    if isinstance(value, list) and all(isinstance(row, dict) for row in value):
        records = [_flat(row) for row in value]
        keys = dict.fromkeys(key for record in records for key in record)
        check_shape(len(records), len(keys), name, None)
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
            check_shape(len(index), len(nested), name, None)
            return {"index": index, **{key: list(map(column.get, index)) for key, column in nested.items()}}
        return _columns([value], name)
    raise InputError(f"{name} holds JSON, but no table.", 'Save a list of records: [{"seed": 0, ...}, ...].')


def _holds(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    if not prefix and dict not in map(type, record.values()):
        return record
    flat = {}
    for key, value in record.items():
        flat.update(_flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat


def _text(value: Any) -> str | None:
    if value is None:
        return None
    text = value.strip() if isinstance(value, str) else json.dumps(value, default=str)
    return (text if text.isascii() else text.encode(errors="replace").decode()) or None
