import json
import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import pytest

import raybench as rb
from raybench.lake import reader
from raybench.lake.schemas import TABLES
from raybench.lake.storage import LocalStorage

FOREVER = """
import sys, raybench as rb
lake = rb.Lake(sys.argv[1])
print(flush=True)
while True:
    lake.compact()
"""


def run_ids(lake):
    return sorted(rb.Lake(lake.location).scan("runs").collect()["run_id"])


def parquet_files(lake, table="runs"):
    return list(Path(lake.location, table).glob("**/*.parquet"))


def fill(lake, count, sweep="one"):
    names = [f"{sweep}-{number:04}" for number in range(count)]
    for name in names:
        lake.append("runs", [{"run_id": name}], sweep)
    return names


def test_compaction_changes_no_row_of_a_real_lake(swept, swept_copy, cli):
    merged = json.loads(cli("compact", "--json", lake=swept_copy).stdout)
    assert any(table["files_before"] > 1 for table in merged)
    for name, table in TABLES.items():
        before, after = (lake.scan(name).sort(table.key).collect() for lake in (swept, swept_copy))
        assert before.equals(after)
        assert len(parquet_files(swept_copy, name)) == min(1, before.height)
    assert "Nothing to merge" in cli("compact", lake=swept_copy).stdout


def test_a_sweep_tidies_only_its_own_files(lake):
    names = fill(lake, 3, "one") + fill(lake, 2, "one-more")
    lake.compact("one")
    assert len(parquet_files(lake)) == 3 and run_ids(lake) == sorted(names)


@pytest.mark.parametrize("deletions", range(3))
def test_stopping_between_deletions_loses_and_repeats_nothing(lake, monkeypatch, deletions):
    names, delete, allowed = fill(lake, 3), LocalStorage.delete, iter(range(deletions))

    def delete_until_stopped(storage, path):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        delete(storage, path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalStorage, "delete", delete_until_stopped)
        lake.compact()
    assert run_ids(lake) == names
    lake.compact()
    assert pl.scan_parquet(f"{lake.location}/runs/**/*.parquet").collect().height == 3


@pytest.mark.parametrize("step", ["entries", "open"])
def test_a_reader_overtaken_by_compaction_still_sees_every_row(lake, monkeypatch, step):
    names, original, pending = fill(lake, 4), getattr(LocalStorage, step), [True]
    monkeypatch.setattr(reader, "ONE_LISTING", 2)

    def overtaken(storage, path):
        result = original(storage, path)
        if pending:
            pending.clear()
            rb.Lake(lake.location).compact()
            # Half-way through a listing, the inputs still to come vanish and the merged file is missed.
            return result[:2] if step == "entries" else result
        return result

    monkeypatch.setattr(LocalStorage, step, overtaken)
    assert run_ids(lake) == names


def test_files_merged_between_their_listing_and_their_sizes_are_not_lost(lake, monkeypatch):
    names, scandir, pending = fill(lake, 4), os.scandir, [True]

    @contextmanager
    def overtaken(path):
        with scandir(path) as listing:
            items = list(listing)
        if pending:
            pending.clear()
            rb.Lake(lake.location).compact()
        yield items

    opened = rb.Lake(lake.location)
    monkeypatch.setattr(os, "scandir", overtaken)
    assert sorted(opened.scan("runs").collect()["run_id"]) == names and not pending


def test_a_link_to_nothing_is_not_waited_for(lake):
    names = fill(lake, 2)
    Path(lake.location, "runs", "gone.parquet").symlink_to("nowhere")
    assert run_ids(lake) == names


def test_two_compactors_killed_at_random_beside_a_writer_and_a_reader(lake):
    chance, written = random.Random(0), fill(lake, 20)
    for turn in range(2):
        command = [sys.executable, "-c", FOREVER, lake.location]
        compactors = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
        try:
            for process in compactors:
                process.stdout.readline()
            for process in compactors:
                end = time.monotonic() + chance.uniform(0.3, 0.7)
                while time.monotonic() < end:
                    written += fill(lake, 3, f"t{turn}-{len(written)}")
                    assert run_ids(lake) == sorted(written)
                assert process.poll() is None
                process.kill()
        finally:
            for process in compactors:
                process.kill()
                process.communicate()
    assert len(parquet_files(lake)) < len(written)
    assert run_ids(lake) == sorted(written) and lake.problems() == []


def test_only_old_drafts_are_swept_away(lake):
    fill(lake, 1)
    old, fresh = (Path(lake.location, "runs", f".{name}.unfinished") for name in ("old", "fresh"))
    old.touch(), fresh.touch()
    os.utime(old, (0, 0))
    lake.compact()
    assert fresh.exists() and not old.exists()
