"""Saving a normalised table with a track file, from where it takes the path of any other track."""

import hashlib
import io
import math
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl

from raybench import tables
from raybench.cache import recall, remember
from raybench.ids import digest
from raybench.inputs.catalog import Catalog
from raybench.inputs.generated import save_generated
from raybench.inputs.options import TABLE_OPTIONS, Options
from raybench.inputs.table.normalise import Normalised, normalise
from raybench.plugins.description import TrackDescription
from raybench.tables import folded
from raybench.tables.files import errors_in
from raybench.tables.loading import parse_table, table_bytes

STEPS = 400
FEWEST_EPOCHS, MOST_EPOCHS = 5, 60
_FILES = ("table.py", "features.npy", "target.npy", "units.npy")


def table_track(options: Options, catalog: Catalog) -> TrackDescription:
    assert options.data
    with errors_in(options.data):
        file, warnings = saved_track(options)
    # The name stays out of the source, so that a renamed file finds its runs in the lake.
    stem = re.sub(r"(\.\w{1,7}){1,2}$", "", Path(options.data).name) if options.data != "-" else "table"
    unit = options.group or options.time
    return replace(
        catalog.track(str(file)),
        name=folded(f"{stem} {options.target}{f' by {unit}' if unit else ''}"),
        scope=_scope(options),
        warnings=tuple(warnings),
    )


def saved_track(options: Options) -> tuple[Path, list[str]]:
    """Return the track's file, whose path is a hash of the data, and the warnings about that data.

    A table is parsed once. After that, the hash of its bytes finds the answer in the cache.
    """
    assert options.data
    content = table_bytes(options.data)
    given = [getattr(options, option) for option in ("data", *TABLE_OPTIONS)]
    key = digest("table", hashlib.sha256(content).hexdigest(), given, _reader_hash())
    if (known := recall(key)) and all(known[0].with_name(file).exists() for file in _FILES):
        return known
    table = normalise(parse_table(content, options.data, decimal=options.decimal), options)
    source = Path(__file__).with_name("track.py").read_text("utf-8") + _subclass(table, options)
    arrays = {f"{name}.npy": _saved(getattr(table, name)) for name in ("features", "target", "units")}
    saved = save_generated({"table.py": source.encode(), **arrays}) / "table.py", table.warnings
    remember(key, saved)
    return saved


@cache
def _reader_hash() -> str:
    """Hash the code that reads a table, so that a change to it reads every table again."""
    files = [*sorted(Path(__file__).parent.glob("*.py")), *sorted(Path(tables.__file__).parent.glob("*.py"))]
    return digest([path.read_text("utf-8") for path in files], pl.__version__)


def _subclass(table: Normalised, options: Options) -> str:
    examples = 0.6 * len(table.target)
    batch_size = 32 if examples < 500 else 64 if examples < 10_000 else 256
    epochs = round(STEPS / math.ceil(examples / batch_size))
    settings = {
        "task": "classification" if table.classes else "regression",
        "metric_name": "cross-entropy" if table.classes else "MSE",
        "sampling": "fixed" if options.time else "resplit",
        "epochs": min(max(epochs, FEWEST_EPOCHS), MOST_EPOCHS),
        "batch_size": batch_size,
        "split_by": "time" if options.time else "group" if options.group else "row",
        "classes": table.classes,
        "levels": table.levels,
        "_labels": table.labels,
    }
    return "\n\nclass Table(_TableTrack):\n" + "".join(f"    {k} = {v!r}\n" for k, v in settings.items())


def _scope(options: Options) -> str:
    if options.time:
        return (
            f"The test set is the latest fifth of the rows by {options.time}, so the seeds cover "
            "initial weights and batch order, but no other period."
        )
    if options.group:
        return (
            f"No {options.group} is in two splits. The seeds cover which are held out, but not later times."
        )
    return "Rows are split at random, so the seeds cover no new groups (--group) or later times (--time)."


def _saved(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, np.ascontiguousarray(array))
    return file.getvalue()
