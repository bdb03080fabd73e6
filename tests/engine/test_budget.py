"""`--max-runs` and `--max-hours`, through the real driver and lake, with only the training made up."""

import re
import tempfile
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from benchmarks.simulation import PLAN, RATES, Idea, SimulatedExecutor, World, pairings, sweep
from raybench import jobs
from raybench.engine.dry_run import dry_run
from raybench.errors import InputError
from raybench.inputs.options import Options
from raybench.lake import Lake
from raybench.plugins.space import Grid
from raybench.protocol.plan import Plan

FIXED = Plan({"lr": Grid([0.01])}, {"lr": Grid([0.01])})
FIVE_RATES = Grid([0.001, 0.003, 0.01, 0.03, 0.1])
TUNED = Plan({"lr": FIVE_RATES}, {"lr": FIVE_RATES})


class Unreliable(SimulatedExecutor):
    """Counts each run that it is given, and fails, loses or is interrupted in some of them."""

    def __init__(self, world, ideas, *, faults=0.0, dies_after=None, seconds=0.1, **more):
        super().__init__(world, ideas, **more)
        self.started, self.faults, self.dies_after, self.seconds = 0, faults, dies_after, seconds
        self.dice = np.random.default_rng(world.number)

    def submit(self, job):
        self.started += len(getattr(job, "runs", ()))
        super().submit(job)
        if self.dies_after is not None and self.started > self.dies_after:
            raise KeyboardInterrupt

    def perform(self, job):
        if isinstance(job, jobs.Train) and self.dice.random() < self.faults:
            failures = [
                jobs.Failure(kind, "It broke", run_id=job.runs[0].run_id) for kind in ("crash", "timeout")
            ]
            return [], [*failures, jobs.Cancelled(), jobs.LanesRefused("no")][self.dice.integers(4)]
        runs, result = super().perform(job)
        return [replace(run, seconds=self.seconds) for run in runs], result


def run(lake, ideas, plan=FIXED, number=0, machine=None, **options):
    executor = Unreliable(World(number, curvature=2.0), ideas, **(machine or {}))
    return sweep(executor, lake, plan, **{"protocol": "lean", **options}).documents, executor.started


def codes(document):
    return {finding["code"] for finding in document["findings"]}


def decided(document):
    report = document["bench_report"]
    return document["practical_verdict"], report["comparison"]["looks"], report["idea"]["best_cfg"]


@settings(max_examples=20, derandomize=True, deadline=None, phases=[Phase.generate])
@given(
    number=st.integers(0, 99),
    gains=st.lists(st.sampled_from([-9.0, 0.0, 0.7, 3.0]), min_size=1, max_size=3),
    plan=st.sampled_from([FIXED, TUNED, PLAN, Plan({"lr": RATES}, {"lr": FIVE_RATES})]),
    protocol=st.sampled_from(["lean", "lean", "exact", "v1"]),
    flags=st.sampled_from([{}, {}, {"timed": True}, {"replicate": True}, {"seeds": 7}, {"margin": "9%"}]),
    most=st.integers(6, 70),
    faults=st.sampled_from([0.0, 0.1, 0.4]),
    interruptions=st.lists(st.integers(0, 12), max_size=2),
    slots=st.integers(1, 5),
)
def test_no_sweep_starts_more_runs_than_it_may(
    number, gains, plan, protocol, flags, most, faults, interruptions, slots
):
    ideas = [Idea(f"idea{n}", gain) for n, gain in enumerate(gains)]
    options = {"protocol": protocol, "max_runs": most, **({} if protocol == "v1" else flags)}
    started = 0
    with tempfile.TemporaryDirectory() as folder:
        for dies_after in (*interruptions, None):
            world = World(number, divergence=faults / 2, curvature=2.0)
            executor = Unreliable(world, ideas, faults=faults, dies_after=dies_after, slots=slots)
            try:
                documents = sweep(executor, Lake(folder), plan, **options).documents
            except KeyboardInterrupt:
                documents = []
            except InputError as refusal:
                assert "too small" in str(refusal)
                documents = []
            started += executor.started
            assert started <= most
            assert {document["bench_report"]["budget"]["runs"] for document in documents} <= {started}


@pytest.mark.parametrize(("plan", "protocol"), [(FIXED, "lean"), (TUNED, "lean"), (TUNED, "exact")])
def test_a_budget_that_is_too_small_is_refused_with_the_least_that_would_do(tmp_path, plan, protocol):
    lake, ideas = Lake(tmp_path), [Idea("good", 30.0)]
    with pytest.raises(InputError, match="too small for any verdict") as refusal:
        run(lake, ideas, plan, protocol=protocol, max_runs=3)
    least = int(re.search(r"--max-runs (\d+)", str(refusal.value))[1])
    with pytest.raises(InputError, match=f"--max-runs {least}"):
        run(lake, ideas, plan, protocol=protocol, max_runs=least - 1)
    assert lake.runs.collect().is_empty() and lake.sweeps.collect().is_empty()
    [document], _ = run(lake, ideas, plan, protocol=protocol, max_runs=least)
    # The exact protocol's claim also needs its cross-check.
    assert document["practical_verdict"] == ("helps" if protocol == "lean" else "inconclusive")
    assert ("tuning_reduced" in codes(document)) == (plan is TUNED)


@pytest.mark.parametrize("plan", [FIXED, TUNED])
def test_a_larger_budget_goes_on_with_the_same_configs_and_looks(tmp_path, plan):
    lake, ideas = Lake(tmp_path), [Idea("slight", 1.0)]
    cut_short = 0
    for number in range(4):
        lake = Lake(tmp_path / str(number))
        [first], started = run(lake, ideas, plan, number, max_runs=12 if plan is TUNED else 7)
        [same], none = run(lake, ideas, plan, number, max_runs=12 if plan is TUNED else 7)
        [later], more = run(lake, ideas, plan, number, max_runs=100)
        assert (decided(same), none) == (decided(first), 0)
        _, looks, config = decided(later)
        assert (looks[: len(decided(first)[1])], config) == decided(first)[1:]
        assert later["bench_report"]["budget"]["runs"] == started + more == lake.runs.collect().height
        assert decided(run(lake, ideas, plan, number)[0][0]) == decided(later)
        assert ("budget_spent" in codes(first)) == (more > 0)
        cut_short += more > 0
    assert cut_short


@pytest.mark.parametrize("protocol", ["lean", "exact"])
def test_a_budget_that_is_not_reached_changes_nothing(tmp_path, protocol):
    ideas = [Idea("good", 2.0), Idea("null"), Idea("bad", -20.0)]
    free, _ = run(Lake(tmp_path / "a"), ideas, TUNED, protocol=protocol)
    limited, _ = run(Lake(tmp_path / "b"), ideas, TUNED, protocol=protocol, max_runs=9999, max_hours=9.0)
    assert list(map(decided, limited)) == list(map(decided, free))


def test_who_is_cut_short_does_not_depend_on_the_order_of_results(tmp_path):
    ideas = [Idea(f"idea{n}", 1.0) for n in range(4)]
    results = [
        run(Lake(tmp_path / str(n)), ideas, max_runs=17, machine={"order": n, "slots": 1 + 2 * n})[0]
        for n in range(3)
    ]
    assert any("budget_spent" in codes(document) for document in results[0])
    assert [list(map(decided, documents)) for documents in results[1:]] == [
        list(map(decided, results[0]))
    ] * 2


def test_the_baselines_runs_in_the_lake_are_free(tmp_path):
    lake = Lake(tmp_path)
    run(lake, [Idea("first", 30.0)])
    [document], started = run(lake, [Idea("second", 30.0)], max_runs=2)
    assert (document["practical_verdict"], started) == ("helps", 2)


@pytest.mark.parametrize(("gpus", "hours"), [(1.0, 140.0), (4.0, 560.0)])
def test_tuning_is_fitted_to_the_hours_once_a_run_has_been_timed(tmp_path, gpus, hours):
    options = {"machine": {"seconds": 36_000.0}, "gpus_per_trial": gpus}
    [document], started = run(Lake(tmp_path), [Idea("good", 30.0)], TUNED, max_hours=hours, **options)
    budget = document["bench_report"]["budget"]
    assert document["practical_verdict"] == "helps" and "tuning_reduced" in codes(document)
    assert budget["hours"] == pytest.approx(10 * gpus * started) and budget["hours"] <= hours


def test_too_few_hours_are_refused_after_one_run(tmp_path):
    lake, ideas, machine = Lake(tmp_path), [Idea("good", 30.0)], {"seconds": 36_000.0}
    with pytest.raises(InputError, match="about 50 device hours beyond the 1 run") as refusal:
        run(lake, ideas, max_hours=25.0, machine=machine)
    assert lake.runs.collect().height == 1
    least = float(re.search(r"--max-hours ([\d.]+\d)", str(refusal.value))[1])
    [document], started = run(lake, ideas, max_hours=least, machine=machine)
    assert (document["practical_verdict"], started) == ("helps", 5)


def test_a_run_is_stopped_when_the_hours_run_out(tmp_path):
    class Endless(Unreliable):
        def wait(self, timeout=None):
            waits = isinstance(self._waiting[0], jobs.Train) and not self._cancelled
            return [] if waits else super().wait()

    executor = Endless(World(0), [Idea("slow")])
    with pytest.raises(InputError, match=r"takes 6 runs and about [\d.]+ device hours beyond the 1 run"):
        sweep(executor, Lake(tmp_path), FIXED, protocol="lean", max_hours=0.3 / 3600)
    assert executor.started == 1


def test_a_dry_run_gives_hours_once_a_run_has_been_timed(tmp_path):
    def plan(idea, **options):
        planned = pairings(World(0), [idea], FIXED)
        return dry_run(planned, Options(protocol="lean", **options), lake, executor.platform())

    lake, executor = Lake(tmp_path), Unreliable(World(0), [])
    assert plan(Idea("first"))["hours"] is None
    run(lake, [Idea("first", 30.0)], machine={"seconds": 7200.0})
    second = plan(Idea("second"))
    assert second["hours"] == {"run": 2.0, "least": 2.0, "most": 2.0 * second["runs"]["most"]}
    assert plan(Idea("second"), max_hours=9.0)["hours"]["most"] == 9.0
