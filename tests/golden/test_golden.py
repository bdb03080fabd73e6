"""Ids, scores and documents that a refactoring must leave as they are.

`lake_0.1.0/` is the lake that 0.1.0 wrote for `pins.SWEEPS`, and `documents.json` is what it printed. Never
regenerate either.
"""

import json
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest
from golden import pins

import raybench as rb
from raybench.builtin_files import builtin_files


def test_the_source_hashes_are_the_pinned_ones():
    assert pins.source_hashes() == pins.golden("hashes")


@pytest.mark.parametrize("track", builtin_files("tracks"))
def test_each_track_gives_its_pinned_score(track):
    # Processors and versions of torch round differently.
    assert pins.track_score(track) == pytest.approx(pins.golden("scores")[track], rel=1e-4)


def assert_holds(new, old, path="documents"):
    """Every key and value of `old` is in `new`, in the same order. Later versions may add keys."""
    if isinstance(old, dict):
        assert [key for key in new if key in old] == list(old), path
        for key in old:
            assert_holds(new[key], old[key], f"{path}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), path
        for position, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, f"{path}[{position}]")
    else:
        assert type(new) is type(old), path
        assert new == (pytest.approx(old, rel=1e-9) if isinstance(old, float) else old), path


@pytest.mark.skipif(not version("torch").startswith("2.13."), reason="a run's id holds torch's version")
@pytest.mark.skipif(not shutil.which("cc"), reason="the lake's runs used the native kernel")
@pytest.mark.parametrize("sweep", pins.SWEEPS)
def test_a_lake_of_0_1_0_answers_the_same_sweep_with_no_training(sweep, tmp_path):
    lake = rb.Lake(shutil.copytree(pins.HERE / "lake_0.1.0", tmp_path / "lake"))
    tables = ("runs", "checks", "measurements", "yardsticks", "replications")
    before = [lake.scan(table).collect().height for table in tables]
    command = [sys.executable, "-m", "raybench", "sweep", *pins.SWEEPS[sweep], "--gpus-per-trial", "0"]
    done = subprocess.run(
        [*command, "--json", "--lake", lake.location], cwd=pins.STUDY, capture_output=True, check=True
    )
    assert [lake.scan(table).collect().height for table in tables] == before
    assert_holds(pins.without_varying(json.loads(done.stdout)), pins.golden("documents")[sweep])
