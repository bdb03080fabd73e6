"""What a program that drives raybench relies on: errors, briefs, schemas, tags and --keep-going."""

import json
import os
import runpy
import shutil
import sys
import warnings
from functools import partial
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator, ValidationError
from schemas import conforming

import raybench as rb
from raybench.analysis.document import Document, FailureReport, Finding
from raybench.analysis.document.brief import brief_of
from raybench.analysis.findings import CODES
from raybench.api.schema import KINDS
from raybench.cli.main import main

HEAD = "import torch\nimport raybench as rb\n"
FILES = {
    "line.py": """
class Line(rb.Track):
    epochs, batch_size, grid = 1, 8, {"lr": [0.05]}
    def data(self, seed): return [(x, 2 * x) for x in torch.randn(3, 16, 1)]
    def model(self): return torch.nn.Linear(1, 1)
    def optimizer(self, run, model): return torch.optim.SGD(model.parameters(), run.hp.lr)
    def criterion(self, output, y): return (output - y).square().mean(1)
""",
    "lab/settings.py": """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--share", type=float, default=0.5)
args = parser.parse_args()
""",
    "lab/ideas/good.py": """
from ..settings import args
from ..parent import Parent
class Shrink(Parent):
    tags = {"round": 0}
    def gradients(self, run):
        from .helpers import late
        run.model.weight.grad *= args.share * late.ONE
""",
    "lab/parent.py": 'class Parent(rb.Intervention):\n    tags = {"paper": "2302.06675"}',
    "trainers.py": """
@rb.trainer(metric="m", lower_is_better=True, tags={"paper": "none"})
def late(config, seed): return seed, lambda: 1 / 0
@rb.trainer(metric="m", lower_is_better=True)
def baseline(config, seed): return seed
""",
    "lab/ideas/helpers/late.py": "ONE = 1",
    "lab/ideas/hook.py": "\nclass Hook(rb.Intervention):\n    def gradient(self, run): pass",
    "lab/ideas/module.py": "import no_such_package\nclass Module(rb.Intervention): pass",
    "lab/ideas/raises.py": "\nclass Raises(rb.Intervention):\n    def loss(self, run, batch):\n        1 / 0",
    "lab/ideas/space.py": "\n\nclass Space(rb.Intervention):\n    space = {'k': {'low': 0, 'high': 1}}",
    "lab/ideas/syntax.py": "class Syntax(rb.Intervention)\n    pass",
    "lab/ideas/twin.py": "\nclass Shrink(rb.Intervention): pass",
    "lab/ideas/weights.py": "class Weights(rb.Intervention):\n    files = ['absent.pt']",
}
BROKEN = {
    "hook.py": ("invalid_plugin", 5),
    "module.py": ("missing_module", 3),
    "raises.py": ("error", 6),
    "space.py": ("invalid_space", 6),
    "syntax.py": ("syntax_error", 3),
    "twin.py": ("invalid_plugin", 4),
    "weights.py": ("not_found", 4),
}
STUDY = """
track = "line.py"
seeds = 2
tune-seeds = 1
engine = "reference"
quiet = true
"""


def steady(function, *words, **flags):
    """pytest names each test in the environment, and a changed environment gets a new server."""
    os.environ["PYTEST_CURRENT_TEST"] = ""
    return function(*words, **flags)


def command(*words):
    return steady(CliRunner().invoke, main, words)


@pytest.fixture(scope="module", autouse=True)
def project(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("project"))
        for name, text in FILES.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(HEAD + text)
        Path("study.toml").write_text(STUDY + '[tags]\nround = 1\nagent = "a b"\n')
        yield


@pytest.fixture(scope="module")
def swept():
    return steady(rb.sweep, "study.toml", "lab/ideas", "gone.py", keep_going=True, tag={"agent": "c"})


def test_a_sweep_keeps_going_and_says_where_each_idea_is_broken(swept):
    good, *broken, gone = conforming(swept.documents)
    assert (good["idea"], good["practical_verdict"], swept.exit_code) == ("shrink", "inconclusive", 1)
    assert good["bench_report"]["comparison"]["comparisons"] == len(swept) == 9
    failures = [document["failure"] for document in broken]
    assert {Path(f["file"]).name: (f["code"], f["line"]) for f in failures} == BROKEN
    assert gone["failure"]["code"] == "not_found"
    assert swept.verdicts.height == 9


def test_a_brief_has_the_verdict_or_the_fix(swept):
    good, hook, *_ = conforming(swept.brief, "brief")
    assert good["ci95"] == swept[0]["bench_report"]["comparison"]["ci95"]
    assert (good["summary"], good["failure"]) == (swept[0]["summary"], None)
    assert "Did you mean `gradients`" in hook["failure"]["fix"]
    printed = command("sweep", "study.toml", "lab/ideas/good.py", "--brief", "--tag", "agent=c")
    assert json.loads(printed.stdout)[0]["delta_mean"] == good["delta_mean"]
    assert len(printed.stdout_bytes) < 1000


@settings(max_examples=15)
@example("𐀀", 8, -1.2345678901234567e-300)
@given(st.text(min_size=1), st.integers(1, 400), st.floats(allow_nan=False, allow_infinity=False))
def test_no_brief_reaches_a_kilobyte(text, times, number):
    long = text * times
    document = Document(idea=long, summary=long)
    document.failure = FailureReport(kind="input", detail=long, file=long, line=10**6)
    document.findings = [Finding(code=code, severity="blocking" * (k < 8)) for k, code in enumerate(CODES)]
    report = document.bench_report
    report.track, report.sweep_id, report.comparison.ci95 = long, "x" * 24, [number, number]
    report.comparison.delta_mean = report.comparison.p_adjusted = number
    [brief] = conforming([brief_of(document)], "brief")
    assert len(f"[\n{json.dumps(brief)}\n]\n".encode()) < 1000
    assert brief["blocking"] == document.blocking


def test_tags_group_verdicts_and_retrain_nothing(swept, tmp_path):
    assert swept[0]["tags"] == {"agent": "c", "paper": "2302.06675", "round": "1"}
    lake, file = shutil.copytree(swept.lake.location, tmp_path / "lake"), Path("lab/parent.py")
    before = file.read_text()
    file.write_text(before.replace('"2302.06675"', "str(7)"))
    try:
        Path("plain.toml").write_text(STUDY)
        again = steady(rb.sweep, "plain.toml", "lab/ideas/good.py", lake=lake, tag="agent=")
    finally:
        file.write_text(before)
    assert again.status.trained == 0
    assert again[0]["bench_report"]["idea"]["run_ids"] == swept[0]["bench_report"]["idea"]["run_ids"]
    board = rb.query("leaderboard", lake, idea="shrink")
    assert board.select("tag_agent", "tag_paper", "tag_round").rows() == [(None, "7", "0")]
    grouped = rb.query("tags", lake).select("tag", "value", "ideas", "not_judged").rows()
    assert grouped == [("agent", "c", 8, 8), ("paper", "7", 1, 0), ("round", "0", 1, 0), ("round", "1", 8, 8)]


def test_check_keeps_going_too():
    done = command("check", "study.toml", "lab/ideas/good.py", "lab/ideas/hook.py", "--keep-going", "--json")
    good, hook = conforming(json.loads(done.stdout), "check")
    assert (done.exit_code, good["status"], good["active"], good["warnings"]) == (1, "ok", True, [])
    assert (hook["code"], hook["line"]) == BROKEN["hook.py"]


def test_a_grid_for_a_broken_idea_stops_nothing_but_a_misspelt_one_does():
    plan = partial(
        steady, rb.sweep, "study.toml", "clip", "lab/ideas/space.py", keep_going=True, dry_run=True
    )
    assert [entry["idea"]["name"] for entry in plan(grid="k=1").document["comparisons"]] == ["clip"]
    with pytest.raises(rb.InputError, match="--grid names 'kk'"):
        plan(grid="kk=1")


def test_check_tries_the_test_score_that_a_trainer_defers():
    [report] = steady(rb.check, "trainers.py")
    assert (report["status"], report["line"]) == ("error", 5)


@pytest.mark.parametrize(
    ("words", "code", "file", "line"),
    [
        (["check", "lab/ideas/hook.py"], "invalid_plugin", "hook.py", 5),
        (["sweep", "lab/ideas", "--dry-run"], "syntax_error", "syntax.py", 3),
        (["sweep", "clip", "--keep-going", "--track", "lab/ideas/syntax.py"], "syntax_error", "syntax.py", 3),
        (["sweep", "typo.toml"], "invalid_option", "typo.toml", 2),
        (["sweep", "cut.toml"], "syntax_error", "cut.toml", 2),
        (["sweep", "below.toml"], "input", "below.toml", 2),
        (["sweep", "clpi"], "not_found", None, None),
        (["sweep", "clip", "--seeds", "many"], "usage", None, None),
        (["sweep", "clip", "--seeds", "99999"], "over_limit", None, None),
        (["sweep", "clip", "--tag", "a b=c"], "input", None, None),
        (["swep"], "usage", None, None),
        (["gate", "--alpha", "2"], "invalid_option", None, None),
    ],
    ids=str,
)
def test_an_error_is_json_too(words, code, file, line):
    Path("typo.toml").write_text('ideas = ["clip"]\ntune-sedes = 2\n')
    Path("cut.toml").write_text("seeds = 2\nideas = clip\n")
    Path("below.toml").write_text("[tags]\nseeds = 2\n")
    done = command(*words, "--json")
    error = conforming([json.loads(done.stdout)], "error")[0]["error"]
    assert (error["code"], error["file"] and Path(error["file"]).name, error["line"]) == (code, file, line)
    assert done.exit_code == error["exit_code"] == 2
    assert error["message"] in done.stderr


@pytest.mark.parametrize(
    ("raised", "code", "exit_code"),
    [
        (KeyError("k"), "internal", 1),
        (OSError(28, "Disk full"), "system", 1),
        (KeyboardInterrupt(), "interrupted", 130),
    ],
    ids=["bug", "disk", "ctrl-c"],
)
def test_what_raybench_did_not_foresee_is_no_traceback(raised, code, exit_code, monkeypatch, tmp_path):
    def fail(*_):
        raise raised

    monkeypatch.setattr("raybench.authoring.listing.available", fail)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    done = command("list", "--json")
    assert (json.loads(done.stdout)["error"]["code"], done.exit_code) == (code, exit_code)
    assert "Traceback" not in done.stderr
    assert [str(file) in done.stderr and "in fail" in file.read_text() for file in tmp_path.iterdir()] == [
        True
    ] * (exit_code == 1)


@pytest.mark.parametrize("kind", KINDS)
def test_each_schema_is_one(kind):
    Draft202012Validator.check_schema(json.loads(command("schema", kind).stdout))


def test_the_schema_refuses_a_wrong_document(swept):
    report = swept[0]["bench_report"]
    for change in (
        {"practical_verdict": "great"},
        {"worked": "yes"},
        {"bench_report": {**report, "seeds": [0.5]}},
        {"bench_report": {**report, "comparison": {}}},
    ):
        with pytest.raises(ValidationError):
            conforming([swept[0] | change])


def test_a_flag_that_only_this_process_parsed_is_refused(swept, monkeypatch):
    """The workers would train with the default, under the name of the flag's value."""
    monkeypatch.setattr(sys, "argv", ["loop.py", "--share=0.1"])
    module = type(sys)("lab.settings")
    vars(module).update(runpy.run_path(os.path.abspath("lab/settings.py")))
    monkeypatch.setitem(sys.modules, "lab.settings", module)
    with pytest.raises(rb.InputError, match="parses --share"):
        steady(rb.check, "lab/ideas/good.py")


def test_replay_warns_before_it_runs_code_from_elsewhere(swept, monkeypatch, tmp_path):
    run_id, lake = swept[0]["bench_report"]["idea"]["run_ids"][0], swept.lake.location
    os.rename("lab", "moved")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "The lake")
            assert rb.replay(run_id)["same"]
            monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))  # Another user has another key.
            assert rb.replay(run_id, trust=True)["same"]
            monkeypatch.setattr("raybench.authoring.debugger.run_here", pytest.fail)
            with pytest.raises(UserWarning, match="'shrink' that is not known to be yours"):
                rb.replay(run_id)
        monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda _: True)
        declined = CliRunner().invoke(main, ["replay", run_id], input="n\n")
        assert declined.exit_code == 1 and lake in declined.stderr and "Nothing was run" in declined.stderr
    finally:
        os.rename("moved", "lab")
    monkeypatch.undo()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert "Warning" not in CliRunner().invoke(main, ["replay", run_id]).stderr
