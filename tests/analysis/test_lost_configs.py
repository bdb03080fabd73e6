"""Configs that raised while tuning. The simulated lake holds only the first run of each."""

import json

import pytest
from analysis.simulated import Idea, plain_baseline, severities, sweep

import raybench as rb
from raybench.api.result import SweepResult
from raybench.protocol.design import Design, Margin
from raybench.report import terminal

NO_WORSE = Design(seeds=8, claim="no-worse", margin=Margin(0.5, relative=False))


def too_fast(config):
    return "ValueError: <b>too</b>\nfast" if config["lr"] == 0.03 else None


def too_strong(config):
    return "MemoryError" if config["strength"] > 1 else None


def test_a_lost_config_has_its_error_and_none_of_its_scores(lake):
    [document] = sweep(lake, Idea(raises=too_fast))
    *trained, lost = document["bench_report"]["idea"]["sweep"]
    assert list(lost.items()) == [
        ("cfg", {"lr": 0.03}),
        ("mean", None),
        ("failures", 4),
        ("per_seed", [None] * 4),
        ("error", "ValueError: <b>too</b>\nfast"),
    ]
    assert [(tried["error"], tried["failures"]) for tried in trained] == [(None, 0)] * 2
    assert (document["practical_verdict"], document["findings"]) == ("helps", [])
    tuning = SweepResult([document], lake, "", None).tuning
    assert tuning.drop_nulls("error").select("role", "hp_lr").rows() == [("idea", 0.03)]


@pytest.mark.parametrize("lost_by", ["baseline", "idea"])
@pytest.mark.parametrize(
    ("gain", "design", "verdict", "loser"),
    [
        (1, Design(seeds=8), "helps", "baseline"),
        (0, NO_WORSE, "no worse", "baseline"),
        (-1, Design(seeds=8), "harms", "idea"),
        (0, Design(seeds=8), "inconclusive", None),
    ],
)
def test_only_the_losers_lost_configs_are_a_finding(lake, tmp_path, gain, design, verdict, loser, lost_by):
    arms = {"baseline": plain_baseline(), "idea": Idea(gain=gain)}
    arms[lost_by].raises = too_fast
    [document] = sweep(lake, arms["idea"], baseline=arms["baseline"], design=design)
    assert document["practical_verdict"] == verdict
    found = {f["code"]: f["message"] for f in document["findings"] if f["severity"] != "note"}
    assert list(found) == (["configs_lost"] if lost_by == loser else [])
    assert all(f"The {loser} lost 1 of its 3" in text and "(lr=0.03)" in text for text in found.values())

    (tmp_path / "own.json").write_text(json.dumps(document))
    [audited] = rb.audit(tmp_path / "own.json")
    assert (audited["mismatches"], audited["findings"]) == ([], document["findings"])


@pytest.mark.parametrize(("raises", "dead"), [(too_strong, False), (too_fast, True)])
def test_a_knob_that_makes_a_config_fail_is_not_dead(lake, raises, dead):
    [document] = sweep(lake, Idea(space={"strength": [0, 1, 2]}, raises=raises))
    assert ("dead_knob" in severities(document)) == dead


def test_a_config_that_the_baseline_lost_does_not_hide_an_inactive_idea(lake):
    idea = Idea(gain=0, scatter=0, space={"unused": ["a", "b", "c", "d"]})
    baseline = plain_baseline(raises=lambda config: "Timed out" if config["lr"] == 0.13 else None)
    [document] = sweep(lake, idea, baseline=baseline, rates=(0.002, 0.016, 0.13))
    assert document["bench_report"]["comparison"]["delta_mean"] != 0
    assert "idea_inactive" in severities(document)


def test_the_terminal_and_the_page_name_each_lost_config_with_its_error(lake, tmp_path):
    documents = sweep(lake, Idea(raises=too_fast))
    assert "idea at lr=0.03: ValueError: <b>too</b> fast" in terminal.as_text(terminal.verdicts(documents))
    page = rb.report(lake, output=tmp_path / "report.html")[0].read_text()
    assert "<td>lr = 0.03</td><td>ValueError: &lt;b&gt;too&lt;/b&gt; fast</td>" in page
    assert "lr = 0.03: lost to an error" in page and "lr = 0.03: diverged" not in page


def test_a_long_list_of_lost_configs_is_cut_short(lake, tmp_path):
    documents = sweep(lake, Idea(space={"strength": list(range(10))}, raises=too_strong))
    lost = sum(bool(tried["error"]) for tried in documents[0]["bench_report"]["idea"]["sweep"])
    text = terminal.as_text(terminal.verdicts(documents))
    assert text.count("MemoryError") == 5 and f"{lost - 5} more of the idea's configs" in text
    page = rb.report(lake, output=tmp_path / "report.html")[0].read_text()
    assert page.count("MemoryError") == 20 and f"and {lost - 20} more" in page
