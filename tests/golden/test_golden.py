"""Ids and scores that a refactoring must leave as they are, and a lake that every version must read.

`lake_0.1.0/` is the lake that 0.1.0 wrote for `pins.SWEEPS`, and `documents.json` is what it printed. Never
regenerate either.
"""

import json
import shutil
import subprocess
import sys

import pytest
from golden import pins
from science import support

import raybench as rb
from raybench.builtin_files import builtin_files


def test_the_source_hashes_are_the_pinned_ones():
    assert pins.source_hashes() == pins.golden("hashes")


@pytest.mark.parametrize("track", builtin_files("tracks"))
def test_each_track_gives_its_pinned_score(track):
    # Processors and versions of torch round differently, which can change the class of an example or two.
    slack = 0.003 if support.track(track).metric_name == "error rate" else 0
    assert pins.track_score(track) == pytest.approx(pins.golden("scores")[track], rel=1e-4, abs=slack)


@pytest.fixture
def lake(tmp_path):
    return rb.Lake(shutil.copytree(pins.HERE / "lake_0.1.0", tmp_path / "lake"))


def swept_again(sweep, lake):
    command = [sys.executable, "-m", "raybench", "sweep", *pins.SWEEPS[sweep], "--gpus-per-trial", "0"]
    done = subprocess.run(
        [*command, "--json", "--lake", lake.location], cwd=pins.STUDY, capture_output=True, check=True
    )
    return json.loads(done.stdout)


def test_a_replication_that_0_1_0_spent_stays_spent(lake):
    claims, old_runs = lake.replications.collect(), lake.runs.collect()
    [document] = swept_again("replication", lake)
    comparison = document["bench_report"]["comparison"]
    assert (comparison["replication"], comparison["replicated"]) == (2, True)
    assert lake.replications.filter(number=1).collect().sort("granted").equals(claims.sort("granted"))
    added = lake.runs.collect().join(old_runs, on="run_id", how="anti")
    assert added.height
    assert not set(added["seed"]) & set(old_runs["seed"])


def test_a_lake_of_0_1_0_opens_reports_and_audits(lake, tmp_path):
    assert lake.problems() == []
    stored = [json.loads(text) for text in lake.verdicts.collect()["document"]]
    printed = [document for sweep in pins.SWEEPS for document in pins.golden("documents")[sweep]]
    assert len(stored) == len(printed)
    assert all(document in printed for document in pins.without_varying(stored))

    rb.report(lake, output=tmp_path / "report.html")
    assert "weight_ema" in (tmp_path / "report.html").read_text("utf-8")

    (tmp_path / "documents.json").write_text(json.dumps(stored))
    for audit, document in zip(rb.audit(tmp_path / "documents.json"), stored, strict=True):
        assert audit["practical_verdict"] == document["practical_verdict"]
        assert [f["code"] for f in audit["findings"]] == [f["code"] for f in document["findings"]]


def test_its_runs_are_not_reused(lake, monkeypatch):
    """They were trained before the guards, so they may have been scored unfairly, and lack the new counts."""
    monkeypatch.chdir(pins.STUDY)
    planned = rb.sweep("gelu", lake=lake, gpus_per_trial=0, dry_run=True)
    assert lake.runs.filter(arm="gelu").collect().height > 0
    assert planned.document["runs"]["cached"] == 0
