import json
import math

import numpy as np
import pytest
from analysis.simulated import Idea, plain_baseline, severities, sweep
from external.v1_studies import v1_report
from schemas import conforming

import raybench as rb
from raybench.analysis.document import Document, verdict_row
from raybench.analysis.verdicts import SweepContext, not_judged
from raybench.protocol.design import Design, Margin
from raybench.stats import power


def key_paths(value, path=()):
    for key, item in value.items():
        yield (*path, key)
        if isinstance(item, dict) and key not in ("best_cfg", "worst_seed", "seeds_needed", "failure"):
            yield from key_paths(item, (*path, key))


@pytest.mark.parametrize("lower_is_better", [True, False])
def test_a_document_has_the_figures_of_its_runs(lake, lower_is_better):
    [document] = sweep(lake, Idea(), lower_is_better=lower_is_better)
    report, sign = document["bench_report"], 1 if lower_is_better else -1
    runs = dict(lake.scan("runs").select("run_id", "test_metric").collect().rows())
    baseline, idea = (np.array([runs[i] for i in report[role]["run_ids"]]) for role in ("baseline", "idea"))
    comparison = report["comparison"]
    assert report["baseline"]["full"] == {
        "mean": baseline.mean(),
        "std": baseline.std(),
        "n": 8,
        "per_seed": list(baseline),
    }
    assert comparison["per_seed_diffs"] == list(idea - baseline)
    assert comparison["delta_mean"] == pytest.approx(-sign, abs=0.1)
    assert (comparison["idea_wins"], comparison["p_value"]) == (8, 2 / 256)
    assert comparison["mde80"] == pytest.approx(1.19 * np.std(idea - baseline, ddof=1))
    assert comparison["worst_seed"]["seed"] == np.argmax(sign * (idea - baseline))
    assert report["idea"]["best_cfg"] == {"lr": 0.01}
    assert [tried["cfg"]["lr"] for tried in report["idea"]["sweep"]] == [0.003, 0.01, 0.03]
    assert (document["practical_verdict"], document["worked"], document["findings"]) == ("helps", True, [])
    assert document["summary"].startswith("Lowers loss by" if lower_is_better else "Raises loss by")
    assert "below 31%" in document["limitations"]
    assert json.loads(json.dumps(document, allow_nan=False)) == document


def test_every_document_has_the_same_keys_and_those_of_protocol_v1(lake):
    [judged] = sweep(lake, Idea())
    context = SweepContext("s", Design(), "raybench sweep broken.py")
    broken = not_judged(
        "toy", "broken", context, stage="load", kind="error", message="NameError", detail="Traceback"
    ).as_json()
    assert set(key_paths(judged)) == set(key_paths(broken)) == set(key_paths(Document().as_json()))
    old = set(key_paths(v1_report("schur"))) - {("confidence",), ("metrics", "permutation_p_value")}
    assert {path for path in old if "shrink" not in path} <= set(key_paths(judged))
    assert (broken["practical_verdict"], broken["system_judged"], broken["worked"]) == (
        "not judged",
        False,
        False,
    )
    lake.append("verdicts", [verdict_row(Document(**broken))], "s")
    assert lake.verdicts.filter(idea="broken").collect()["verdict"].to_list() == ["not judged"]


def test_the_manual_names_every_key(request):
    manual = (request.config.rootpath / "docs" / "json.md").read_text(encoding="utf-8")
    assert [path for path in key_paths(Document().as_json()) if path[-1] not in manual] == []


@pytest.mark.parametrize(
    "design", [Design(), Design(seeds=12), Design(protocol="v1"), Design(wins_only=True)]
)
def test_the_adjusted_interval_agrees_with_the_verdict(lake, design):
    ideas = [Idea(f"idea{i}", gain, scatter=1.0) for i, gain in enumerate([-2, -0.7, 0, 0.3, 0.6, 0.9, 2])]
    ideas += [Idea("rescaled", 0, 0.001, step_scale=0.7), Idea("fragile", gain=3, diverges=(0,))]
    documents = sweep(lake, *ideas, design=design, rates=(0.002, 0.014, 0.1))
    conforming(documents[-1:])
    assert {document["practical_verdict"] for document in documents} >= {"helps", "inconclusive"}
    for document in documents:
        low, high = document["bench_report"]["comparison"]["ci_adjusted"]
        side = (
            "helps"
            if high is not None and high < 0
            else "harms"
            if low is not None and low > 0
            else "inconclusive"
        )
        assert side == document["practical_verdict"], document["idea"]


def test_an_inconclusive_verdict_says_what_it_could_have_seen_and_what_to_run(lake):
    document, _ = sweep(lake, Idea(gain=0, scatter=1), Idea("other"))
    comparison = document["bench_report"]["comparison"]
    needed, sd = comparison["seeds_needed"], np.std(comparison["per_seed_diffs"], ddof=1)
    assert needed["effect"] == comparison["mde80"] / 2
    assert (
        power.mde80(sd, needed["seeds"], 0.025)
        <= needed["effect"]
        < power.mde80(sd, needed["seeds"] - 1, 0.025)
    )
    assert f"--seeds {needed['seeds']}" in document["summary"]
    assert f"{comparison['mde80_adjusted']:.2g}" in document["summary"]


def test_too_few_seeds_are_said_to_be_too_few(lake):
    [document] = sweep(lake, Idea(), design=Design(seeds=5))
    comparison = document["bench_report"]["comparison"]
    assert comparison["ci95"] == comparison["ci_adjusted"] == [None, None]
    assert "no result on 5 seeds could have, since that takes 6" in document["summary"]


def test_a_margin_gives_no_effect_or_no_worse_with_the_cost(lake):
    cheap, margin = (
        Idea(gain=0, scatter=0.01, facts={"seconds": 0.25, "steps": 50}),
        Margin(0.01, relative=True),
    )
    [same] = sweep(lake, cheap, design=Design(margin=margin))
    [no_worse] = sweep(lake, cheap, design=Design(margin=margin, claim="no-worse"))
    assert same["practical_verdict"] == "no effect"
    assert (no_worse["practical_verdict"], no_worse["system_verdict"]) == ("no worse", "failed")
    assert "0.5× the steps and 0.5× the time" in no_worse["summary"]
    comparison = no_worse["bench_report"]["comparison"]
    assert comparison["margin"] == 0.01 * no_worse["bench_report"]["baseline"]["full"]["mean"]
    assert comparison["ci_adjusted"][1] < comparison["margin"]


def test_an_idea_that_always_diverges_harms_with_no_deltas(lake):
    [document] = sweep(lake, Idea(diverges=range(8)))
    comparison = document["bench_report"]["comparison"]
    assert document["practical_verdict"] == "harms"
    assert document["summary"] == "Diverges more often than the baseline: on 8 of 8 seeds against 0."
    assert comparison["delta_mean"] is comparison["mde80"] is document["bench_report"]["idea"]["mean"] is None
    assert comparison["per_seed_diffs"] == [None] * 8


def test_arms_that_both_always_diverge_show_nothing(lake):
    [document] = sweep(lake, Idea(diverges=range(8)), baseline=plain_baseline(diverges=range(8)))
    assert (document["practical_verdict"], set(severities(document))) == ("inconclusive", {"diverged"})


def test_a_run_that_stopped_by_diverging_does_not_lower_an_arms_cost(lake):
    [document] = sweep(lake, Idea(), baseline=plain_baseline(diverges=(2,)))
    assert document["bench_report"]["cost_ratio"]["steps"] == 1


def test_a_fixed_test_set_widens_the_interval_and_is_named(lake):
    [fresh], [fixed] = (sweep(lake, Idea(), sampling=sampling) for sampling in ("fresh", "fixed"))
    widths = [math.dist(*zip(d["bench_report"]["comparison"]["ci95"])) for d in (fresh, fixed)]
    assert widths[1] > 10 * widths[0]
    assert "shares one test set" in fixed["limitations"] and "shares one" not in fresh["limitations"]
    assert (
        fixed["bench_report"]["comparison"]["p_value"]
        == fixed["bench_report"]["comparison"]["looks"][0]["p_direct"]
    )


def test_checks_that_could_not_be_made_are_listed(lake):
    unknown = dict.fromkeys(("steps", "examples", "parameters"), 0) | dict.fromkeys(
        ("update_norm", "read_validation", "reads_other_rows")
    )
    [blind] = sweep(lake, Idea("own", facts=unknown), yardsticks=None)
    [sighted] = sweep(lake, Idea())
    assert {entry["code"] for entry in blind["unchecked"]} == {
        "unequal_budget",
        "unequal_model",
        "reads_validation",
        "weak_baseline",
        "step_size_only",
        "reads_other_rows",
    }
    assert "Not checked for unequal_budget" in blind["limitations"]
    assert blind["findings"] == sighted["unchecked"] == []


def test_batched_statistics_equal_each_documents_own(lake):
    ideas = [Idea(f"idea{i}", gain, scatter=1.0) for i, gain in enumerate([0, 0.3, 0.5, 0.7, 2])]
    ideas += [Idea("fragile", diverges=(1, 5)), Idea("broken", diverges=range(64)), Idea("same", 0, 0)]
    documents = sweep(lake, *ideas, design=Design())
    documents += sweep(lake, ideas[4], ideas[5], sampling="fixed") + sweep(
        lake, ideas[1], design=Design(seeds=1)
    )
    rows = rb.paired_statistics(lake.verdicts, lake.runs, intervals=True).to_dicts()
    deltas = rb.paired_deltas(lake.verdicts, lake.runs).collect()
    assert {row["n_pairs"] for row in rows} >= {1, 8, 16, 32, 64}
    by_key = {(d["bench_report"]["sweep_id"], d["idea"]): d["bench_report"] for d in documents}
    assert len(rows) == len(by_key)
    for row in rows:
        report = by_key[row["sweep_id"], row["idea"]]
        comparison = report["comparison"]
        expected = {key: comparison[key] for key in ("delta_mean", "idea_wins", "p_value", "mde", "mde80")}
        expected |= dict(zip(("ci_low", "ci_high"), comparison["ci95"], strict=True))
        assert {key: row[key] for key in expected} == pytest.approx(expected)
        own = deltas.filter(sweep_id=row["sweep_id"], idea=row["idea"])
        assert (own["seed"].to_list(), own["delta"].to_list()) == (
            report["seeds"],
            comparison["per_seed_diffs"],
        )


def test_a_comparison_with_a_run_gone_is_not_recomputed_on_the_rest(lake):
    first, _ = sweep(lake, Idea("first"), Idea("second"))
    runs = lake.runs.remove(run_id=first["bench_report"]["idea"]["run_ids"][3])
    assert rb.paired_statistics(lake.verdicts, runs)["idea"].to_list() == ["second"]


class Reversing(Idea):
    def run(self, config, seed, sign):
        self.gain = -3 if 8 <= seed < 64 else 1
        return super().run(config, seed, sign)


@pytest.mark.parametrize(
    ("idea", "reason"),
    [
        (Idea("fragile", diverges=range(8, 16)), "diverged on 8 of 16 seeds"),
        (Reversing("reversing"), "later seeds do not bear it out"),
        (Idea("tuning", gain=0.02, scatter=0.001, step_scale=0.625), "same step size"),
    ],
    ids=["diverges later", "reverses later", "mostly step size"],
)
def test_a_withheld_claim_says_why_and_passes_its_audit(lake, tmp_path, idea, reason):
    document, _ = sweep(lake, idea, Idea("sound"), design=Design(), rates=(0.002, 0.016, 0.13))
    low, high = document["bench_report"]["comparison"]["ci_adjusted"]
    assert document["practical_verdict"] == "inconclusive"
    assert reason in document["summary"]
    assert low <= 0 <= high
    (tmp_path / "own.json").write_text(json.dumps(document))
    assert rb.audit(tmp_path / "own.json")[0]["mismatches"] == []
