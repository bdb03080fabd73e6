import errno
import json
import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raybench as rb
from raybench.lake import reader
from raybench.lake.schemas import FORMAT_KEY, RUNS, TABLES


def run_ids(lake):
    return sorted(lake.scan("runs").collect()["run_id"])


def files_of(lake, table="runs"):
    return sorted(Path(lake.location, table).glob("*"))


@pytest.fixture(params=["decoded", "in memory", "held open"])
def file_size(request, monkeypatch):
    """Small files take each of the three ways that files of different sizes are held."""
    if request.param != "decoded":
        monkeypatch.setattr(reader, "DECODED_BELOW", 0)
    if request.param == "held open":
        monkeypatch.setattr(reader, "HELD_OPEN_ABOVE", 0)


def test_reading_creates_nothing_and_gives_typed_empty_tables(lake):
    lake.check_writable()
    for name, table in TABLES.items():
        assert lake.scan(name).collect_schema() == pl.DataFrame(table.schema.empty_table()).schema
        assert getattr(lake, name).collect().is_empty()
    assert lake.standings.collect().is_empty() and lake.knobs.collect().is_empty()
    assert not list(Path(lake.location).parent.iterdir())


def test_location_comes_from_the_argument_then_the_environment_then_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert rb.Lake().location == str(tmp_path / "raybench-lake")
    monkeypatch.setenv("RAYBENCH_LAKE", "elsewhere")
    assert rb.Lake().location == str(tmp_path / "elsewhere")
    assert rb.Lake((tmp_path / "a b").as_uri()).location == str(tmp_path / "a b")
    with pytest.raises(rb.InputError, match="ftp://"):
        rb.Lake("ftp://127.0.0.1/lake")


def test_append_stamps_rows_and_refuses_unknown_columns(lake):
    lake.append("runs", [{"run_id": "a", "seed": 3, "test_blocks": [1.0, None]}], "../one")
    lake.append("runs", [], "two")
    row = lake.scan("runs").collect().row(0, named=True)
    assert (row["seed"], row["arm"], row["test_blocks"], row["sweep_id"]) == (3, None, [1.0, None], "../one")
    assert abs((datetime.now(UTC) - row["written_at"]).total_seconds()) < 60
    assert len(files_of(lake)) == 1
    with pytest.raises(ValueError, match="no column sead"):
        lake.append("runs", [{"run_id": "b", "sead": 1}], "one")
    with pytest.raises(rb.InputError, match="Did you mean runs"):
        lake.scan("run")


def test_text_that_is_not_unicode_is_stored(lake):
    lake.append("failures", [{"failure_id": "a", "message": "bad \udcff name"}], "one")
    assert lake.failures.collect()["message"].to_list() == ["bad \\udcff name"]


@pytest.mark.parametrize("steps", [3, 3.0, np.int64(3)])
@pytest.mark.parametrize("blocks", [[1, 0.1], (np.float32(1), 0.1), np.array([1, 0.1])])
def test_numbers_of_any_kind_are_stored_exactly(lake, steps, blocks):
    rows = [
        {"run_id": "a", "seconds": 1},
        {"run_id": "b", "seconds": 0.1, "steps": steps, "test_blocks": blocks},
    ]
    lake.append("runs", rows, "one")
    stored = lake.scan("runs").select("seconds", "steps", "test_blocks").collect().rows()
    assert stored == [(1.0, None, None), (0.1, 3, [1.0, 0.1])]
    with pytest.raises((TypeError, ValueError)):
        lake.append("runs", [{"run_id": "c", "seconds": "soon"}], "one")


def test_a_folder_name_is_not_a_pattern(tmp_path):
    lake = rb.Lake(tmp_path / "a[1] *é" / "seed=3")
    lake.append("runs", [{"run_id": "a", "seed": 1}], "one")
    assert lake.runs.collect()["seed"].to_list() == [1]


def test_the_earliest_row_of_a_key_wins_before_any_filter(lake, file_size):
    for sweep, day, score in [("a", 3, 30.0), ("z", 1, 10.0), ("y", 1, 11.0), ("b", 2, 20.0)]:
        row = {"run_id": "same", "val_metric": score, "written_at": datetime(2026, 1, day, tzinfo=UTC)}
        lake.append("runs", [row, {"run_id": sweep, "val_metric": 0.0}], sweep)
    for _ in ("before compaction", "after"):
        assert lake.runs.filter(run_id="same").collect()["val_metric"].to_list() == [11.0]
        assert lake.runs.filter(pl.col("val_metric") > 15).collect().is_empty()
        assert run_ids(lake) == ["a", "b", "same", "y", "z"]
        lake.compact()


def test_a_scan_outlives_compaction_and_its_lake(lake, file_size):
    for name in "abc":
        lake.append("runs", [{"run_id": name}], name)
    earlier = rb.Lake(lake.location).scan("runs")
    assert run_ids(lake) == ["a", "b", "c"]
    lake.append("runs", [{"run_id": "d"}], "d")
    rb.compact(lake.location)
    assert sorted(earlier.collect()["run_id"]) == ["a", "b", "c"]
    assert run_ids(lake) == ["a", "b", "c", "d"]


def test_threads_may_write_and_read_at_once(lake):
    def work(number):
        lake.append("runs", [{"run_id": f"{number:02}"}], "one")
        return f"{number:02}" in run_ids(lake)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(24)))


def test_knobs_become_typed_columns(lake):
    configs = [
        {"lr": 0.1, "k": 1, "on": True, "act": "relu", "mixed": 1, "betas": [0.9, 0.99], "a.b*": 1},
        {"lr": 1, "k": 2, "mixed": "auto", "act": None, "huge": 10**30},
    ]
    lake.append("runs", [{"run_id": str(i), "config": json.dumps(c)} for i, c in enumerate(configs)], "one")
    lake.append("runs", [{"run_id": "9"}], "one")
    knobs = lake.runs.sort("run_id").select(pl.selectors.starts_with("hp_")).collect()
    assert knobs.to_dict(as_series=False) == {
        "hp_a.b*": [1, None, None],
        "hp_act": ["relu", None, None],
        "hp_betas": ["[0.9, 0.99]", None, None],
        "hp_huge": [None, 1e30, None],
        "hp_k": [1, 2, None],
        "hp_lr": [0.1, 1.0, None],
        "hp_mixed": ["1", "auto", None],
        "hp_on": [True, None, None],
    }
    assert (knobs.schema["hp_k"], knobs.schema["hp_lr"]) == (pl.Int64, pl.Float64)
    mixed = lake.knobs.filter(knob="mixed").sort("value").select("value", "number").collect()
    assert mixed.rows() == [("1", 1.0), ("auto", None)]


def test_damaged_and_foreign_files_are_named_and_the_rest_is_read(lake, caplog, file_size):
    lake.append("runs", [{"run_id": "sound"}], "sound")
    lake.append("runs", [{"run_id": "cut"}], "cut")
    lake.append("curves", [{"run_id": "stray", "name": "loss"}], "stray")
    cut, sound = files_of(lake)
    folder = cut.parent
    cut.write_bytes(cut.read_bytes()[:-9])
    files_of(lake, "curves")[0].rename(folder / "stray.parquet")
    (folder / "empty.parquet").touch()
    pl.DataFrame({"run_id": ["mine"]}).write_parquet(folder / "mine.parquet")
    (folder / "notes.txt").write_text("not a table's file")
    (folder / "._mac.parquet").write_text("a resource fork")
    (folder / "moved").mkdir()
    sound.rename(folder / "moved" / "renamed.parquet")

    assert run_ids(lake) == run_ids(lake) == ["sound"]
    kinds = {problem.path: problem.reason.split(":")[0] for problem in lake.problems()}
    assert kinds == {
        f"runs/{cut.name}": "damaged",
        "runs/empty.parquet": "damaged",
        "runs/mine.parquet": "foreign",
        "runs/stray.parquet": "foreign",
    }
    assert all(caplog.text.count(path) == 1 for path in kinds)
    lake.append("runs", [{"run_id": "later"}], "later")
    lake.compact()
    assert all(Path(lake.location, path).exists() for path in kinds)
    assert run_ids(lake) == ["later", "sound"]


def test_no_flipped_bit_becomes_a_number_or_a_crash(lake):
    lake.append("runs", [{"run_id": str(i), "test_metric": i / 7} for i in range(40)], "one")
    [path] = files_of(lake)
    original, chance = path.read_bytes(), random.Random(0)
    for _ in range(60):
        content = bytearray(original)
        content[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
        path.write_bytes(content)
        assert run_ids(rb.Lake(lake.location)) == []


def test_a_file_that_lacks_a_later_column_reads_as_null(lake):
    lake.append("runs", [{"run_id": "new", "worker": "pool:1"}], "one")
    older = pq.read_table(files_of(lake)[0]).drop_columns("worker").set_column(0, "run_id", pa.array(["old"]))
    pq.write_table(older, Path(lake.location, "runs", "older.parquet"))
    for _ in ("before compaction", "after"):
        assert lake.runs.sort("run_id").collect()["worker"].to_list() == ["pool:1", None]
        lake.compact()


@pytest.mark.parametrize("words", [["query", "runs"], ["status"], ["compact"]])
def test_a_newer_format_is_refused(lake, cli, words):
    lake.append("runs", [{"run_id": "a"}], "one")
    newer = RUNS.schema.empty_table().replace_schema_metadata({FORMAT_KEY: "3"})
    pq.write_table(newer, Path(lake.location, "runs", "newer.parquet"))
    message = cli(*words, lake=lake, exit_code=2).stderr
    assert "has format 3 (in runs/newer.parquet)" in message and "Upgrade raybench" in message
    assert len(files_of(lake)) == 2


def test_a_lake_under_a_file_is_unwritable(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(rb.InputError, match="file is a file"):
        rb.Lake(tmp_path / "file" / "lake").check_writable()


def test_a_failed_write_leaves_no_file_and_says_why(lake, monkeypatch):
    def full(descriptor):
        assert not list(Path(lake.location).glob("**/*.parquet"))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(rb.RaybenchError, match=r"the disk is full.\nFree some space"):
        lake.append("runs", [{"run_id": "a"}], "one")
    assert files_of(lake) == []


@pytest.fixture
def small_disk(tmp_path):
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "x", tmp_path]).returncode:
        pytest.skip("mounting a small disk needs root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_really_full_disk_loses_nothing(small_disk):
    lake, written = rb.Lake(small_disk / "lake"), []
    with pytest.raises(rb.RaybenchError, match="the disk is full"):
        for number in range(100):
            lake.append("runs", [{"run_id": f"{number:02}", "model": os.urandom(9000).hex()}], "one")
            written.append(f"{number:02}")
    with pytest.raises(rb.RaybenchError, match="the disk is full"):
        lake.compact()
    assert run_ids(lake) == written and len(files_of(lake)) == len(written) > 5
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    with pytest.raises(rb.InputError, match="Read-only"):
        lake.check_writable()
    assert run_ids(rb.Lake(lake.location)) == written


def test_put_file_stays_beside_the_tables(lake):
    assert Path(lake.put_file("weights/a.pt", b"tensor")).read_bytes() == b"tensor"
    for path in ("../a", f"{lake.location}/a", "runs/a.parquet", ""):
        with pytest.raises(ValueError, match="beside"):
            lake.put_file(path, b"")
