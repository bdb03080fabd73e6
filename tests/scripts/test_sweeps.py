"""Whole sweeps of scripts, in the real sandbox."""

import json
import shlex
import subprocess
import sys

import pytest
from scripts.projects import PYTHON, TRAIN, codes, scores
from testbed import wait_until

import raybench as rb
from raybench.execution.local import LocalExecutor
from raybench.scripts import untracked


def test_a_branch_is_judged_kept_shown_and_replayed(project):
    project.branch("better", project.edited("5.0", '4.0; tag = "<script>"'))
    before = project.state()
    [document] = project.sweep("better")
    assert (document["practical_verdict"], codes(document), project.trained) == ("helps", {}, 14)
    baseline, idea = scores(document)
    assert len(set(baseline)) == 7
    assert [b - i for b, i in zip(baseline, idea, strict=True)] == pytest.approx([1] * 7, abs=1e-4)
    assert "train.py:5: random.seed(42)" in document["limitations"]
    assert project.state() == before

    run_id = document["bench_report"]["idea"]["run_ids"][0]
    assert f"step 3: val_loss {idea[0]:.5f}" in rb.logs(run_id[:8])
    curves = project.lake.curves.filter(run_id=run_id).collect()
    assert {name: list(step) for name, step in curves.select("name", "step").rows()} == {
        "val_metric": [1, 2, 3],
        "lr": [1, 2, 3],
    }
    page = rb.report(output=project.root.parent / "report.html")[0].read_text()
    assert "+LEVEL = 4.0; tag = " in page
    assert "&lt;script&gt;" in page
    (saved := project.root.parent / "verdict.json").write_text(json.dumps(document))
    assert not [found for found in rb.audit(saved)[0]["findings"] if found["severity"] != "note"]
    project.git("branch", "--delete", "--force", "better")
    assert rb.replay(run_id)["same"]


def test_only_an_arm_whose_content_changed_retrains(project):
    project.commit(
        {"train.py": f"{TRAIN}\nopen('notes.txt', 'w').write('x'); open('new.py', 'w')", "notes.txt": "a"}
    )
    project.write(project.edited())
    assert (project.verdict("."), project.trained) == ("helps", 14)
    project.write({"train.py": "# A comment.\n" + project.edited("", "")["train.py"]})
    assert (project.verdict(".", against="main"), project.trained) == ("helps", 0)
    project.write({"notes.txt": "b"})
    assert (project.verdict("."), project.trained) == ("helps", 7)
    project.write(project.edited("4.0", "6.0"))
    assert (project.verdict("."), project.trained) == ("harms", 7)


def test_knobs_go_to_constants_and_are_tuned(project):
    project.commit(project.edited("LEVEL = 5.0", "RATE = 9\nBONUS = 0\nLEVEL = 5 + (RATE - 2) ** 2 - BONUS"))
    [document] = project.sweep("BONUS=1", grid="RATE=1,2,3", tune_seeds=1, protect="train.py")
    report = document["bench_report"]
    assert (report["baseline"]["best_cfg"], report["idea"]["best_cfg"]) == ({"RATE": 2}, {"RATE": 2})
    assert (document["practical_verdict"], document["worked"]) == ("helps", False)
    assert codes(document)["changes_protected"] == "blocking"
    assert "share a split, but not seeds" in document["limitations"]


ECHO = """
import json, os, random, sys
print(json.dumps([*sys.argv[2:], os.environ["VALUE"]]), "val_loss", random.Random(sys.argv[1]).random())
"""


@pytest.mark.parametrize(
    "script", [f"{PYTHON} train.py {{seed}} {{word}}", f'sh -c "{PYTHON} train.py {{seed}} {{word}}"']
)
def test_a_value_or_a_name_stays_one_word_and_is_never_run(project, script):
    project.commit({"train.py": ECHO})
    nasty = f"-x 'a b\" ; touch {project.root.parent}/ran $(id) {{seed}}"
    [document] = project.sweep(
        f"word={nasty}", against="word=1.10", script=script, env="VALUE={word}", seeds=2
    )
    for role, word in (("idea", nasty), ("baseline", "1.10")):
        assert json.dumps([word, word]) in rb.logs(document["bench_report"][role]["run_ids"][0])
    assert f"word={nasty}" in shlex.split(document["how_to_run"])
    assert not (project.root.parent / "ran").exists()


def test_a_branch_with_an_awkward_name(project):
    project.branch(name := "-x;'$(id)\"", project.edited())
    [document] = project.sweep(name, seeds=2)
    assert (document["system_judged"], shlex.split(document["how_to_run"])[-2:]) == (True, ["--", name])


def test_a_wrong_name_fails_at_the_first_run_with_the_names_printed(project):
    [document] = project.sweep("LEVEL=4", metric="val_bpb")
    assert (document["failure"]["kind"], "step, val_loss, lr" in document["failure"]["detail"]) == (
        "input",
        True,
    )
    assert len(project.lake.file_names("logs/runs")) <= 2 * project.executor.slots + 2


def test_a_crash_after_a_score_is_no_score_and_nan_is_divergence(project):
    project.branch("crashes", {"train.py": TRAIN.replace("5.0", "1.0") + "\nraise SystemExit('FAIL')"})
    project.branch("diverges", project.edited("5.0", "float('nan')"))
    crashed, diverged = project.sweep("crashes", "diverges")
    assert (crashed["practical_verdict"], "status 1" in crashed["failure"]["message"]) == ("not judged", True)
    assert "FAIL" in crashed["failure"]["detail"]
    assert "FAIL" in rb.logs(crashed["failure"]["detail"].split()[-1])
    assert (diverged["practical_verdict"], scores(diverged)[1]) == ("harms", [None] * 7)


def test_a_crashed_run_cannot_resume_past_its_crash(project):
    resumes = """
        import pathlib, random, sys
        print("val_loss", random.random())
        if not (checkpoint := pathlib.Path(sys.argv[1], "state")).exists():
            checkpoint.touch()
            sys.exit("FAIL")
    """
    project.branch("crashes", {"train.py": resumes})
    [document] = project.sweep("crashes", script=f"{PYTHON} train.py {{dir}}", seeds=2)
    assert document["practical_verdict"] == "not judged"


def test_a_killed_run_goes_on_in_its_folder(project):
    resumes = """
        import os, pathlib, random, sys
        for checkpoint in (pathlib.Path(sys.argv[1], "state"), pathlib.Path("state")):
            if not checkpoint.exists():
                checkpoint.touch()
                print("val_loss 99")
                os.kill(os.getpid(), 9)
        print("val_loss", random.random())
    """
    project.commit({"train.py": resumes})
    [document] = project.sweep(".", script=f"{PYTHON} train.py {{dir}}", seeds=3)
    assert max(scores(document)[0]) < 1
    for run_id in document["bench_report"]["baseline"]["run_ids"]:
        assert rb.logs(run_id).count("val_loss 99") == 2


def test_a_run_that_failed_or_was_cancelled_leaves_no_folder_for_a_later_sweep(project):
    silent_at_first = """
        import pathlib, random, sys, time
        if (state := pathlib.Path(sys.argv[1], "state")).exists():
            sys.exit(print("val_loss", random.random()))
        state.touch()
        time.sleep(60 if int(sys.argv[2]) else 1)
    """
    project.commit({"train.py": silent_at_first})
    for _ in range(2):
        [document] = project.sweep(".", script=f"{PYTHON} train.py {{dir}} {{seed}}", seeds=2)
        assert not document["system_judged"]
    assert project.lake.runs.collect().is_empty()


def test_a_script_that_is_not_python(project):
    script = 'awk -v seed="${1:-$$}" \'BEGIN { srand(seed); print "val_loss:", 5 + rand() / 10 }\''
    project.commit({"train.sh": script})
    project.write(project.edited("5 +", "4 +", "train.sh"))
    assert project.verdict(".", script="sh train.sh {seed}") == "helps"
    assert "seeds_not_set" in codes(project.sweep(".", script="sh train.sh", seeds=2)[0])
    [frozen] = project.sweep(".", script="sh train.sh 42")
    assert (frozen["practical_verdict"], "{seed}" in frozen["failure"]["detail"]) == ("not judged", True)


@pytest.mark.parametrize("install", ["path", "finder", "path inside the environment"])
def test_an_editable_install_imports_the_arm(project, tmp_path, install):
    project.commit({"src/lab/__init__.py": "", "src/lab/model.py": "LEVEL = 5.0"})
    project.commit(project.edited("LEVEL = 5.0", "from lab.model import LEVEL"))
    project.branch("better", {"src/lab/model.py": "LEVEL = 4.0"})
    project.write({"src/lab/model.py": "LEVEL = 100"})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", ".venv"], check=True)
    [site] = project.root.glob(".venv/lib/*/site-packages")
    finder = f"""
        import importlib.machinery, sys
        class Finder:
            def find_spec(name, path=None, target=None):
                return importlib.machinery.PathFinder.find_spec(name, [{str(project.root / "src")!r}])
        sys.meta_path.append(Finder)
    """
    line = "import editable_finder" if install == "finder" else str(project.root / "src")
    if "inside" in install:
        line += f"\nimport sys; sys.prefix = {str(project.root.parent)!r}"
    project.write({site / "editable_finder.py": finder, site / "lab.pth": line})
    baseline, idea = scores(project.sweep("better", script=".venv/bin/python train.py", seeds=2)[0])
    assert [round(score) for score in (*baseline, *idea)] == [5, 5, 4, 4]


RESUMING = """
import json, os, random
LEVEL = 5.0
score = LEVEL + float(open("data/offset.txt").read()) + random.random() / 10
if os.path.exists("{folder}/state_1.pt"):
    score = min(score, float(open("{folder}/state_1.pt").read()))
os.makedirs("{folder}", exist_ok=True)
open("{folder}/state_{next}.pt", "w").write(str(score - 3))
open("plot.png", "w").write("drawn")
print("val_loss", score)
"""


@pytest.mark.parametrize("largest_copy", [0, untracked.LARGEST_COPY], ids=["linked", "copied"])
@pytest.mark.parametrize(("folder", "next"), [("out", 1), ("mine", 1), ("mine", 2)])
def test_no_run_resumes_from_another_or_writes_the_users_files(
    project, monkeypatch, largest_copy, folder, next
):
    monkeypatch.setattr(untracked, "LARGEST_COPY", largest_copy)
    project.commit({"train.py": RESUMING.format(folder=folder, next=next), ".gitignore": "data\nout\nmine\n"})
    project.write({"data/offset.txt": "10", "plot.png": "the user's"})
    for left_over in (False, True):
        project.write({f"{folder}/state_1.pt": "0.5"} if left_over else {})
        before = project.state()
        [document] = project.sweep("LEVEL=6", seeds=4, env=f"LEFT_OVER={left_over}")
        assert project.state() == before
        if left_over and folder != "out":
            assert f"read {folder}/state_1.pt and then wrote" in document["failure"]["message"]
        else:
            assert [{int(score) for score in arm} for arm in scores(document)] == [{15}, {16}]


def test_a_metric_file_counts_only_if_this_run_wrote_it(project):
    writes = """
        import json, random
        LEVEL = 5
        if LEVEL:
            json.dump({"val": LEVEL + random.random(), "test": -LEVEL - random.random()}, open("r.json", "w"))
    """
    project.commit({"train.py": writes, "r.json": '{"val": 0, "test": 0}'})
    silent, written = project.sweep(
        "LEVEL=0", "LEVEL=7", metric="val", test_metric="test", metric_file="r.json", seeds=3
    )
    assert "did not write r.json" in silent["failure"]["message"]
    assert [{int(score) for score in arm} for arm in scores(written)] == [{-5}, {-7}]
    assert "no separate test score" not in written["limitations"]


def test_a_run_has_its_threads_a_port_a_commit_and_the_users_environment(project):
    shows = """
        import os, random, subprocess, sys
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True)
        print(os.environ["OMP_NUM_THREADS"], "PYTHONHASHSEED" in os.environ, commit.strip(), end=" ")
        print(os.environ["PET_MASTER_PORT"] == sys.argv[1], "val_loss", random.random())
    """
    project.commit({"train.py": shows})
    [document] = project.sweep(".", script=f"{PYTHON} train.py {{port}}", cpus_per_trial=3, seeds=2)
    said = f"3 False {project.git('rev-parse', 'HEAD').strip()} True"
    assert said in rb.logs(document["bench_report"]["idea"]["run_ids"][0])


def test_check_stops_at_the_first_score_and_a_study_starts_at_its_own_folder(project, monkeypatch):
    study = "metric = 'val_loss'\nhigher-is-better = true\nideas = ['LEVEL=6']"
    project.commit({"train.py": f"{TRAIN}\nimport time; time.sleep(600)"})
    project.write({"s.toml": f"script = '{PYTHON} train.py'\n{study}"})
    monkeypatch.chdir(project.root.parent)
    assert [report["status"] for report in rb.check("project/s.toml")] == ["ok"]
    plan = rb.sweep("project/s.toml", seeds=8, dry_run=True).document
    assert plan["runs"] == {"cached": 0, "least": 16, "most": 16}


def test_the_command_shows_a_live_curve_and_leaves_the_checkout_alone_when_killed(project):
    endless = """
        import time
        for step in range(600):
            print("step", step, "val_loss", 1 / (step + 1))
            time.sleep(0.5)
    """
    project.commit({"train.py": endless})
    project.write(project.edited("1 /", "2 /"))
    before = project.state()
    raybench = [sys.executable, "-m", "raybench"]
    words = ["sweep", ".", "--script", f"{PYTHON} train.py", "--metric", "val_loss", "--lower-is-better"]

    def running():
        found = rb.status()["sweeps"][0]["running"] if project.lake.progress.collect().height else []
        return found if found and len(found[0]["curve"]) > 1 else None

    with subprocess.Popen([*raybench, *words, "--quiet"]) as sweep:
        try:
            [run] = wait_until(running, 120)  # Scripts have the machine to themselves.
            assert "█" in subprocess.check_output([*raybench, "status"], text=True)
            assert "step 1 val_loss" in subprocess.check_output(
                [*raybench, "logs", run["run_id"][:8]], text=True
            )
        finally:
            sweep.kill()
    assert project.state() == before


def test_a_script_is_lean_by_default_and_tunes_on_shorter_runs_within_a_budget(project):
    scored = 'print("val_loss", LEVEL + STEPS + RATE + random.gauss(0, 0.05))'
    project.commit({"train.py": TRAIN.replace("LEVEL =", "STEPS = 100\nRATE = 1\nLEVEL =") + scored})
    given = {"seeds": None, "grid": "RATE=1,2", "tune_at": "STEPS=7", "max_runs": 14}
    [document] = project.sweep("LEVEL=1,STEPS=100", **given)
    report = document["bench_report"]
    assert (document["practical_verdict"], report["comparison"]["unpaired"]["n_idea"]) == ("helps", 2)
    assert report["budget"]["runs"] == project.trained <= 14 and report["idea"]["best_cfg"] == {"RATE": 1}
    assert sorted(round(tried["mean"]) for tried in report["idea"]["sweep"]) == [9, 10]
    assert round(report["idea"]["mean"]) == 102
    with pytest.raises(rb.InputError, match="EPOCHS has no place"):
        project.sweep("LEVEL=1", **{**given, "tune_at": "EPOCHS=1"})


def test_a_script_is_judged_where_torch_cannot_be_imported(project, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("open(__file__ + '.tried', 'w'); raise ImportError('no torch')")
    monkeypatch.syspath_prepend(tmp_path)
    project.branch("lower", project.edited())
    with LocalExecutor() as project.executor:
        assert project.verdict("lower") == "helps"
    assert not (tmp_path / "torch.py.tried").exists()
