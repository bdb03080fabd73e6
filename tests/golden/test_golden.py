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


def swept_again(sweep, lake):
    command = [sys.executable, "-m", "raybench", "sweep", *pins.SWEEPS[sweep], "--gpus-per-trial", "0"]
    done = subprocess.run(
        [*command, "--json", "--lake", lake.location], cwd=pins.STUDY, capture_output=True, check=True
    )
    return json.loads(done.stdout)


@pytest.fixture
def lake(tmp_path):
    return rb.Lake(shutil.copytree(pins.HERE / "lake_0.1.0", tmp_path / "lake"))


@pytest.mark.skipif(not version("torch").startswith("2.13."), reason="a run's id holds torch's version")
@pytest.mark.skipif(not shutil.which("cc"), reason="the lake's runs used the native kernel")
@pytest.mark.parametrize("sweep", ["demo", "trainers"])
def test_a_lake_of_0_1_0_answers_the_same_sweep_and_trains_only_the_losers_best_shot(sweep, lake):
    tables = ("checks", "measurements", "yardsticks", "replications")
    before, old_runs = [lake.scan(table).collect().height for table in tables], lake.runs.collect()
    documents = pins.without_varying(swept_again(sweep, lake))
    assert [lake.scan(table).collect().height for table in tables] == before
    added = lake.runs.collect().join(old_runs, on="run_id", how="anti")
    assert set(added.select("arm", "phase").rows()) <= {("baseline", "tune")}
    assert not set(added["config"]) & set(old_runs.filter(arm="baseline")["config"])
    if sweep == "trainers":
        # 0.1.0 made no cross-check of trainers.
        [look] = documents[0]["bench_report"]["comparison"]["looks"]
        assert look["cross_check"]["kind"] == "best shot"
        look["cross_check"] = None
    assert_holds(documents, pins.golden("documents")[sweep])


def test_a_replication_that_0_1_0_spent_stays_spent(lake):
    claims, old_runs = lake.replications.collect(), lake.runs.collect()
    [document] = swept_again("replication", lake)
    comparison = document["bench_report"]["comparison"]
    assert (comparison["replication"], comparison["replicated"]) == (2, True)
    assert lake.replications.filter(number=1).collect().sort("granted").equals(claims.sort("granted"))
    added = lake.runs.collect().join(old_runs, on="run_id", how="anti")
    assert added.height
    assert not set(added["seed"]) & set(old_runs["seed"])
