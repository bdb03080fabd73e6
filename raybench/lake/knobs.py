"""Turns configs into typed columns. The lake stores them as JSON, so that every idea fits one schema."""

import json
from collections import defaultdict
from typing import Any

import polars as pl

from raybench.plugins.space import distinct, on_one_scale

PREFIX = "hp_"


def with_knob_columns(runs: pl.LazyFrame) -> pl.LazyFrame:
    """Add a column `hp_<knob>` for each knob in these runs. It is null where a config lacks the knob."""
    return runs.with_columns(
        pl.col("config")
        .replace_strict(pl.Series(list(values)), column, default=None, return_dtype=column.dtype)
        .alias(PREFIX + knob)
        for knob, values in sorted(_values_by_knob(runs).items())
        for column in [_typed(list(values.values()))]
    )


def knob_rows(runs: pl.LazyFrame) -> pl.LazyFrame:
    """Return a row for each config and knob, with its `value` as text, and as a `number` if it is one."""
    rows = [
        (config, knob, _text(value), float(value) if type(value) in (int, float) else None)
        for knob, values in _values_by_knob(runs).items()
        for config, value in values.items()
    ]
    schema = pl.Schema({"config": pl.String, "knob": pl.String, "value": pl.String, "number": pl.Float64})
    return pl.LazyFrame(rows, schema=schema, orient="row")


def _values_by_knob(runs: pl.LazyFrame) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for config in runs.select(pl.col("config").drop_nulls().unique()).collect().to_series():
        for knob, value in json.loads(config).items():
            found[knob][config] = value
    return found


def _typed(values: list[Any]) -> pl.Series:
    """Return a knob's values in the narrowest type that keeps them apart, which is text for 1 and 1.0."""
    kinds = {type(value) for value in values if value is not None}
    if kinds == {bool}:
        return pl.Series(values, dtype=pl.Boolean)
    if kinds == {int} and all(abs(value or 0) < 2**63 for value in values):
        return pl.Series(values, dtype=pl.Int64)
    if kinds <= {int, float} and on_one_scale([v for v in distinct(values) if v is not None]):
        return pl.Series([None if value is None else float(value) for value in values], dtype=pl.Float64)
    return pl.Series([None if value is None else _text(value) for value in values], dtype=pl.String)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
