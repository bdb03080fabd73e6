"""The driver with a real lake and the real analysis, on made-up scores."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import polars as pl
import pytest

import raybench as rb
from benchmarks.simulation import PLAN, RATES, Idea, SimulatedExecutor, World, pairings, sweep
from raybench import jobs
from raybench.engine import session
from raybench.engine.dry_run import dry_run
from raybench.engine.queue import JobQueue, PackSize
from raybench.engine.replication import reserve
from raybench.engine.session import SweepRequest, run_sweep
from raybench.inputs.options import Options
from raybench.lake.storage import LocalStorage
from raybench.plugins.space import Grid
from raybench.protocol.design import Design
from raybench.report import progress

IDEAS = [Idea("null"), Idea("small", 0.5), Idea("large", 2.0), Idea("harmful", -1.5), Idea("other")]


def figures(completed):
    """All of each document but what tells one sweep from another."""
    for document in completed.documents:
        document["bench_report"].pop("sweep_id")
        document["bench_report"]["comparison"].pop("earlier_tests")
    return completed.documents


def verdicts(completed):
    return {document["idea"]: document["practical_verdict"] for document in completed.documents}


@pytest.fixture
def lake(tmp_path):
    return rb.Lake(tmp_path / "lake")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return figures(sweep(SimulatedExecutor(World(0), IDEAS), rb.Lake(tmp_path_factory.mktemp("lake"))))


@pytest.mark.parametrize(("slots", "order"), [(1, 1), (2, 2), (40, 3)])
def test_no_figure_depends_on_the_slots_or_the_order_of_finishing(undisturbed, lake, slots, order):
    executor = SimulatedExecutor(World(0), IDEAS, slots, order)
    assert figures(sweep(executor, lake)) == undisturbed
    assert len(set(executor.trained)) == len(executor.trained)


def test_a_sweep_is_heard_from_while_it_writes_its_verdicts(lake, monkeypatch):
    sweep(SimulatedExecutor(World(0), IDEAS), lake)
    monkeypatch.setattr(session, "HEARTBEAT_SECONDS", 0)
    cached = sweep(SimulatedExecutor(World(0), IDEAS), lake)
    states = lake.progress.filter(sweep_id=cached.sweep_id).sort("written_at").collect()["state"]
    assert states.to_list() == ["running"] * len(IDEAS) + ["finished"]


def test_piped_progress_does_not_repeat_itself(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LINE_SECONDS", -1)
    with progress.watching(quiet=False) as show:
        for trained, left in ((0, None), (0, None), (32, 150)):
            show(progress.Status(trained, 0, 100, 0, 2, left))
    assert capsys.readouterr().err.splitlines() == [
        "0 of 2 decided, 0 runs trained",
        "0 of 2 decided, 32 runs trained, about 2 min left",
    ]


class Interrupted(SimulatedExecutor):
    def wait(self, timeout):
        if len(self.trained) > 60:
            raise KeyboardInterrupt
        return super().wait(timeout)


def test_an_interrupted_sweep_resumes_to_the_same_report_and_retrains_nothing(undisturbed, tmp_path):
    trained = []
    for order in range(50):
        executor = Interrupted(World(0), IDEAS, order=order)
        try:
            completed = sweep(executor, rb.Lake(tmp_path))
            break
        except KeyboardInterrupt:
            states = rb.Lake(tmp_path).progress.sort("written_at").collect()["state"]
            assert states[-1] == "interrupted"
        finally:
            trained += executor.trained
    assert order > 3
    assert figures(completed) == undisturbed
    assert len(trained) == len(set(trained)) == pl.read_parquet(tmp_path / "runs").height


def test_a_lake_that_holds_more_than_is_needed_changes_nothing(undisturbed, lake):
    wider = replace(PLAN, idea={**PLAN.idea, "knob": Grid("abcdefg")})
    sweep(SimulatedExecutor(World(0), IDEAS), lake, wider, seeds=64)
    again = figures(sweep(SimulatedExecutor(World(0), IDEAS), lake))
    for new, old in zip(again, undisturbed, strict=True):
        assert new["bench_report"] == old["bench_report"]


def test_another_idea_changes_no_config_and_no_value(tmp_path):
    def report(folder, greedy):
        executor = SimulatedExecutor(World(0), IDEAS[:2])
        planned = pairings(executor.world, IDEAS[:1])
        if greedy:
            space = {"lr": Grid([0.002, 0.02, 0.04]), "knob": Grid(range(20))}
            planned += pairings(executor.world, IDEAS[1:2], replace(PLAN, idea=space))
        order = SweepRequest(planned, Options(seeds=16), "")
        document = run_sweep(order, rb.Lake(tmp_path / folder), executor, print).documents[0]
        return {role: document["bench_report"][role] for role in ("baseline", "idea")}

    assert report("alone", greedy=False) == report("together", greedy=True)


class Troubled(SimulatedExecutor):
    def __init__(self, trouble, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.trouble = trouble
        self.troubles = []

    def perform(self, job):
        """A pack gives its runs up to the first in trouble. `trouble` is asked of each alone."""
        if not isinstance(job, jobs.Train):
            return ([], result) if (result := self.trouble(job)) else super().perform(job)
        for position, spec in enumerate(job.runs):
            if result := self.trouble(replace(job, runs=(spec,))):
                self.troubles.append((spec.run_id, len(job.runs)))
                runs, _ = super().perform(replace(job, runs=job.runs[:position]))
                return runs, replace(result, run_id=spec.run_id) if isinstance(
                    result, jobs.Failure
                ) else result
        return super().perform(job)


BOOM = jobs.Failure("error", "ValueError: boom", "Traceback: boom")


def test_an_idea_that_fails_late_is_not_judged_and_is_tried_again_next_time(undisturbed, lake):
    def trouble(job):
        late = isinstance(job, jobs.Train) and job.phase == "confirm" and job.runs[-1].seed > 8
        return BOOM if late and job.arm.name == "other" else None

    completed = sweep(Troubled(trouble, World(0), IDEAS), lake)
    failure = completed.documents[-1]["failure"]
    assert failure["detail"] == "Traceback: boom"
    assert re.fullmatch(
        r'ValueError: boom \(config \{"knob":"[abc]","lr":0.01\}, seed \d+\)', failure["message"]
    )
    assert verdicts(completed)["large"] == "helps"
    assert lake.failures.collect().select("arm", "stage").unique().rows() == [("other", "confirm")]
    again = figures(sweep(SimulatedExecutor(World(0), IDEAS), lake))
    assert [new["bench_report"] for new in again] == [old["bench_report"] for old in undisturbed]


def failing(arm, **knobs):
    def trouble(job):
        if isinstance(job, jobs.Train) and job.arm.name == arm:
            return BOOM if knobs.items() <= job.runs[0].config.items() else None
        return None

    return trouble


def errors(document, role):
    return [
        (tried["cfg"], tried["mean"]) for tried in document["bench_report"][role]["sweep"] if tried["error"]
    ]


@pytest.mark.parametrize(("slots", "order"), [(1, 1), (3, 2), (40, 3)])
def test_a_config_that_raises_is_tried_again_alone_and_then_only_loses_the_tuning(lake, slots, order):
    executor = Troubled(failing("large", knob="b", lr=0.01), World(0), IDEAS, slots, order)
    document = sweep(executor, lake).documents[2]
    assert document["practical_verdict"] == "helps"
    assert errors(document, "idea") == [({"knob": "b", "lr": 0.01}, None)]
    assert document["bench_report"]["idea"]["best_cfg"]["knob"] != "b"
    assert "configs_lost" not in str(document["findings"])
    [given_up, *_] = lake.failures.collect()["run_ids"].explode()
    assert [size for run_id, size in executor.troubles if run_id == given_up][-2:][1] == 1
    assert len(set(executor.trained)) == len(executor.trained)


def test_a_run_that_fails_once_changes_nothing(undisturbed, lake):
    def trouble(job):
        return (
            BOOM
            if isinstance(job, jobs.Train) and job.runs[0].seed % 7 == 1 and not job.after_failure
            else None
        )

    assert figures(sweep(Troubled(trouble, World(0), IDEAS), lake)) == undisturbed


def test_a_rate_that_raybench_added_to_the_baseline_voids_no_idea_and_a_win_says_so(lake):
    executor = Troubled(failing("baseline", lr=0.0123), World(0), IDEAS, slots=1)
    planned = pairings(executor.world, IDEAS[2:3], replace(PLAN, idea={"lr": Grid([0.0123])}))
    [document] = run_sweep(SweepRequest(planned, Options(), ""), lake, executor, print).documents
    assert errors(document, "baseline") == [({"lr": 0.0123}, None)]
    assert document["practical_verdict"] == "helps"
    assert "configs_lost" in [finding["code"] for finding in document["findings"]]


@pytest.mark.parametrize("arm", ["small", "baseline"])
def test_an_arm_that_fails_everywhere_is_not_judged(lake, arm):
    documents = sweep(Troubled(failing(arm), World(0), IDEAS[:2]), lake).documents
    assert [document["system_judged"] for document in documents] == [arm == "small", False]
    blamed = "In baseline on simulated: " * (arm == "baseline")
    assert documents[1]["failure"]["message"].startswith(f"{blamed}ValueError: boom (config {{")


def test_runs_of_unknown_length_go_one_at_a_time_until_one_is_timed(lake):
    def untimed(job):
        sizes.extend([len(job.runs)] if isinstance(job, jobs.Train) else [])
        return ([], jobs.Checked("ok")) if isinstance(job, jobs.Check) else perform(job)

    executor, sizes = SimulatedExecutor(World(0), IDEAS[:1], slots=1), []
    perform, executor.perform = executor.perform, untimed
    sweep(executor, lake)
    assert sizes[0] == 1 < max(sizes)


@pytest.mark.parametrize("arm", ["small", "baseline"])
@pytest.mark.parametrize("phase", ["tune", "confirm"])
def test_when_lanes_are_withdrawn_both_arms_start_again_on_the_reference_loop(undisturbed, lake, arm, phase):
    def trouble(job):
        late = isinstance(job, jobs.Train) and job.phase == phase and job.runs[-1].seed > 8
        return (
            jobs.LanesRefused("line 7")
            if late and job.arm.name == arm and job.kernel != "reference"
            else None
        )

    completed = sweep(Troubled(trouble, World(0), IDEAS), lake)
    for new, old in zip(completed.documents, undisturbed, strict=True):
        kernels = {new["bench_report"][role]["kernel"] for role in ("baseline", "idea")}
        assert kernels == {"reference" if arm in ("baseline", new["idea"]) else "simulated"}
        assert (
            new["bench_report"]["comparison"]["p_adjusted"] == old["bench_report"]["comparison"]["p_adjusted"]
        )
    executor = Troubled(trouble, World(0), IDEAS)
    sweep(executor, lake)
    assert executor.trained == []


def test_a_failed_self_check_stops_the_idea_before_any_training(lake):
    def trouble(job):
        failing = isinstance(job, jobs.Check) and job.arm.name == "large"
        return jobs.Checked("self_check_failed", "Traceback\nAssertionError: 1 != 2\n") if failing else None

    document = sweep(Troubled(trouble, World(0), IDEAS), lake).documents[2]
    assert [finding["code"] for finding in document["findings"]] == ["self_check_failed"]
    assert "1 != 2" in document["summary"]
    assert "large" not in lake.runs.collect()["arm"]


def test_replications_take_unused_seeds_and_resume_on_them(lake):
    def seeds(ideas, **options):
        executor = SimulatedExecutor(World(0), ideas)
        reports = [document["bench_report"] for document in sweep(executor, lake, **options).documents]
        return [(r["comparison"]["replication"], r["seeds"][0]) for r in reports], len(executor.trained)

    assert seeds(IDEAS[1:3])[0] == [(None, 0), (None, 0)]
    assert seeds(IDEAS[1:3], replicate=True)[0] == [(1, 2_000_000), (2, 2_010_000)]
    assert seeds(IDEAS[2:3], replicate=True) == ([(2, 2_010_000)], 0)
    assert seeds(IDEAS[2:4], replicate=True)[0] == [(2, 2_010_000), (3, 2_020_000)]
    # Asking another question of the same seeds would be a second try for the price of one.
    assert seeds(IDEAS[2:3], replicate=True, seeds=20)[0] == [(4, 2_030_000)]


def test_a_replication_tunes_on_seeds_of_its_own(lake):
    [document] = sweep(SimulatedExecutor(World(0), IDEAS[2:3]), lake, replicate=True).documents
    tuned_on = lake.runs.filter(phase="tune").collect()["seed"]
    assert document["bench_report"]["tuning_seeds"] == sorted(set(tuned_on))[:4]
    assert tuned_on.min() == 1_000_000_000


def test_a_broken_idea_spends_none_of_the_lakes_budget(lake):
    def trouble(job):
        return BOOM if isinstance(job, jobs.Check) and job.arm.name == "null" else None

    documents = sweep(Troubled(trouble, World(0), IDEAS[:2]), lake, replicate=True).documents
    assert [document["bench_report"]["comparison"]["replication"] for document in documents] == [None, 1]


def test_drivers_that_reserve_at_once_never_share_a_number(tmp_path):
    def one_driver(number):
        planned = pairings(World(0), [Idea(f"idea{number}{letter}") for letter in "ab"])
        return reserve(rb.Lake(tmp_path), f"sweep{number}", planned, Design(replicate=True))

    with ThreadPoolExecutor(6) as pool:
        numbers = list(pool.map(one_driver, range(6)))
    assert len({number for pair in numbers for number in pair}) == 12
    assert list(map(one_driver, range(6))) == numbers


def test_drivers_whose_listings_lag_on_nfs_never_share_a_number(tmp_path, monkeypatch):
    entries, numbers = LocalStorage.entries, []
    monkeypatch.setattr(LocalStorage, "_on_a_network", True)
    for name in ("one", "two", "three"):
        monkeypatch.setattr(
            LocalStorage,
            "entries",
            lambda *args, own=f"/{name}.": [e for e in entries(*args) if own in e.path],
        )
        planned = pairings(World(0), [Idea(f"{name}_{letter}") for letter in "ab"])
        numbers += reserve(rb.Lake(tmp_path), name, planned, Design(replicate=True))
    assert numbers == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "options", [{}, {"seeds": 8}, {"protocol": "v1"}, {"budget": 5}, {"replicate": True}]
)
def test_a_dry_run_brackets_the_runs_and_writes_nothing(tmp_path, options):
    def dry():
        executor = SimulatedExecutor(World(0), IDEAS)
        planned = pairings(executor.world, IDEAS)
        return dry_run(planned, Options(**options), rb.Lake(tmp_path / "lake"), executor.platform())["runs"]

    before = dry()
    assert list(tmp_path.iterdir()) == []
    executor = SimulatedExecutor(World(0), IDEAS)
    sweep(executor, rb.Lake(tmp_path / "lake"), **options)
    assert before["cached"] == 0 < before["least"] <= len(executor.trained) <= before["most"]
    assert dry() == {"cached": len(executor.trained), "least": 0, "most": 0}


def test_a_wider_grid_trains_only_its_new_cells(lake):
    sweep(SimulatedExecutor(World(0), IDEAS[:1]), lake, seeds=8)
    executor = SimulatedExecutor(World(0), IDEAS[:1])
    sweep(executor, lake, replace(PLAN, idea={"lr": RATES, "knob": Grid("abcd")}), seeds=8)
    new = lake.runs.filter(pl.col("run_id").is_in(executor.trained), arm="null").collect()
    assert set(new["hp_knob"]) == {"d"}


def test_runs_that_can_share_a_recording_share_a_pack():
    [pairing] = pairings(World(0), IDEAS[:1])
    queue = JobQueue(lambda job, spec: True)
    runs = [
        jobs.RunSpec("", {"n": n, "lr": lr}, seed) for seed in range(4) for n in range(6) for lr in (0.1, 0.2)
    ]
    job = jobs.Train(pairing.track, "cpu", pairing.idea, "lanes", "tune", False, ())
    queue.add_runs(0, "key", job, lambda: PackSize(8, 16), runs)
    assert [{spec.config["n"] for spec in queue.take(1).runs} for _ in range(3)] == [{0, 1}, {2, 3}, {4, 5}]


@pytest.mark.parametrize(("other_jobs", "size"), [(0, 8), (1, 16)])
def test_a_pack_is_split_only_for_slots_that_have_nothing_else_to_do(other_jobs, size):
    [pairing] = pairings(World(0), IDEAS[:1])
    queue = JobQueue(lambda job, spec: True)
    job = jobs.Train(pairing.track, "cpu", pairing.idea, "lanes", "tune", False, ())
    queue.add_runs(0, "key", job, lambda: PackSize(8, 32), [jobs.RunSpec("", {}, n) for n in range(16)])
    for _ in range(other_jobs):
        queue.add_job(1, jobs.Yardsticks(pairing.track, "cpu", (0,)))
    assert len(queue.take(2).runs) == size
