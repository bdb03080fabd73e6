"""Turns the tags of verdicts into columns. The lake stores them as JSON, so that all fit one schema."""

import json

import polars as pl

PREFIX = "tag_"


def with_tag_columns(verdicts: pl.LazyFrame) -> pl.LazyFrame:
    """Add a column `tag_<name>` for each tag.

    A tag belongs to a version of an idea: every verdict on that version shows the value that was given last.
    A replication therefore need not repeat its screen's tags, and an empty value removes one.
    """
    tagged = verdicts.filter(pl.col("tags").is_not_null()).sort("written_at", "sweep_id")
    latest: dict[str, dict[str, str | None]] = {}
    for version, tags in tagged.select(_version(), "tags").collect().iter_rows():
        for name, value in json.loads(tags).items():
            latest.setdefault(name, {})[version] = value or None
    return verdicts.with_columns(
        _version().replace_strict(values, default=None, return_dtype=pl.String).alias(PREFIX + name)
        for name, values in sorted(latest.items())
    )


def _version() -> pl.Expr:
    """An idea that did not load has no id, so its name is part of the key."""
    return pl.concat_str("idea_id", "idea", separator=" ", ignore_nulls=True)
