"""The lake as its users and the driver see it."""

import os
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Any, TypeAlias

import polars as pl
import pyarrow as pa

from raybench.errors import InputError, suggest
from raybench.lake import files
from raybench.lake.compaction import Compacted, compact_table
from raybench.lake.knobs import knob_rows, with_knob_columns
from raybench.lake.location import storage_at
from raybench.lake.reader import Problem, TableReader
from raybench.lake.schemas import TABLES, TableSchema
from raybench.lake.standings import standing_verdicts, with_standing
from raybench.lake.tags import with_tag_columns

DEFAULT_LOCATION = "raybench-lake"

Location: TypeAlias = "str | os.PathLike[str] | Lake | None"


class _Scan:
    """The table of this attribute's name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.__doc__ = TABLES[name].doc

    def __get__(self, lake: "Lake", owner: type) -> pl.LazyFrame:
        return self if lake is None else lake.scan(self.name)


def chosen_location(given: str | os.PathLike[str] | None) -> str:
    """Return the location that was given, or else that of the environment, or else the default."""
    return os.fspath(given or os.environ.get("RAYBENCH_LAKE") or DEFAULT_LOCATION)


class Lake:
    """A folder or an `s3://` prefix of Parquet tables. Nothing is created until it is written to.

    >>> lake = Lake("raybench-lake")
    >>> lake.runs.filter(phase="tune").group_by("arm", "hp_lr").agg(pl.mean("val_metric")).collect()
    """

    curves = _Scan()
    failures = _Scan()
    checks = _Scan()
    measurements = _Scan()
    yardsticks = _Scan()
    sweeps = _Scan()
    progress = _Scan()
    sources = _Scan()
    replications = _Scan()
    budgets = _Scan()
    decisions = _Scan()
    totals = _Scan()

    def __init__(self, location: Location = None) -> None:
        self._readers: dict[str, TableReader]
        if isinstance(location, Lake):
            self.__dict__.update(location.__dict__)
            return
        given = chosen_location(location)
        self._storage = storage_at(given)
        self._readers = {name: TableReader(self._storage, table) for name, table in TABLES.items()}

    def __repr__(self) -> str:
        return f"Lake({self.location!r})"

    @property
    def location(self) -> str:
        """The lake's absolute path or URI, with no secret in it."""
        return self._storage.location

    def scan(self, table_name: str) -> pl.LazyFrame:
        """A table as it is now, with one row for each key: the earliest written."""
        return self._readers[_table(table_name).name].snapshot().rows

    @property
    def runs(self) -> pl.LazyFrame:
        """The runs, with each knob of `config` as a typed column `hp_<knob>`."""
        return with_knob_columns(self.scan("runs"))

    @property
    def knobs(self) -> pl.LazyFrame:
        """`config`, `knob`, `value` (text) and `number`, to join to the runs on `config`."""
        return knob_rows(self.scan("runs"))

    @property
    def verdicts(self) -> pl.LazyFrame:
        """Every sweep's verdicts, with the gain in percent, whether a win needs `--replicate`, and tags."""
        return with_standing(with_tag_columns(self.scan("verdicts")))

    @property
    def standings(self) -> pl.LazyFrame:
        """The one verdict that stands for each idea, track and baseline."""
        return standing_verdicts(with_tag_columns(self.scan("verdicts")))

    def problems(self) -> list[Problem]:
        """Check every file of every table, and name the damaged and foreign ones."""
        for reader in self._readers.values():
            reader.snapshot()
        return [problem for reader in self._readers.values() for problem in reader.problems]

    def check_exists(self) -> None:
        """Raise an InputError unless some table has a file."""
        if not any(self._storage.entries(name) for name in TABLES):
            raise InputError(
                f"There is no lake at {self.location}.",
                "Name one with --lake or RAYBENCH_LAKE, or make one with `raybench sweep`.",
            )

    def create(self) -> None:
        """Make the lake's folder if it is new, with a file that makes git ignore it."""
        self._storage.create()

    def check_writable(self) -> None:
        """Raise an InputError unless a sweep could write here."""
        self._storage.check_writable()
        # Every writer adds to `sweeps`, so this refuses a lake that a newer raybench has used.
        self.scan("sweeps")

    def append(self, table_name: str, rows: Iterable[Mapping[str, Any]], sweep_id: str) -> None:
        """Add rows as one file, which appears whole or not at all. Columns left out are null."""
        table = _table(table_name)
        stamp = {"sweep_id": sweep_id, "written_at": datetime.now(UTC)}
        stamped = [{**stamp, **row} for row in rows]
        if unknown := set().union(*stamped) - table.columns.keys():
            raise ValueError(f"{table.name} has no column {', '.join(sorted(unknown))}")
        if stamped:
            files.write(self._storage, table, sweep_id, [_to_arrow(stamped, table)])

    def put_file(self, relative_path: str, content: bytes) -> str:
        """Store a file beside the tables, whole or not at all, and return where it lies."""
        path = PurePosixPath(relative_path)
        if path.is_absolute() or ".." in path.parts or not path.parts or path.parts[0] in TABLES:
            raise ValueError(f"{relative_path!r} is not a path beside the lake's tables")
        with self._storage.writing(str(path.parent)) as draft:
            draft.write_bytes(content)
            self._storage.publish(draft, str(path))
        return f"{self.location.partition('?')[0]}/{path}"

    def reserve(self, name: str, owner: str) -> bool:
        """Return whether no other owner has this name, even where listings lag behind writes."""
        return self._storage.reserve(f"reserved/{name}", owner)

    def file_names(self, folder: str) -> list[str]:
        """The files that `put_file` has stored in a folder."""
        return [PurePosixPath(entry.path).name for entry in self._storage.entries(folder)]

    def file_paths(self, folder: str) -> list[str]:
        """Return the files under a folder, by their paths from the lake's top."""
        return [entry.path for entry in self._storage.entries(folder)]

    def read_file(self, relative_path: str) -> bytes:
        """Return the content of a file that lies beside the tables."""
        with self._storage.open(relative_path) as file:
            return file.read()

    def compact(self, sweep_id: str | None = None) -> list[Compacted]:
        """Merge each table's files, or just one sweep's, into one. Safe beside sweeps and readers."""
        self.scan("sweeps")
        return [compact_table(self._storage, table, sweep_id) for table in TABLES.values()]


def compact(lake: Location = None) -> list[Compacted]:
    """Merge each table of a lake into one file, with one row for each key."""
    lake = Lake(lake)
    lake.check_exists()
    return lake.compact()


def _table(name: str) -> TableSchema:
    if name not in TABLES:
        raise InputError(f"A lake has no table {name!r}.", suggest(name, TABLES))
    return TABLES[name]


def _to_arrow(rows: list[dict[str, Any]], table: TableSchema) -> pa.Table:
    columns = {name: [row.get(name) for row in rows] for name in table.columns}
    try:
        # Through polars, since pyarrow's own conversion imports pandas where it finds it: 0.4 s.
        return pl.DataFrame(columns, pl.Schema(table.schema), strict=True).to_arrow().cast(table.schema)
    except (TypeError, UnicodeEncodeError):
        # pyarrow also takes arrays and whole floats. A path or a traceback may hold bytes that are not UTF-8.
        return pa.table({name: _encodable(values) for name, values in columns.items()}, table.schema)


def _encodable(value: Any) -> Any:
    if isinstance(value, list):
        return [_encodable(item) for item in value]
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
