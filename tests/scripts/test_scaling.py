"""`--speedup` and `--across` from the flags to the reports, on a nearly free script and in real training."""

import json
import math
from functools import partial

import pytest
from schemas import conforming
from scripts.projects import PYTHON

import raybench as rb
from benchmarks import speedups_trained
from raybench.engine.dry_run import dry_run
from raybench.engine.session import SweepRequest, run_sweep
from raybench.inputs.catalog import Catalog
from raybench.inputs.comparisons import plan_comparisons
from raybench.inputs.scaling import plan_scaling
from raybench.inputs.study import with_study
from raybench.report import terminal

TRAIN = """
import random

STEPS = 100
WIDTH = 8
FASTER = 1.0
GAIN = 0.0
random.seed(42)
noise = random.Random(f"{random.random()} {STEPS} {WIDTH} {FASTER} {GAIN}").gauss(0, 0.001)
assert STEPS <= 300, "too long"
print(f"loss {2 + 10 / (STEPS * FASTER) ** 0.5 - GAIN / WIDTH + noise:.6f}")
"""
SCRIPT = {"script": f"{PYTHON} train.py", "metric": "loss", "lower_is_better": True}


def request_of(project, *ideas, **given):
    ideas, options = with_study(ideas, given)
    options.check()
    planned = plan_scaling(options, partial(plan_comparisons, ideas, catalog=Catalog(project.executor)))
    return SweepRequest(planned, options, options.command(ideas))


def sweep(project, *ideas, **given):
    completed = run_sweep(
        request_of(project, *ideas, **given), project.lake, project.executor, lambda _: None
    )
    conforming(completed.documents)
    return completed


@pytest.fixture
def script(project):
    project.commit({"train.py": TRAIN})
    return project


def test_a_scripts_speedup_reaches_every_output(script, tmp_path):
    given = {**SCRIPT, "speedup": True, "length": "STEPS", "seeds": 4}
    request = request_of(script, "FASTER=1.3", **given)
    plan = partial(dry_run, request.planned, request.options, script.lake, script.executor.platform())
    before = plan()["runs"]
    completed = sweep(script, "FASTER=1.3", **given)
    assert 20 == before["least"] <= completed.status.trained <= before["most"]
    assert plan()["runs"] == {**before, "cached": completed.status.trained, "least": 0, "most": 0}

    [document] = completed.documents
    speedup = document["bench_report"]["comparison"]["speedup"]
    low, high = speedup["ci95"]
    assert 1.25 < low <= 1.3 <= high < 1.35
    assert not set(speedup["seeds"]) & set(document["bench_report"]["seeds"])
    assert {100, 141} <= {at["value"] for at in speedup["lengths"]}
    assert speedup["arithmetic"] is None and speedup["time"]["estimate"] > 0
    assert "--speedup --length STEPS" in document["how_to_run"]

    shown = f"{speedup['estimate']:.3g}× ({low:.3g} to {high:.3g})"
    assert f"needs {shown} its STEPS" in terminal.as_text(terminal.verdicts([document]))
    page, table, latex, *figures = rb.report(
        output=[tmp_path / f"out.{kind}" for kind in ("html", "md", "tex")],
        figures=tmp_path,
        figure_format="svg",
    )
    assert shown in page.read_text() and shown in table.read_text()
    assert shown.replace("×", r"$\times$") in latex.read_text()
    assert "speedup.svg" in [path.name for path in figures]
    assert rb.query("speedups").select("speedup_low", "speedup_high").rows() == [(low, high)]
    (saved := tmp_path / "verdict.json").write_text(json.dumps(document))
    assert not [found for found in rb.audit(saved)[0]["findings"] if found["severity"] == "blocking"]

    [later] = sweep(script, "FASTER=1.3", **SCRIPT, seeds=4, margin="90%").documents
    assert shown in rb.report(output=[tmp_path / "later.html"])[0].read_text()
    assert later["practical_verdict"] != document["practical_verdict"]
    assert rb.query("speedups")["verdict"].to_list() == [later["practical_verdict"]]


def test_a_longer_run_that_fails_costs_only_the_rest_of_the_search(script):
    [document] = sweep(script, "GAIN=8", **SCRIPT, speedup=True, length="STEPS=200", seeds=3).documents
    speedup = document["bench_report"]["comparison"]["speedup"]
    assert document["system_judged"]
    assert (speedup["estimate"], speedup["ci95"]) == (None, [283 / 200, None])
    assert "failed at STEPS 400" in speedup["cut_short"] and "ended early" in speedup["sentence"]


def test_a_budget_cuts_the_search_short_and_a_larger_one_goes_on(script):
    given = {**SCRIPT, "speedup": True, "length": "STEPS"}
    [cut] = (completed := sweep(script, "FASTER=1.3", **given, max_runs=16)).documents
    speedup = cut["bench_report"]["comparison"]["speedup"]
    assert (cut["practical_verdict"], completed.status.trained) == ("helps", 14)
    assert (speedup["estimate"], speedup["ci95"], speedup["cut_short"]) == (
        None,
        [1, None],
        "the budget ran out",
    )
    [more] = (completed := sweep(script, "FASTER=1.3", **given, max_runs=18)).documents
    assert completed.status.trained == 4 and more["bench_report"]["comparison"]["speedup"]["estimate"] > 1


def test_a_scripts_ladder_reaches_every_output(script, tmp_path):
    documents = sweep(script, "GAIN=1", **SCRIPT, across={"WIDTH": [16, 4, 8]}, seeds=3).documents
    names = [f"train.py(WIDTH={width})" for width in (4, 8, 16)]
    assert [document["bench_report"]["track"] for document in documents] == names
    assert sorted(script.lake.standings.collect()["track"]) == sorted(names)
    table = rb.query("ladders")
    assert table["gain"].to_list() == pytest.approx([1 / 4, 1 / 8, 1 / 16], abs=0.005)
    assert table["trend_low"][0] < (1 / 16 - 1 / 4) / 2 < table["trend_high"][0]
    assert set(table["shape"]) == {"fades"}

    sentence = "The gain fades from WIDTH 4 to 16."
    assert terminal.as_text(terminal.verdicts(documents)).count(sentence) == 1
    outputs = [tmp_path / f"out.{kind}" for kind in ("html", "md", "tex")]
    rb.report(output=outputs, track="train.py")
    assert [path.read_text().count(sentence) for path in outputs] == [1, 1, 1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"speedup": True}, "does not know which knob"),
        ({"length": "STEPS"}, "none is asked for"),
        ({"speedup": True, "length": "STEP"}, "no positive number by that name"),
        ({"speedup": True, "length": "STEPS=0"}, "no positive number by that name"),
        ({"speedup": True, "length": "STEPS=1,2"}, "cannot be read"),
        ({"speedup": True, "protocol": "v1"}, "v1 has no --speedup"),
        ({"across": "WIDTH=4,4"}, "cannot be read"),
        ({"across": "WIDTH=small,large"}, "cannot be read"),
        ({"across": "WIDTH=1,inf"}, "cannot be read"),
        ({"across": {"WIDTH": range(33)}}, "the limit is 32"),
        ({"across": {"WIDTH": [1, 2], "STEPS": [1, 2]}}, "one knob"),
        ({"across": "STEPS=10,20", "tune_at": "STEPS=5"}, "every rung at the same STEPS"),
        ({"across": "DEPTH=1,2"}, "DEPTH has no place"),
        ({"across": "GAIN=1,2"}, "both set by GAIN=1 and in --across"),
        ({"across": "WIDTH=1,2", "grid": "WIDTH=3,4"}, "both in --across and in another flag"),
    ],
)
def test_mistakes_are_named_before_anything_trains(script, given, message):
    with pytest.raises(rb.InputError) as raised:
        request_of(script, "GAIN=1", **SCRIPT, **given)
    assert message in f"{raised.value.cause} {raised.value.fix}"


def test_the_rungs_of_a_data_knob_are_tasks_of_their_own(project):
    project.write({"waves.py": speedups_trained.TRACK})
    planned = request_of(project, "clip", "gelu", track="waves.py", across="draw=0,1").planned
    assert [(p.idea.name, p.track.name, p.plan.rung.track, p.plan.rung.first) for p in planned] == [
        (idea, f"waves(draw={draw})", "waves", first)
        for idea, first in (("clip", 0), ("gelu", 2))
        for draw in (0, 1)
    ]
    assert planned[0].track.id != planned[1].track.id
    with pytest.raises(rb.InputError, match="--across names 'drew'"):
        request_of(project, "clip", track="waves.py", across="drew=0,1")


@pytest.mark.slow
def test_real_training_finds_the_known_speedups(project):
    costly = """
class Costly(rb.Intervention):
    def loss(self, run, batch):
        return sum(super(Costly, self).loss(run, batch) for _ in range(3)) / 3
"""
    project.write({"waves.py": speedups_trained.TRACK, "known.py": speedups_trained.IDEAS + costly})
    ideas = (f"known.py:{name}" for name in ("Nothing", "Twice", "Costly"))
    documents = sweep(project, *ideas, track="waves.py", speedup=True, allow="unequal_budget").documents
    nothing, twice, costly = (document["bench_report"]["comparison"]["speedup"] for document in documents)
    for speedup, truth in ((nothing, 1), (twice, 2)):
        assert speedup["ci95"][0] <= truth <= (speedup["ci95"][1] or math.inf)
        assert speedup["steps"]["estimate"] == pytest.approx(1)
        assert not {"steps", "arithmetic"} & {*speedup["saves"], *speedup["loses"]}
    assert "arithmetic" in costly["loses"]
    assert costly["arithmetic"]["estimate"] == pytest.approx(1 / 3, rel=0.2)
