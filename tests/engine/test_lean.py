"""Lean sweeps through the real driver, lake and reports, with only the training made up."""

import json

import numpy as np
import pytest

import raybench as rb
from benchmarks.simulation import Idea, SimulatedExecutor, World, sweep
from raybench.analysis.detectors import detect_findings
from raybench.analysis.document import Document
from raybench.errors import InputError
from raybench.plugins.space import Grid
from raybench.protocol.plan import Plan
from raybench.report import terminal

FIXED = Plan({"lr": Grid([0.01])}, {"lr": Grid([0.01])})
TUNED = Plan(*[{"lr": Grid([0.001, 0.01, 0.1])}] * 2)


def run(lake, *ideas, plan=FIXED, world=None, **options):
    executor = SimulatedExecutor(world or World(0), ideas)
    return sweep(executor, lake, plan, protocol="lean", **options).documents, len(executor.trained)


def codes(document):
    return {finding["code"] for finding in document["findings"]}


@pytest.fixture
def lake(tmp_path):
    return rb.Lake(tmp_path / "lake")


def test_ideas_share_one_bank_and_a_verdict_says_what_it_assumes(lake):
    [good, bad], trained = run(lake, Idea("good", 90.0), Idea("bad", -90.0))
    assert (good["practical_verdict"], bad["practical_verdict"], trained) == ("helps", "harms", 8)
    assert good["bench_report"]["comparison"]["unpaired"]["n_baseline"] == 4
    assert good["bench_report"]["comparison"]["comparisons"] == 2
    assert "roughly normal noise" in good["limitations"] and "configs_only" not in codes(good)
    assert "2 runs against the baseline's 4" in terminal.as_text(terminal.verdicts([good]))
    assert run(lake, Idea("next", 90.0))[1] == 2


def test_the_bank_grows_but_an_old_idea_keeps_its_answer(lake):
    [first], _ = run(lake, Idea("first", 90.0))
    later, _ = run(lake, *(Idea(f"idea{n}", 90.0) for n in range(8)))
    [again], trained = run(lake, Idea("first", 90.0))
    assert {document["bench_report"]["baseline"]["full"]["n"] for document in later} == {6}
    assert (again["bench_report"]["comparison"], trained) == (first["bench_report"]["comparison"], 0)


def test_timed_comparisons_share_no_run_and_resume(lake):
    run(lake, Idea("a", 90.0))
    documents, trained = run(lake, Idea("a", 90.0), Idea("b", 90.0), timed=True)
    banks = [set(document["bench_report"]["baseline"]["run_ids"]) for document in documents]
    assert not banks[0] & banks[1] and trained == 2 * len(banks[0] | banks[1])
    assert run(lake, Idea("b", 90.0), timed=True)[1] == 0


def test_a_claim_between_tuned_arms_is_about_their_configs_until_it_is_replicated(lake):
    [claim], _ = run(lake, Idea("good", 90.0), plan=TUNED, tune_at={"steps": 5})
    [replicated], _ = run(lake, Idea("good", 90.0), plan=TUNED, replicate=True)
    assert "configs_only" in codes(claim) - codes(replicated) and "steps=5" in claim["limitations"]
    assert replicated["bench_report"]["comparison"]["replicated"]


@pytest.mark.parametrize(
    ("code", "idea"),
    [
        (None, [4, 6, 5, 5.5, 4.5, 5.2]),
        ("unequal_noise", [-25, 35, 5, 20, -10, 11]),
        ("outlying_run", [5, 5.1, 4.9, 5, 4.8, 7]),
    ],
)
def test_runs_that_contradict_the_assumptions_get_a_warning(lake, code, idea):
    document = Document(**run(lake, Idea("any"), seeds=6)[0][0])
    document.bench_report.baseline.full.per_seed = [1, 2, 0, 1.5, 0.5, 1.2]
    document.bench_report.idea.per_seed = idea
    assert {found.code for found in detect_findings(document)} & {"unequal_noise", "outlying_run"} == {
        code
    } - {None}


@pytest.mark.parametrize(
    "options",
    [
        {"plan": TUNED},
        {"world": World(1, divergence=0.3)},
        {"world": World(2, test_set_luck=0.3)},
        {"margin": 20.0},
        {"margin": 9.0, "claim": "no-worse"},
        {"max_runs": 9},
        {"plan": TUNED, "replicate": True},
    ],
)
def test_audit_recomputes_a_lean_verdict_and_it_reports_and_imports(lake, tmp_path, options):
    documents, _ = run(lake, Idea("good", 9.0), Idea("null"), Idea("bad", -90.0), **options)
    (tmp_path / "reports.json").write_text(json.dumps(documents))
    for document, audit in zip(documents, rb.audit(tmp_path / "reports.json"), strict=True):
        assert (audit["mismatches"], audit["practical_verdict"]) == ([], document["practical_verdict"])
    rb.import_reports(tmp_path / "reports.json", lake=tmp_path / "other")
    runs = sum(d["bench_report"]["baseline"]["full"]["n"] + d["bench_report"]["idea"]["n"] for d in documents)
    assert rb.Lake(tmp_path / "other").runs.collect().height == runs


def test_audit_notices_a_changed_score(lake, tmp_path):
    [document], _ = run(lake, Idea("good", 90.0))
    document["bench_report"]["baseline"]["full"]["per_seed"][3] -= 80
    (tmp_path / "report.json").write_text(json.dumps(document))
    [audit] = rb.audit(tmp_path / "report.json")
    assert "figure_mismatch" in codes(audit) and audit["practical_verdict"] == "inconclusive"


def compare(tmp_path, text, **options):
    (tmp_path / "scores.csv").write_text(text)
    return rb.compare(tmp_path / "scores.csv", lower_is_better=True, **options)


def test_compare_judges_five_seeds_when_asked_and_says_so_when_not(tmp_path):
    scores = np.random.default_rng(0).normal([3.281, 3.180], 0.001, size=(5, 2))
    table = "seed,baseline,idea\n" + "".join(f"{n},{a:.4f},{b:.4f}\n" for n, (a, b) in enumerate(scores))
    exact = compare(tmp_path, table)
    assert exact["practical_verdict"] == "inconclusive" and "--protocol lean" in exact["notes"][0]
    assert compare(tmp_path, table, protocol="lean")["practical_verdict"] == "helps"


@pytest.mark.parametrize(
    "table",
    [
        "baseline,idea\n5.1,4.0\n5.3,4.2\n4.9,\n5.0,\n",
        "arm,seed,value\nbaseline,1,5.1\nbaseline,2,5.3\nbaseline,3,4.9\nbaseline,4,5.0\nidea,8,4.0\nidea,9,4.2\n",
        "arm,value\nidea,4.0\nbaseline,5.1\nbaseline,5.3\nbaseline,4.9\nbaseline,5.0\nidea,4.2\n",
    ],
)
def test_compare_takes_unpaired_and_unequal_runs(tmp_path, table):
    with pytest.raises(InputError, match="--protocol lean"):
        compare(tmp_path, table)
    result = compare(tmp_path, table, protocol="lean")
    assert (result["practical_verdict"], result["unpaired"]["n_idea"]) == ("helps", 2)
    assert result["delta_mean"] == pytest.approx(-0.975)


def test_compare_never_drops_a_listed_run_in_silence(tmp_path):
    table = "arm,value\nbaseline,5.1\nbaseline,5.3\nbaseline,4.9\nidea,1.0\nidea,1.1\nidea,\n"
    with pytest.raises(InputError, match="has no score"):
        compare(tmp_path, table, protocol="lean")
    assert (
        compare(tmp_path, table, protocol="lean", missing="diverged")["practical_verdict"] == "inconclusive"
    )


def test_two_coarse_scores_that_match_by_chance_do_not_show_no_effect(tmp_path):
    table = "baseline,idea\n5,5\n6,6\n9,\n8,\n9,\n"
    assert compare(tmp_path, table, protocol="lean")["practical_verdict"] == "inconclusive"
