"""One answer over several tracks, and the query on mechanisms."""

import math
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from schemas import conforming
from scipy import stats
from statsmodels.stats.proportion import confint_proportions_2indep, proportion_confint

import raybench as rb
from benchmarks.parts import FAMILIES, family_study
from benchmarks.simulation import Idea, SimulatedExecutor, World, pairings
from raybench.analysis.document import DIRECTIONS, Document, Finding, LookReport, verdict_row
from raybench.analysis.pooling import on_several_tracks, pooled
from raybench.engine.session import SweepRequest, run_sweep
from raybench.inputs.options import Options
from raybench.lake.queries import answer
from raybench.report import breakdowns, terminal


def document(track, baseline, idea, verdict="helps", lower=True, first=(8, 8), **comparison):
    made = Document(idea="idea", practical_verdict=verdict)
    report = made.bench_report
    report.track, report.metric_direction = track, DIRECTIONS[lower]
    report.baseline.full.per_seed, report.idea.per_seed = list(baseline), list(idea)
    report.comparison.looks = [LookReport(n_baseline=first[0], n_seeds=first[1])]
    for name, value in comparison.items():
        setattr(report.comparison, name, value)
    return made


def tracks(*gains, verdicts=None, noise=1.0, seed=0):
    """Tracks whose baseline scores 100 on every seed, so that a difference is a gain in percent."""
    generator = np.random.default_rng(seed)
    verdicts = verdicts or ["helps"] * len(gains)
    return [
        document(f"t{index}", [100.0] * 8, 100 - gain + noise * generator.standard_normal(8), verdict)
        for index, (gain, verdict) in enumerate(zip(gains, verdicts, strict=True))
    ]


def gains_of(documents):
    return np.array([100 - np.array(d.bench_report.idea.per_seed) for d in documents])


def test_the_intervals_are_students_over_seeds_and_over_tracks():
    documents = tracks(5, 20, 9, 14)
    gains, found = gains_of(documents), pooled(documents)
    assert found.ci95 == pytest.approx(stats.ttest_1samp(gains.mean(axis=0), 0).confidence_interval())
    over_tracks = stats.ttest_1samp(gains.mean(axis=1), 0).confidence_interval()
    assert found.ci95_like_tasks == pytest.approx(over_tracks, rel=0.01)
    assert (found.verdict, found.covers) == ("helps", "tasks like them")


def test_copies_of_one_track_are_no_more_evidence_than_one():
    [one] = tracks(1)
    found = pooled([one.model_copy(deep=True) for _ in range(6)])
    assert found.ci95 == pytest.approx(found.tracks[0].ci95)
    assert found.ci95_like_tasks[0] <= found.ci95[0] and found.ci95_like_tasks[1] >= found.ci95[1]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.floats(1e-6, 1e6), st.sampled_from([1, -1]))
def test_a_tracks_unit_and_direction_change_nothing(unit, sign):
    generator = np.random.default_rng(0)
    baseline, idea = 10 + generator.standard_normal((2, 8)) - [[0], [2]]
    plain, other = (
        pooled([*tracks(5, 9), document("x", scale * baseline, scale * idea, lower=scale > 0)])
        for scale in (1, sign * unit)
    )
    assert [other.gain_pct, *other.ci95] == pytest.approx([plain.gain_pct, *plain.ci95])


def test_seeds_beyond_the_first_look_do_not_count():
    documents = tracks(5, 9)
    before = pooled(documents)
    documents[0].bench_report.baseline.full.per_seed += [100.0] * 8
    documents[0].bench_report.idea.per_seed += [50.0] * 8
    assert pooled(documents) == before


def test_one_lean_run_gets_the_interval_of_the_two_sample_test():
    baseline = [1000.0, 1001.0, 999.5, 1000.7]
    found = pooled([document(name, baseline, [998.0], first=(4, 1)) for name in "ab"]).tracks[0]
    ends = stats.ttest_ind(baseline, [998.0]).confidence_interval()
    assert found.ci95 == pytest.approx(100 * np.array(ends) / np.mean(baseline), abs=1e-3)


@pytest.mark.parametrize(
    ("gains", "verdicts", "expected"),
    [
        ((5, 5), ("helps", "helps"), ("helps", "these tracks")),
        ((30, 1, 1), ("helps", "inconclusive", "inconclusive"), ("helps", "these tracks")),
        ((30, 30, 30, 30, -3), ("helps",) * 4 + ("harms",), ("mixed", "these tracks")),
        ((-5, -5, -5), ("harms", "harms", "inconclusive"), ("harms", "tasks like them")),
        ((5, 5, 5), ("inconclusive",) * 3, ("inconclusive", "these tracks")),
        ((3, -3, 0), ("helps", "inconclusive", "inconclusive"), ("inconclusive", "these tracks")),
    ],
)
def test_the_answer_and_what_it_covers(gains, verdicts, expected):
    found = pooled(tracks(*gains, verdicts=verdicts))
    assert (found.verdict, found.covers) == expected


def test_a_gain_that_is_in_doubt_supports_no_claim():
    documents = tracks(9, 9, 9, 9, verdicts=["helps", *["inconclusive"] * 3])
    assert pooled(documents).covers == "tasks like them"
    for doubted in documents[1:]:
        doubted.bench_report.comparison.step_size_only = True
    assert pooled(documents).covers == "these tracks"
    documents[0].findings = [Finding(code="extra_data", severity="blocking")]
    assert pooled(documents).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("baseline", "idea", "reason"),
    [([0.1, -0.1] * 4, [-1.0] * 8, "too near zero"), ([1.0] * 8, [None] + [2.0] * 7, "diverged")],
)
def test_a_track_with_no_percentage_is_named_and_not_averaged_over(baseline, idea, reason):
    found = pooled([*tracks(9, 9, 9), document("odd", baseline, idea, "inconclusive")])
    assert found.gain_pct == pytest.approx(9, abs=1) and found.verdict == "inconclusive"
    assert reason in found.tracks[-1].left_out and "leaves out odd" in found.summary


def test_a_fixed_test_sets_luck_is_in_the_interval():
    documents = tracks(5, 5, noise=0.0)
    blocks = np.random.default_rng(0).normal(95, 20, 20)
    documents[0].bench_report.baseline.test_blocks = [100.0] * 20
    documents[0].bench_report.idea.test_blocks = blocks.tolist()
    low, high = pooled(documents).ci95
    assert (high - low) / 2 == pytest.approx(stats.t.ppf(0.975, 7) * stats.sem(blocks) / 2)


def test_only_one_version_against_one_baseline_is_pooled():
    documents = tracks(1, 2, 3, 4)
    documents[2].bench_report.idea.arm_id = "edited"
    documents[3].bench_report.baseline.arm_id = "rival"
    cut = document("cut", [1.0] * 8, [1.0] * 3)
    assert on_several_tracks([*documents, documents[0].model_copy(), cut]) == [documents[:2]]


def test_a_sweep_gives_the_answer_that_the_lake_gives_later(tmp_path):
    class TwoTracks(SimulatedExecutor):
        def _run(self, job, spec):
            self.world = worlds[job.track.name]
            return super()._run(job, spec)

    worlds, ideas, lake = {"a": World(0), "b": World(1)}, [Idea("good", 2.0)], rb.Lake(tmp_path / "lake")
    [entry] = pairings(worlds["a"], ideas)
    planned = [replace(entry, track=replace(entry.track, name=name, training_hash=name)) for name in worlds]
    request = SweepRequest(planned, Options(seeds=12, tune_seeds=1), "simulated")
    documents = run_sweep(request, lake, TwoTracks(worlds["a"], ideas), lambda news: None).documents
    found = conforming(documents)[0]["bench_report"]["over_tracks"]
    assert found == documents[1]["bench_report"]["over_tracks"]
    assert found["ci95"][0] < 20 < found["ci95"][1] and found["n_seeds"] == 12
    row = rb.query("over_tracks", lake).row(0, named=True)
    assert [row["verdict"], row["low_pct"], row["high_pct"]] == ["helps", *found["ci95"]]
    assert "good on 2 tracks: helps on these tracks" in terminal.as_text(terminal.verdicts(documents))
    for path in rb.report(lake, output=[tmp_path / "r.html", tmp_path / "r.tex"]):
        assert "mean: these tracks" in path.read_text() and found["summary"] in path.read_text()


def test_many_ideas_share_one_table():
    documents = [
        d.model_copy(update={"idea": f"idea{gain}"}) for gain in range(9) for d in tracks(gain, gain)
    ]
    [panel] = breakdowns.track_panels(documents)
    assert [row[0] for row in panel.table.rows] == [f"idea{gain}" for gain in range(8, -1, -1)]


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["default", "lean"])
def test_calibration(protocol):
    counts = family_study(FAMILIES["The same, with shared noise"], protocol, 200)
    assert min(counts["these"], counts["like"]) >= 182 > counts["naive"]


def mechanisms(tmp_path, *verdicts):
    lake, rows = rb.Lake(tmp_path / "lake"), []
    for idea, track, signature, verdict in verdicts:
        made = document(track, [1.0], [1.0], verdict)
        made.idea, made.bench_report.mechanism_signature.status = idea, signature
        rows.append(verdict_row(made))
    lake.append("verdicts", rows, "one")
    return answer("mechanisms", lake)


def test_the_query_on_mechanisms_agrees_with_statsmodels(tmp_path):
    confirmed = [(f"c{n}", "t", "confirmed", "helps" if n < 16 else "harms") for n in range(20)]
    others = [
        (f"r{n}", "t", ["refuted", "inconclusive"][n % 2], "helps" if n < 3 else "harms") for n in range(15)
    ]
    found = mechanisms(tmp_path, *confirmed, *others)
    assert found.table.row(0)[-2:] == pytest.approx(proportion_confint(16, 20, method="wilson"))
    low, high = confint_proportions_2indep(16, 20, 3, 15, method="newcomb")
    assert (
        f"goes with more wins: the win rates differ by +60 points (95% interval {100 * low:+.0f} to "
        in found.note
    )
    assert found.note.endswith(f"{100 * high:+.0f}).")


def test_one_idea_on_many_tracks_counts_once(tmp_path):
    arms = (("good", "confirmed", "helps"), ("bad", "refuted", "harms"))
    found = mechanisms(tmp_path, *((idea, f"t{n}", *rest) for idea, *rest in arms for n in range(30)))
    assert found.table.select(pl.col("ideas", "verdicts")).rows() == [(1, 30)] * 2
    assert "is not shown to predict wins" in found.note and math.isclose(found.table["win_rate"][0], 1)
