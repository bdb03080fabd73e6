"""A lake hands out a checkpoint only if it is whole, of that run, and signed with one of our keys."""

import os
import time

import pytest
from s3_server import S3Server, needs_s3

from raybench.execution.ray import courier
from raybench.lake import Lake
from raybench.lake.checkpoints import KEPT_DAYS, LakeCheckpoints, stored_checkpoints


@pytest.fixture
def source(tmp_path):
    (file := tmp_path / "source").write_bytes(os.urandom(5_000_000))
    return file


def comes_back_until_deleted(lake, source):
    files, target = LakeCheckpoints(lake, [b"own"]), source.with_name("target")
    files.put("run", source)
    assert list(stored_checkpoints(lake)) == ["run"]
    assert files.get("run", target)
    assert target.read_bytes() == source.read_bytes()
    files.delete("run")
    assert not stored_checkpoints(lake)


def test_in_a_folder(tmp_path, source):
    comes_back_until_deleted(Lake(tmp_path / "lake"), source)


@pytest.mark.slow
@needs_s3
def test_on_s3(tmp_path, source, monkeypatch):
    with S3Server(tmp_path / "s3") as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        comes_back_until_deleted(Lake("s3://lakes/saved"), source)


def test_what_is_cut_changed_moved_or_anothers_never_reaches_a_run(tmp_path, source):
    lake, target = Lake(tmp_path / "lake"), tmp_path / "target"
    files = LakeCheckpoints(lake, [b"own", b"token"])
    files.put("run", source)
    whole = lake.read_file("checkpoints/run.signed")
    assert LakeCheckpoints(lake, [b"a new head's", b"token"]).get("run", tmp_path / "by the token")
    assert not LakeCheckpoints(lake, [b"a stranger's"]).get("run", target)
    changed = bytes([whole[0] ^ 1]) + whole[1:]
    for run_id, content in [("other", whole), *(("run", c) for c in (whole[:-1], whole[:9], b"", changed))]:
        lake.put_file(f"checkpoints/{run_id}.signed", content)
        assert not files.get(run_id, target)
    assert not list(tmp_path.glob("target*"))


def test_leftovers_are_those_of_stored_runs_and_old_ones(tmp_path, source):
    lake = Lake(tmp_path / "lake")
    files = LakeCheckpoints(lake, [b"own"])
    for run_id in ("stored", "old", "wanted"):
        files.put(run_id, source)
    os.utime(tmp_path / "lake/checkpoints/old.signed", (time.time() - (KEPT_DAYS + 1) * 86400,) * 2)
    files.delete_leftovers({"stored"})
    assert list(stored_checkpoints(lake)) == ["wanted"]


@pytest.mark.parametrize("size", [1, 9, 10, 11, 30])
def test_pieces_make_the_file_that_was_there_when_the_copy_began(tmp_path, monkeypatch, size):
    source, target, content = tmp_path / "source", tmp_path / "target", os.urandom(size)
    source.write_bytes(content)
    monkeypatch.setattr(courier, "PIECE_BYTES", 10)
    monkeypatch.setattr(courier, "_step_of", lambda file: file == source)

    def while_the_run_saves(function, *arguments):
        if function is courier._write_piece:
            assert not target.exists()
            source.unlink()
            source.write_bytes(b"later")
        return function(*arguments)

    courier._copy(courier._here, source, while_the_run_saves, target)
    assert target.read_bytes() == content
    assert sorted(tmp_path.iterdir()) == [source, target]
