"""Times `--data` on a generated table of 1,000,000 rows, beside plain polars reading the same file.

    python benchmarks/tables.py [--rows 1000000]

The table has six columns of floats, one of them with `NA` for its gaps, two of categories, a date and a
target. Times are CPU seconds of this process, so they add up all its threads.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from raybench import InputError, limits
from raybench.inputs.options import Options
from raybench.inputs.table.making import saved_track
from raybench.tables import load_table


def generated(rows: int) -> pl.DataFrame:
    random = np.random.default_rng(0)
    table = pl.DataFrame({f"x{i}": random.normal(50, 20, rows).round(4) for i in range(6)})
    return table.with_columns(
        x0=pl.when(pl.col("x1") > 20).then("x0"),
        town=pl.Series(random.choice(["Bern", "Graz", "Lund", "Pisa", "Turku"], rows)),
        paid=pl.Series(random.choice(["yes", "no"], rows)),
        day=pl.Series(random.integers(19_000, 20_000, rows)).cast(pl.Date),
        y=(pl.col("x2") + pl.col("x3") + random.normal(0, 20, rows)).round(2),
    )


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def refused(path: Path, rows: int) -> None:
    with suppress(InputError):
        load_table(path, most_rows=limits.Limit(rows - 1, "rows", ""))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    table = generated(rows)
    european = {"separator": ";", "decimal_comma": True}
    formats = {
        "CSV": (
            partial(table.write_csv, null_value="NA"),
            partial(pl.read_csv, null_values="NA", try_parse_dates=True),
        ),
        "CSV, decimal commas": (
            partial(table.write_csv, **european),
            partial(pl.read_csv, try_parse_dates=True, **european),
        ),
        "Parquet": (table.write_parquet, pl.read_parquet),
        "JSON Lines": (table.write_ndjson, pl.read_ndjson),
    }
    print(
        "| Format | polars | `--data`, first time | Ratio | Again | Refusing a row too many |\n"
        + "|---" * 6
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        path = Path(folder, "table")
        for name, (write, read) in formats.items():
            write(path)
            load = partial(saved_track, Options.read({"data": path, "target": "y"}))
            peer, first, again, refusal = map(
                seconds, (partial(read, path), load, load, partial(refused, path, rows))
            )
            print(
                f"| {name} | {peer:.2f} | {first:.2f} | {first / peer:.0f}× | {again:.2f} | {refusal:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
