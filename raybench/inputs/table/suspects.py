"""Columns and rows that would let a model score well for the wrong reason."""

import re
import shlex
from collections.abc import Iterator

import numpy as np

from raybench.inputs.table.columns import Column
from raybench.tables import folded

ID_NAME = re.compile(r"(^|_)(id|idx|index|key|no|nr|number|row|uuid)\.?$|^id_")
LEAK = 0.02
"""The share of the target's variety that may be left between neighbours in a leaking column."""
COMPARED_ROWS = 20_000
REPEATED = 0.05


def counts_rows(values: np.ndarray) -> bool:
    return bool(len(values) > 1 and np.all(np.diff(np.sort(values)) == 1))


def suspicions(
    columns: list[Column], features: np.ndarray, target: np.ndarray, classes: int
) -> Iterator[str]:
    """`features` has a column of numbers, or of category codes, for each of `columns`."""
    rows = np.random.default_rng(0).permutation(len(target))[:COMPARED_ROWS]
    for column, values in zip(columns, features.T, strict=True):
        drop = f"--drop {shlex.quote(column.name)}"
        if _is_identifier(column, values):
            yield f"Column {column.name!r} looks like an id or free text. If it is, leave it out with {drop}."
        elif _unexplained(values[rows], target[rows], classes) < LEAK:
            yield (
                f"Column {column.name!r} predicts the target almost perfectly by itself. "
                f"If it is not known before the target is, leave it out with {drop}."
            )


def repeats(features: np.ndarray, target: np.ndarray) -> Iterator[str]:
    """Equal rows must be adjacent. They are to be expected where every column has few values."""
    rows = np.nan_to_num(np.column_stack([features, target]), nan=np.inf)
    copies = int((rows[1:] == rows[:-1]).all(axis=1).sum())
    distinct = len(rows) - copies
    if copies > REPEATED * len(rows) and any(len(np.unique(column)) > distinct / 2 for column in rows.T):
        yield (
            f"{copies:,} rows repeat another exactly, so test rows are also trained on. "
            "Remove the copies, or keep them together with --group."
        )


def _is_identifier(column: Column, values: np.ndarray) -> bool:
    mostly_distinct = len(np.unique(values)) > 0.9 * len(values)
    if column.kind == "category":
        return mostly_distinct
    name = folded(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column.name))
    whole = column.kind == "number" and bool(np.all(values == np.round(values)))
    return whole and mostly_distinct and (bool(ID_NAME.search(name)) or counts_rows(values))


def _unexplained(values: np.ndarray, target: np.ndarray, classes: int) -> float:
    """How much the targets of neighbours in this column differ, as a share of what chance gives."""
    if len(np.unique(target)) < 2:
        return 1.0
    if classes:
        ordered = target[np.argsort(values, kind="stable")]
        shares = np.unique(target, return_counts=True)[1] / len(target)
        changes = np.count_nonzero(np.diff(ordered)) - (len(shares) - 1)
        return float(changes / len(target) / (1 - shares @ shares))
    ranks = np.searchsorted(np.sort(target), target)[np.argsort(values, kind="stable")]
    return float(np.square(np.diff(ranks)).mean() / (2 * ranks.var()))
