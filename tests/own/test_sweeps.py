"""Users' own work, judged on a real Ray. The tests share a folder, so that Ray and the server stay warm."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from click.testing import CliRunner
from sklearn.datasets import load_diabetes

import raybench as rb
from raybench.authoring.replaying import stored_codes
from raybench.cli.main import main
from raybench.plugins.snapshot import loading_apart
from raybench.training.loop import load_arm

QUICK = {"seeds": 6, "tune_seeds": 1, "quiet": True, "engine": "reference"}
TRACK = """
    import torch
    import raybench as rb
    from line_helper import NOISE

    class Line(rb.Track):
        files = ["slope.txt"]
        epochs, batch_size, grid = 2, 16, {"lr": [0.05, 0.1]}

        def data(self, seed):
            x = torch.randn(3, 32, 1)
            y = x * float(self.path("slope.txt").read_text()) + NOISE * torch.randn(3, 32, 1)
            return rb.Data(*zip(x, y))

        def model(self):
            return torch.nn.Linear(1, 1)

        def criterion(self, output, y):
            return (output - y).square().mean(1)
"""
IDEAS = """
    import os
    import raybench as rb

    class Shrink(rb.Intervention):
        space = {"keep": [0.9, 0.99]}

        def step(self, run, backward):
            super().step(run, backward)
            run.model.weight.data *= run.hp.keep

    class Idle(rb.Intervention):
        def self_check(self):
            assert 1 + 1 == 2

    class Restless(rb.Intervention):
        def loss(self, run, batch):
            return super().loss(run, batch) + run.model.weight.sum() * int.from_bytes(os.urandom(2)) / 1e4

    class Wrong(rb.Intervention):
        def self_check(self):
            assert 1 + 1 == 3, "the sum is off"

    class Broken(rb.Intervention):
        def gradients(self, run):
            return 1 / 0
"""


def save(name, text):
    Path(name).write_text(textwrap.dedent(text))
    return name


@pytest.fixture(scope="module", autouse=True)
def project(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("project"))
        for name, text in {
            "line.py": TRACK,
            "ideas.py": IDEAS,
            "line_helper.py": "NOISE = 0.1",
            "slope.txt": "2",
        }.items():
            save(name, text)
        yield


def steady(function, *ideas, **flags):
    """pytest names each test in the environment, and a changed environment gets a new server."""
    os.environ.pop("PYTEST_CURRENT_TEST", None)
    try:
        return function(*ideas, **flags)
    finally:
        os.environ["PYTEST_CURRENT_TEST"] = ""


def sweep(*ideas, **flags):
    return steady(rb.sweep, *ideas, **{**QUICK, **flags})


def command(*words):
    return steady(CliRunner().invoke, main, words)


@pytest.fixture(scope="module")
def stacked():
    return sweep("clip", track="line.py", baseline="ideas.py:Shrink", grid={"clip": [0.1]}, keep_weights=True)


def test_an_own_baseline_is_tuned_and_carries_the_idea(stacked):
    report = stacked[0]["bench_report"]
    assert (report["baseline"]["name"], stacked[0]["idea"]) == ("shrink", "clip+shrink")
    assert {tried["cfg"]["keep"] for tried in report["baseline"]["sweep"]} == {0.9, 0.99}
    assert report["idea"]["best_cfg"]["keep"] == report["baseline"]["best_cfg"]["keep"]


def test_kept_weights_are_the_models_that_were_scored(stacked):
    run = stacked.runs.row(0, named=True)
    codes = list(stored_codes(stacked.lake, run["track_id"]))
    with loading_apart(codes):
        task = load_arm(codes, "cpu").factory.seed_data(run["seed"])
    model = task.track.model()
    model.load_state_dict(torch.load(f"raybench-lake/weights/{run['run_id']}.pt"))
    x, y, _ = task.test[:]
    assert (model(x) - y).square().mean().item() == pytest.approx(run["test_metric"], rel=1e-5)


def test_a_rival_is_tuned_alone_and_weights_are_added_to_cached_runs(stacked):
    flags = {"track": "line.py", "against": "ideas.py:Shrink", "grid": {"clip": [0.1]}, "lake": stacked.lake}
    result = sweep("clip", **flags)
    report = result[0]["bench_report"]
    assert "keep" not in report["idea"]["best_cfg"]
    assert report["baseline"]["run_ids"] == stacked[0]["bench_report"]["baseline"]["run_ids"]
    files = [Path(f"raybench-lake/weights/{run_id}.pt") for run_id in report["idea"]["run_ids"]]
    assert not any(file.exists() for file in files)
    sweep("clip", **flags, keep_weights=True)
    assert all(file.exists() for file in files)
    assert sweep("clip", **flags, keep_weights=True).status.trained == 0


def test_a_result_gives_frames_and_a_plot(stacked):
    report = stacked[0]["bench_report"]
    assert stacked.verdicts["verdict"].to_list() == [stacked[0]["practical_verdict"]]
    assert stacked.pairs.sort("seed")["delta"].to_list() == pytest.approx(
        report["comparison"]["per_seed_diffs"]
    )
    assert (
        stacked.tuning.filter("best", role="baseline")["hp_lr"].item() == report["baseline"]["best_cfg"]["lr"]
    )
    assert stacked.runs.height == 12 and stacked.curves.filter(name="train_loss").height == 24
    assert {"lr", "keep", "seed"} <= {axes.get_xlabel() for axes in stacked.plot().axes}


def test_replay_uses_the_stored_source_and_notices_changes(stacked):
    run_id = stacked[0]["bench_report"]["idea"]["run_ids"][2]
    folder, threads = Path.cwd(), torch.get_num_threads()
    replayed = rb.replay(run_id[:8])
    assert replayed["same"] and replayed["stored"] == replayed["replayed"] and not replayed["notes"]
    assert (Path.cwd(), torch.get_num_threads()) == (folder, threads) and "line_helper" not in sys.modules
    try:
        save("line_helper.py", "NOISE = 5")
        assert "identical" in command("replay", run_id).output
        assert not rb.replay(run_id, edited=True)["same"]
        save("slope.txt", "3")
        changed = json.loads(command("replay", run_id, "--json").stdout)
        assert not changed["same"] and "slope.txt has changed" in changed["notes"][0]
        Path("slope.txt").unlink()
        with pytest.raises(rb.InputError, match=r"slope\.txt, which is gone"):
            rb.replay(run_id)
    finally:
        save("line_helper.py", "NOISE = 0.1"), save("slope.txt", "2")
    for start, said in (("", "Several runs"), ("zz", "No run")):
        with pytest.raises(rb.InputError, match=said):
            rb.replay(start)


@pytest.mark.slow
def test_the_debugger_stops_in_the_idea(stacked):
    run_id = stacked[0]["bench_report"]["baseline"]["run_ids"][3]
    words = [sys.executable, "-m", "raybench", "replay", run_id, "--pdb"]
    shown = subprocess.run(words, input="p 'seed', run.seed\nc\n", capture_output=True, text=True).stdout
    assert "ideas.py" in shown and "('seed', 3)" in shown and "identical" in shown


def test_check_tells_ideas_apart():
    reports = {
        report["idea"]: report for report in steady(rb.check, "ideas.py", track="line.py", engine="reference")
    }
    facts = {
        name: [r[key] for key in ("status", "self_check", "deterministic", "active")]
        for name, r in reports.items()
    }
    assert facts == {
        "shrink": ["ok", None, True, True],
        "idle": ["ok", "passed", True, False],
        "restless": ["ok", None, False, None],
        "wrong": ["self_check_failed", None, None, None],
        "broken": ["error", None, None, None],
    }
    failed = command("check", "ideas.py:Broken", "--track", "line.py")
    assert failed.exit_code == 1 and "return 1 / 0" in failed.output


def test_new_files_run_as_written_and_are_never_overwritten():
    idea, track, study = (rb.new(kind, f"fresh/{kind}-one") for kind in ("idea", "track", "study"))
    [report] = steady(rb.check, idea, track)
    assert [report[key] for key in ("idea", "track", "active", "lanes")] == [
        "idea_one",
        "track_one",
        True,
        True,
    ]
    assert len(steady(rb.sweep, study, dry_run=True).document["comparisons"]) == 2
    listed = [(entry["kind"], entry["reference"]) for entry in steady(rb.available, "fresh")]
    assert listed == [("idea", "fresh/idea-one.py:IdeaOne"), ("track", "fresh/track-one.py:TrackOne")]
    idea.write_text("mine")
    assert command("new", "idea", str(idea)).exit_code == 2 and idea.read_text() == "mine"


def test_the_list_of_built_ins_is_what_they_declare():
    listed = {entry["name"]: entry for entry in json.loads(command("list", "--json").output)}
    [described] = steady(rb.available, "dropout")
    assert {**described, "reference": "dropout"} == listed["dropout"]
    assert all(entry["description"] for entry in listed.values()) and listed["tabular"]["kind"] == "track"


def test_trainers_are_tuned_paired_cached_and_replayed():
    file = rb.new("trainer")
    first = sweep(file)
    [document] = first
    assert (document["idea"], document["practical_verdict"]) == ("neighbours", "helps")
    assert {
        "unequal_budget",
        "unequal_model",
        "reads_validation",
        "weak_baseline",
        "step_size_only",
        "reads_other_rows",
    } == {entry["code"] for entry in document["unchecked"]}
    runs = first.lake.runs.filter(track="my_trainer").collect()
    assert runs.filter(phase="tune")["test_metric"].is_null().all() and "lr" not in "".join(runs["config"])
    assert rb.replay(document["bench_report"]["idea"]["run_ids"][0])["same"]
    [page] = rb.report(idea="neighbours")
    assert "unequal_budget" in page.read_text()
    [audited] = rb.audit(save("trainers.json", json.dumps(first.documents)))
    assert audited["findings"] == document["findings"]

    file.write_text(file.read_text().replace("np.square(", "np.abs("))
    second = sweep(f"{file}:neighbours", against=f"{file}:baseline")
    assert set(second.lake.runs.filter(sweep_id=second.sweep_id).collect()["arm"]) == {"neighbours"}
    for flags, said in (
        ({"track": "line.py"}, "loads its own data"),
        ({"keep_weights": True}, "never sees its model"),
        ({"against": "clip"}, "share no task"),
        ({"baseline": f"{file}:baseline"}, "--against"),
    ):
        with pytest.raises(rb.InputError, match=said):
            sweep(file, **flags)


def test_the_luck_of_a_trainers_fixed_test_set_is_allowed_for():
    def on_one_test_set(name, number):
        @rb.trainer(metric="error", lower_is_better=True, sampling="fixed", name=name)
        def train(config, seed):
            return 1.0, np.random.default_rng(number).normal(size=200)

        return train

    one, other = on_one_test_set("<b>one</b>", 1), on_one_test_set("other", 2)
    with pytest.raises(rb.InputError, match="nothing to be compared with"):
        sweep(one)
    result = sweep(one, against=other, seeds=12)
    comparison = result[0]["bench_report"]["comparison"]
    assert comparison["idea_wins"] in (0, 12) and result[0]["practical_verdict"] == "inconclusive"
    assert "&lt;b&gt;one" in result._repr_html_() and "<b>one" not in result._repr_html_()


def test_a_public_table_gives_one_verdict_however_it_is_saved():
    table = pl.from_pandas(load_diabetes(as_frame=True, scaled=False).frame)
    table.write_csv("diabetes.csv")
    saved = table.rename(str.upper).write_csv(separator=";", decimal_comma=True)
    Path("export.csv").write_bytes(f"Diabetes study\n\n{saved}\n\n".encode("utf-16"))
    flags = {
        "target": "target",
        "engine": "lanes",
        "grid": {"lr": [0.01], "weight_decay": [0.1], "epochs": [2]},
    }
    first = sweep("gelu", data="diabetes.csv", **flags)
    assert first.exit_code == 0 and first[0]["bench_report"]["idea"]["engine"] == "lanes"
    assert "that data set" in first[0]["limitations"] and "no new groups" in first[0]["limitations"]
    for data in ("export.csv", table.to_pandas()):
        again = sweep("gelu", data=data, **flags)
        assert again.status.trained == 0 and again[0]["summary"] == first[0]["summary"]
    table[7, "bmi"] = 20.0
    assert sweep("gelu", data=table, **flags, dry_run=True).document["runs"]["cached"] == 0


def test_an_idea_may_name_its_track_by_the_class():
    save("paired.py", "import raybench as rb\nfrom line import Line\nclass On(rb.Intervention): track = Line")
    assert sweep("paired.py", dry_run=True).document["comparisons"][0]["track"] == "line"


def test_a_sweep_at_import_is_an_error_and_not_a_loop():
    save("eager.py", "import raybench as rb\nclass Eager(rb.Intervention): ...\nrb.sweep(__file__)")
    with pytest.raises(rb.InputError, match=r"(?s)eager\.py, line 3.*__main__"):
        sweep("eager.py")


def test_a_changed_environment_reaches_the_next_call(monkeypatch):
    save(
        "moody.py",
        "import os, raybench as rb\nclass Moody(rb.Intervention):\n def self_check(self): os.environ['MOOD']",
    )
    assert (
        steady(rb.check, "moody.py", track="line.py", engine="reference")[0]["status"] == "self_check_failed"
    )
    monkeypatch.setenv("MOOD", "good")
    assert rb.check("moody.py", track="line.py", engine="reference")[0]["status"] == "ok"
