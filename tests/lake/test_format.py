"""`format_1/` and `format_2/` are lakes made by raybench 0.1.0 and 0.2.0, which every later one must read.

Never regenerate them. The `sources` table holds the tracks and ideas, and `sweeps` the commands.
"""

import json
import shutil
from pathlib import Path

import duckdb
import polars as pl
import pyarrow.dataset
import pytest

import raybench as rb
from raybench.lake import Lake
from raybench.lake.queries import ready_made
from raybench.lake.schemas import TABLES

MANUAL = Path(__file__).parents[2] / "docs" / "lake-schema.md"
SWEPT_TABLES = [name for name in TABLES if name not in ("budgets", "decisions", "totals")]
"""Those that every sweep writes. The others are a budget's and the gate's."""


@pytest.mark.parametrize(("folder", "tables"), [("format_1", SWEPT_TABLES), ("format_2", TABLES)])
def test_a_lake_of_each_format_opens_whole(folder, tables):
    lake = Lake(Path(__file__).parent / folder)
    assert lake.problems() == []
    for name in tables:
        stored = pl.scan_parquet(f"{lake.location}/{name}/*.parquet").collect()
        assert stored.height
        read = lake.scan(name).select(stored.columns).collect()
        assert read.sort(TABLES[name].key).equals(stored.sort(TABLES[name].key))


def test_the_line_of_a_stored_gate_is_read_back(tmp_path):
    lake = Lake(shutil.copytree(Path(__file__).parent / "format_2", tmp_path / "lake"))
    assert rb.query("gate", lake)["decision"].to_list()[-1] == "keep"


def test_a_lake_may_hold_both_formats(swept_copy):
    old = swept_copy.scan("runs").collect().height
    shutil.copytree(Path(__file__).parent / "format_2", swept_copy.location, dirs_exist_ok=True)
    for _ in ("as written", "compacted"):
        runs = Lake(swept_copy.location).scan("runs").filter(pl.col("track") != "train.sh")
        counted = runs.collect()["trained_examples"]
        assert counted.null_count() == old < len(counted)
        swept_copy.compact()


@pytest.mark.parametrize("compacted", [False, True])
def test_a_lake_opens_in_plain_polars_pyarrow_and_duckdb(swept_copy, compacted):
    if compacted:
        swept_copy.compact()
    # What a writer killed half-way leaves behind.
    swept_copy._storage.draft("runs").write_bytes(b"PAR1")
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    for name in SWEPT_TABLES:
        pattern = f"{swept_copy.location}/{name}/**/*.parquet"
        rows = swept_copy.scan(name).collect().height
        assert pl.scan_parquet(pattern).collect().height == rows
        assert pyarrow.dataset.dataset(f"{swept_copy.location}/{name}").to_table().num_rows == rows
        assert pl.DataFrame(database.read_parquet(pattern)).height == rows

    # One idea's `width` is a number and another's a word.
    expected = {"16", "32", "half", "all", None}
    pattern = f"{swept_copy.location}/runs/**/*.parquet"
    assert {
        row[0] for row in database.sql(f"SELECT config->>'width' FROM '{pattern}'").fetchall()
    } == expected
    assert set(pl.read_parquet(pattern)["config"].str.json_path_match("$.width")) == expected
    assert set(swept_copy.runs.collect()["hp_width"]) == expected


def test_the_fixture_has_whole_documents(swept):
    for row in swept.verdicts.collect().iter_rows(named=True):
        assert json.loads(row["document"])["practical_verdict"] == row["verdict"]


def manual_section(table):
    """The table's section of docs/lake-schema.md, less the two columns that every table has."""
    names = {"string": "text", "int64": "integer", "double": "float", "bool": "boolean"}

    def kind(arrow):
        if str(arrow).startswith("struct"):
            return "struct"
        return f"list of {kind(arrow.value_type)}" if arrow.num_fields else names[str(arrow)]

    key = ", ".join(f"`{column}`" for column in table.key)
    rows = (f"| `{name}` | {kind(arrow)} | {doc} |\n" for name, (arrow, doc) in table.own_columns.items())
    return (
        f"## `{table.name}`\n\n{table.doc} Key: {key}.\n\n| Column | Type | Holds |\n|---|---|---|\n"
        + "".join(rows)
    )


def up_to_date_manual():
    prose = MANUAL.read_text(encoding="utf-8").partition("## `runs`")[0]
    return prose + "\n".join(map(manual_section, TABLES.values()))


def test_the_manual_lists_every_column():
    assert MANUAL.read_text(encoding="utf-8") == up_to_date_manual(), "run: python tests/lake/test_format.py"


def test_the_manual_lists_every_query():
    queries = MANUAL.with_name("lake.md").read_text(encoding="utf-8").partition("## From Python")[0]
    assert [name for name in ready_made() if f"\n| `{name}` | " not in queries] == []


if __name__ == "__main__":
    MANUAL.write_text(up_to_date_manual(), encoding="utf-8")
