"""`--max-runs` and `--max-hours`, through the real driver and lake, with only the training made up."""

import re
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemas import conforming

from benchmarks.simulation import PLAN, RATES, Idea, SimulatedExecutor, World, pairings, sweep
from raybench import jobs
from raybench.engine import budget
from raybench.engine.dry_run import dry_run
from raybench.engine.session import SweepRequest, run_sweep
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
            ends = [*failures, jobs.Cancelled(), *[jobs.LanesRefused("no")] * (job.kernel != jobs.REFERENCE)]
            return [], ends[self.dice.integers(len(ends))]
        runs, result = super().perform(job)
        return [replace(run, seconds=self.seconds) for run in runs], result


class Slow(Unreliable):
    """Trains one run at a time, on a clock of its own. A track's runs may have their own length."""

    now = 0.0

    def __init__(self, world, ideas, *, seconds, on_track=None, earlier=0.0):
        super().__init__(world, ideas, slots=1)
        self.usual, self.on_track, self.earlier = seconds, on_track or {}, earlier

    def perform(self, job):
        seconds = self.on_track.get(job.track.name, self.usual)
        self.seconds = seconds + self.earlier
        Slow.now += seconds * len(getattr(job, "runs", ()))
        return super().perform(job)


@pytest.fixture
def slow(monkeypatch):
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: Slow.now))
    return lambda seconds, **more: {"kind": Slow, "seconds": seconds, **more}


def run(lake, ideas, plan=FIXED, number=0, machine=None, **options):
    machine = dict(machine or {})
    executor = machine.pop("kind", Unreliable)(World(number, curvature=2.0), ideas, **machine)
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
def test_tuning_is_fitted_to_the_hours_once_a_run_has_been_timed(tmp_path, slow, gpus, hours):
    options = {"machine": slow(36_000.0), "gpus_per_trial": gpus}
    [document], started = run(Lake(tmp_path), [Idea("good", 30.0)], TUNED, max_hours=hours, **options)
    spent = document["bench_report"]["budget"]
    assert document["practical_verdict"] == "helps" and "tuning_reduced" in codes(document)
    assert spent["hours"] == pytest.approx(10 * gpus * started) and spent["hours"] <= hours


def test_too_few_hours_are_refused_after_one_run(tmp_path, slow):
    lake, ideas, machine = Lake(tmp_path), [Idea("good", 30.0)], slow(36_000.0)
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


def test_a_resumed_run_is_not_charged_again_for_its_earlier_attempts(tmp_path, slow):
    machine = slow(3600.0, earlier=7200.0)
    [document], started = run(Lake(tmp_path), [Idea("good", 30.0)], max_runs=99, machine=machine)
    assert document["bench_report"]["budget"]["hours"] == pytest.approx(started)


def test_a_track_that_has_not_been_timed_is_not_taken_to_be_free(tmp_path, slow):
    world, ideas = World(0, curvature=2.0), [Idea("good", 30.0)]
    [quick] = pairings(world, ideas, TUNED)
    dear = replace(quick, track=replace(quick.track, name="dear", training_hash="dear"))
    executor = Slow(world, ideas, seconds=36.0, on_track={"dear": 36_000.0})
    request = SweepRequest([quick, dear], Options(protocol="lean", max_hours=140.0), "simulated")
    documents = run_sweep(request, Lake(tmp_path), executor, lambda news: None).documents
    assert [document["practical_verdict"] for document in conforming(documents)] == ["helps", "helps"]
    assert documents[0]["bench_report"]["budget"]["hours"] <= 140


def test_a_replication_is_never_tuned_less(tmp_path):
    with pytest.raises(InputError, match="too small for any verdict") as refusal:
        run(Lake(tmp_path), [Idea("good", 30.0)], TUNED, replicate=True, max_runs=3)
    least = int(re.search(r"--max-runs (\d+)", str(refusal.value))[1])
    [document], _ = run(Lake(tmp_path), [Idea("good", 30.0)], TUNED, replicate=True, max_runs=least)
    assert "tuning_reduced" not in codes(document)


def test_a_run_that_keeps_losing_its_worker_does_not_use_up_the_budget(tmp_path):
    class Losing(Unreliable):
        def perform(self, job):
            is_lost = isinstance(job, jobs.Train) and job.arm.name == "greedy"
            return ([], jobs.Cancelled()) if is_lost else super().perform(job)

    executor = Losing(World(0), [Idea("greedy"), Idea("good", 30.0)])
    greedy, good = sweep(executor, Lake(tmp_path), FIXED, protocol="lean", max_runs=30).documents
    assert (greedy["practical_verdict"], good["practical_verdict"]) == ("not judged", "helps")
    assert "lost its worker 3 times" in str(greedy) and executor.started == 6 + 3


def test_arms_that_train_in_turn_buy_whole_looks(tmp_path):
    lake, ideas = Lake(tmp_path), [Idea("a", 30.0), Idea("b", 30.0)]
    options = Options(protocol="lean", timed=True)
    planned = dry_run(pairings(World(0), ideas, FIXED), options, lake, Unreliable(World(0), []).platform())
    assert planned["runs"]["least"] == 8
    for most in range(10, 14):
        documents, started = run(
            Lake(tmp_path / str(most)), [Idea("a", 1.0), Idea("b", 1.0)], timed=True, max_runs=most
        )
        assert started == sum(2 * d["bench_report"]["comparison"]["looks"][-1]["n_seeds"] for d in documents)


@pytest.mark.parametrize("more", [{"speedup": True}, {"across": "width=1,2,4"}, {"ablate": True}])
def test_timed_is_refused_with_what_does_not_train_in_turn(more):
    with pytest.raises(InputError, match="does not work with --timed"):
        Options(timed=True, **more).check()
