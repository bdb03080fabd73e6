"""The gate, as a loop uses it: on a real git project, with real runs of a nearly free script."""

import errno
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from s3_server import S3Server, needs_s3
from schemas import conforming
from scipy import stats
from scripts.projects import PYTHON, TRAIN, Project

import raybench as rb
from raybench.cli.main import main
from raybench.engine import gate as engine
from raybench.execution.local import LocalExecutor
from raybench.lake.line import GateLine

HOW = {"script": f"{PYTHON} -S train.py {{seed}}", "metric": "val_loss", "lower_is_better": True}
FLAGS = ["--script", HOW["script"], "--metric", "val_loss", "--lower-is-better"]
SEEDED = "import random, sys\nLEVEL = 5.0\nNAME = 0\nrandom.seed(sys.argv[1])\n"
SEEDED += (
    'print(f"val_loss {LEVEL + random.gauss(0, 0.05):.5f} test_loss {LEVEL + 10 + random.random():.5f}")\n'
)


@pytest.fixture
def project(tmp_path, monkeypatch, executor):
    """Every call uses the session's fork server, since starting one costs more than all else here."""
    (root := tmp_path / "project").mkdir()
    server = executor.fork_server(scripts=True)
    monkeypatch.setattr(LocalExecutor, "fork_server", lambda self, scripts: server)
    monkeypatch.chdir(root)
    project = Project(root)
    project.commit({"train.py": SEEDED})
    return project


def gate(*candidate, **given):
    return rb.gate(*candidate, **HOW | given)


def level(project, value, extra=""):
    project.write({"train.py": SEEDED.replace("5.0", str(value)) + extra})


def cli(*words):
    return CliRunner().invoke(main, list(words))


def history(lake=None):
    return rb.query("gate", lake).select("decision", "incumbent").rows()


def test_a_loop_keeps_gains_and_discards_the_rest(project):
    first = gate()
    assert (bool(first), first.reason, first.runs_trained) == (True, "unchanged", 3)
    level(project, 6.0)
    before = project.state()
    worse = cli("gate", *FLAGS, "--json", "--note", "=worse")
    assert worse.exit_code == 3 and project.state() == before
    [printed] = conforming([json.loads(worse.stdout)], "gate")
    assert printed.items() >= {"decision": "discard", "runs_trained": 1}.items()

    level(project, 3.0)
    kept = cli("gate", *FLAGS)
    assert kept.exit_code == 0 and kept.stdout.startswith("keep: ") and "now incumbent 1" in kept.stdout
    # Better than HEAD, but the incumbent has moved, and only the lake has its files.
    level(project, 4.0)
    middling = gate()
    assert not middling and middling.incumbent == 1 and middling.incumbent_score == pytest.approx(3, abs=0.2)
    assert "HEAD lacks the last edit" in middling.warnings[0]
    assert history() == [("start", -1), ("discard", 0), ("keep", 0), ("discard", 1)]

    seeds = project.lake.runs.collect()["seed"]
    assert seeds.is_unique().all() and seeds.min() > 10**9 and seeds.max() < 2**31
    used = set(project.lake.runs.collect()["run_id"])
    total = rb.incumbent(measure=3, chart="out/chart.svg", export="out/best")["total"]
    [row] = project.lake.totals.collect().to_dicts()
    assert not used & {*row["run_ids"], *row["start_run_ids"]}
    assert total["ci95"][0] < 2 < total["ci95"][1]
    assert total["gain"] == pytest.approx(stats.tmean(row["start_scores"]) - stats.tmean(row["scores"]))
    assert rb.query("gate")["total_gain"].to_list() == [None, None, total["gain"], None]
    assert (project.root / "out/best/train.py").read_text() == SEEDED.replace("5.0", "3.0")
    assert "<svg" in (project.root / "out/chart.svg").read_text()
    assert "Total gain of incumbent 1" in cli("incumbent").stdout
    assert "is not empty" in cli("incumbent", "--export", "out").stderr
    assert rb.replay(middling.run_ids[0])["same"]


def test_asking_again_gives_the_stored_answer(project):
    project.write(project.edited("NAME = 0", "NAME = 1"))
    first = gate(alpha=1e-6)
    project.write({"train.py": "# Only a comment.\n" + (project.root / "train.py").read_text()})
    again = gate(alpha=0.5)
    assert (again.stored, again.runs_trained, again.scores) == (True, 0, first.scores) and not again

    level(project, 1.0)
    (project.root / "idea.patch").write_text(project.git("diff"))
    project.git("restore", ".")
    assert gate("idea.patch").reason == "better"
    assert (gate("idea.patch").reason, len(history())) == ("unchanged", 3)


def test_settings_add_up(project):
    assert gate("LEVEL=3.0")
    assert gate("NAME=1").score == pytest.approx(3, abs=0.2)
    assert rb.incumbent()["settings"]["LEVEL"] == "3.0"


def test_a_candidate_with_no_score(project):
    level(project, 1.0, "raise ValueError('broken edit')\n")
    crashed = cli("gate", *FLAGS)
    assert crashed.exit_code == 1 and "ValueError: broken edit" in crashed.stdout
    level(project, "float('nan')")
    assert (gate().exit_code, gate().reason) == (3, "diverged")
    project.write({"train.py": "print('loss 1')"})
    assert (gate().exit_code, gate().stored) == (1, False)
    level(project, 1.0, "import time; time.sleep(60)\n")
    assert gate(timeout=1).reason == "timeout"
    assert rb.incumbent(chart="chart.png").items() >= {"incumbent": 0, "crashed": 3, "discarded": 1}.items()


def test_a_protected_file_is_discarded_untrained(project):
    project.commit({"evaluate.py": "SPLIT = 1"})
    level(project, 1.0)
    project.write({"evaluate.py": "SPLIT = 2"})
    refused = gate(protect="evaluate.py")
    assert (refused.exit_code, refused.reason, refused.scores) == (3, "protected", [])
    assert gate()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("print('val_loss 2.5')", "on every seed"),
        ("1 / 0", "ZeroDivision"),
        ("print('val_loss nan')", "diverge"),
    ],
)
def test_a_start_with_no_usable_scores_stops_the_loop_and_is_not_recorded(project, script, message):
    project.commit({"train.py": script})
    level(project, 1.0)
    stopped = cli("gate", *FLAGS)
    assert stopped.exit_code == 2 and message in stopped.stderr
    assert project.lake.decisions.collect().is_empty()


def test_a_written_seed_is_varied_and_named(project):
    project.commit({"train.py": TRAIN})
    first = gate(script=f"{PYTHON} train.py")
    assert len(set(first.scores)) == 3 and "train.py:5" in first.warnings[0]


def test_another_command_keeps_the_incumbent_but_not_its_scores(project):
    assert gate("LEVEL=3.0")
    changed = gate("LEVEL=4.0", env={"A": "1"}, test_metric="test_loss")
    assert (changed.incumbent, changed.runs_trained, bool(changed)) == (1, 4, False)
    assert "measured again" in changed.warnings[0] and changed.score < 5
    assert rb.incumbent(measure=2)["total"]["score"] > 13
    with pytest.raises(rb.InputError, match="--line"):
        gate(lower_is_better=False)
    assert gate("LEVEL=9.0", lower_is_better=False, line="up").incumbent == 0


def test_timed_trains_the_incumbent_afresh(project):
    gate()
    one, two = (gate(f"LEVEL={value}", timed=True) for value in (6, 7))
    assert (one.runs_trained, two.runs_trained, len(two.incumbent_scores)) == (2, 2, 1)
    assert one.incumbent_scores != two.incumbent_scores
    assert len(gate("LEVEL=8").incumbent_scores) == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--max-runs", "9", *FLAGS], "End the loop"),
        (["--alpha", "5", *FLAGS], "--alpha is 5"),
        (["--alpha", "nan", *FLAGS], "--alpha is nan"),
        (["--address", "http://127.0.0.1:1", *FLAGS], "Jobs API"),
        (["nowhere", *FLAGS], "not a git revision"),
        ([], "needs a script"),
    ],
)
def test_mistakes_exit_2(project, words, message):
    done = cli("gate", *words)
    assert done.exit_code == 2 and message in done.stderr


def test_a_full_disk_is_not_taken_for_the_candidates_crash(project, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(type(project.lake._storage), "publish", full)
    done = cli("gate", *FLAGS)
    assert done.exit_code == 2 and "disk is full" in done.stderr


def test_a_gate_that_dies_at_any_write_gives_the_same_answer_next_time(project, tmp_path, monkeypatch):
    level(project, 4.0)
    expected = gate(lake=tmp_path / "whole", alpha=0.001)
    assert expected and len(expected.scores) > 1
    publish, writes = type(project.lake._storage).publish, []

    def mortal(storage, draft, path):
        writes.append(path)
        publish(storage, draft, path)
        if path.startswith(("runs", "decisions", "successions")):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(type(project.lake._storage), "publish", mortal)
        while (done := cli("gate", *FLAGS, "--alpha", "0.001")).exit_code == 130:
            pass
    assert sum(path.startswith("successions") for path in writes) == 4
    assert done.exit_code == 0 and gate().scores == expected.scores
    assert history() == history(tmp_path / "whole")


def race(project, lake, monkeypatch):
    """Two good candidates both beat the start, and only then may either be crowned."""
    gate(lake=lake)
    barrier, crown = threading.Barrier(2, timeout=60), GateLine.crown

    def together(line, row):
        if row and line.number == 0:
            barrier.wait()
        return crown(line, row)

    monkeypatch.setattr(GateLine, "crown", together)
    with ThreadPoolExecutor(2) as pool:
        good, best = pool.map(lambda value: gate(f"LEVEL={value}", lake=lake), (3.0, 1.0))
    assert best and sorted([good.incumbent, best.incumbent]) == [0, 1]
    assert bool(good) == (good.incumbent == 0)
    summary = rb.incumbent(lake)
    assert [entry["number"] for entry in summary["incumbents"]] == list(range(2 + bool(good)))
    assert summary["settings"] == {"LEVEL": "1.0"}


def test_two_gates_at_once_make_one_line(project, monkeypatch):
    race(project, None, monkeypatch)


@needs_s3
@pytest.mark.slow
def test_two_gates_at_once_make_one_line_on_s3(project, tmp_path, monkeypatch):
    with S3Server(tmp_path / "s3") as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        race(project, server.uri("gate"), monkeypatch)


def test_a_long_loop_merges_its_files(project, monkeypatch):
    monkeypatch.setattr(engine, "UNMERGED_CALLS", 2)
    for value in (6, 7, 8):
        gate(f"LEVEL={value}")
    assert len(project.lake.file_names("decisions")) == 1 and len(history()) == 4


def test_an_incumbent_whose_files_are_gone_is_named(project):
    gate()
    shutil.rmtree(project.root / "raybench-lake/trees")
    with pytest.raises(rb.InputError, match="lacks the files of incumbent 0"):
        gate("LEVEL=1")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--workers", "2"]], ids=["alone", "on Ray"])
def test_a_gate_that_is_killed_gives_the_same_answer(project, tmp_path, flags):
    level(project, 4.0, "import time; time.sleep(0.5)\n")
    command = [sys.executable, "-m", "raybench", "gate", *FLAGS, *flags, "--json"]

    def answer(*more):
        return json.loads(subprocess.run([*command, *more], capture_output=True, check=True).stdout)

    expected = answer("--lake", str(tmp_path / "whole"))
    with subprocess.Popen(command) as process:
        while project.lake.runs.collect().height < 4:
            assert process.poll() is None
            time.sleep(0.05)
        os.kill(process.pid, signal.SIGKILL)
    resumed = answer()
    assert resumed["runs_trained"] < expected["runs_trained"]
    assert resumed | {"runs_trained": 0} == expected | {"runs_trained": 0}


def test_the_evaluators_best_program_is_the_incumbent(project, tmp_path, monkeypatch):
    example = Path(__file__).parents[2] / "examples" / "openevolve_evaluator.py"
    evaluate = runpy.run_path(str(example))["evaluate"]
    monkeypatch.setitem(evaluate.__globals__, "GATE", FLAGS)
    monkeypatch.setitem(
        evaluate.__globals__, "subprocess", SimpleNamespace(run=lambda words, **_: cli(*words[1:]))
    )
    scores = []
    for value in ("5.0", "3.0", "4.0", "1 / 0"):
        (program := tmp_path / "program.py").write_text(SEEDED.replace("5.0", value))
        scores.append(evaluate(str(program))["combined_score"])
    start, best, middling, broken = scores
    assert 0 == broken < start == 1 < middling < best
