"""The embedded Ray, through the interface that the driver uses."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product

import psutil
import pytest
from execution.kit import Pack, collect, finish, is_alive, logged, perform, scores
from testbed import TESTS, kill_all, wait_until

from raybench.errors import InputError, RaybenchError
from raybench.execution.ray.dispatcher import LOSSES_FORGIVEN
from raybench.execution.ray.executor import RayExecutor, Settings
from raybench.jobs import Cancelled, RunResult

PHASES = ("tune", "confirm")
TITLES = {"tune": "ray::TuningTrial", "confirm": "ray::PoolWorker"}


@pytest.fixture(scope="module", params=["quick", "stock"])
def executor(server, request):
    with RayExecutor(Settings(workers=2, timeout=60), lambda: server) as executor:
        with pytest.MonkeyPatch.context() as patch:
            if request.param == "stock":
                patch.setenv("RAYBENCH_STOCK_RAY", "1")
            executor.prepare()
        yield executor


def ray_driver_of(executor):
    return psutil.Process(executor._link._group._process.pid)


def named(executor, title):
    found = []
    for process in ray_driver_of(executor).children(recursive=True):
        with suppress(psutil.Error):
            found += [process] if "".join(process.cmdline()).startswith(title) else []
    return found


def actors_of(executor):
    return [process for title in TITLES.values() for process in named(executor, title)]


def test_tuning_runs_as_trials_and_the_rest_on_the_pool_with_the_same_numbers(executor, server, kit):
    jobs = [kit.job(phase=phase, seeds=[seed]) for seed in range(10) for phase in PHASES]
    finished = finish(executor, jobs)
    trials, actors = ({each.worker for each in finished if each.job.phase == phase} for phase in PHASES)
    assert len(trials) == 10
    assert all(trial.startswith("tune:") for trial in trials)
    assert len(actors) <= 2
    assert all(actor.startswith("pool:") for actor in actors)
    assert [scores(each.result) for each in finished] == [scores(perform(server, job)) for job in jobs]
    wait_until(
        lambda: len(named(executor, "ray::TuningTrial")) == len(named(executor, "ray::PoolWorker")) == 2
    )


def test_both_phases_share_the_slots_in_order_and_start_no_process(executor, kit, tmp_path):
    finish(executor, kit.meeting(tmp_path / "warm", ["tune"] * 2))
    actors = actors_of(executor)
    pairs = list(product(PHASES, repeat=2)) * 2
    jobs = [job for number, pair in enumerate(pairs) for job in kit.meeting(tmp_path / str(number), pair)]
    spans = [(logged(each.result, "began"), logged(each.result, "ended")) for each in finish(executor, jobs)]
    assert max(sum(began <= moment < ended for began, ended in spans) for moment, _ in spans) == 2
    assert [i // 2 for i in sorted(range(16), key=spans.__getitem__)] == [i // 2 for i in range(16)]
    assert set(actors_of(executor)) == set(actors)


@pytest.mark.parametrize("phase", PHASES)
def test_a_crash_is_a_failure_and_the_slot_goes_on(executor, kit, phase):
    crashed, fine = finish(executor, [kit.job("segfaults", phase), kit.job(phase=phase)])
    assert crashed.result.kind == "crash"
    assert isinstance(fine.result, Pack)


@pytest.mark.parametrize("victim", PHASES)
def test_killed_workers_lose_no_job(executor, kit, tmp_path, victim):
    """They are at work in their own phase, and idle in the other."""
    for phase in PHASES:
        # A worker that died while idle is replaced only once it is needed.
        finish(executor, kit.meeting(tmp_path / f"before-{phase}", [victim] * 2))
        room = tmp_path / phase
        jobs = kit.meeting(room, [phase] * 2, party=3) + [kit.job(phase=each) for each in PHASES * 3]
        for job in jobs:
            executor.submit(job)
        wait_until(lambda room=room: len(list(room.iterdir())) == 2)
        kill_all(wait_until(lambda: named(executor, TITLES[victim])))
        (room / "the test").touch()
        assert all(isinstance(each.result, Pack) for each in collect(executor, jobs))
        assert executor.wait(0.1) == []


def test_a_job_is_not_blamed_for_workers_that_died_while_idle(server, kit):
    count = LOSSES_FORGIVEN + 2
    with RayExecutor(Settings(workers=count), lambda: server) as executor:

        def has_all(phase):
            finish(executor, [kit.job(phase=phase) for _ in range(2 * count)])
            return len(named(executor, TITLES[phase])) >= count

        for phase in PHASES:
            wait_until(partial(has_all, phase))
            kill_all(named(executor, TITLES[phase]))
            [alone] = finish(executor, [kit.job(phase=phase)])
            assert isinstance(alone.result, Pack), alone.result


def test_cancel_stops_queued_and_running_jobs_and_no_others(executor, kit, tmp_path):
    running, queued = kit.meeting(tmp_path, PHASES, party=3), [kit.job(phase=p) for p in PHASES * 3]
    for job in running:
        executor.submit(job)
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    for job in queued:
        executor.submit(job)
    executor.cancel(lambda job: job is not queued[-1])
    *cancelled, kept = collect(executor, [*running, *queued])
    assert [each.result for each in cancelled] == [Cancelled()] * 7
    assert isinstance(kept.result, Pack)
    assert executor.wait(0.1) == []


def test_a_lost_worker_repeats_no_run_that_had_ended(executor, kit, tmp_path):
    job = kit.job("meets", "tune", [0, 1], room=str(tmp_path), party=1, pause=1.1)
    job = replace(job, runs=(job.runs[0], replace(job.runs[1], config={**job.runs[1].config, "party": 3})))
    executor.submit(job)
    wait_until(lambda: any(isinstance(e, RunResult) for update in executor.wait(1) for e in update.events))
    kill_all(named(executor, TITLES["tune"]) + named(executor, "ray::Mailbox"))
    (tmp_path / "the test").touch()
    assert [run.run_id for run in collect(executor, [job])[0].result.runs] == ["meets/1"]


def test_a_run_that_a_budget_counts_is_not_started_again_unseen(executor, kit, tmp_path):
    job = replace(kit.job("meets", "tune", [0, 1], room=str(tmp_path), party=1, pause=1.1), counted=True)
    job = replace(job, runs=(job.runs[0], replace(job.runs[1], config={**job.runs[1].config, "party": 3})))
    executor.submit(job)
    wait_until(lambda: any(isinstance(e, RunResult) for update in executor.wait(1) for e in update.events))
    kill_all(named(executor, TITLES["tune"]) + named(executor, "ray::Mailbox"))
    assert isinstance(collect(executor, [job])[0].result, Cancelled)


def test_ctrl_c_comes_out_of_wait(executor, kit, tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    [job] = kit.meeting(tmp_path, ["tune"], party=2)
    executor.submit(job)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        executor.wait(60)
    (tmp_path / "the test").touch()
    collect(executor, [job])


def test_ray_listens_on_loopback_alone(executor, kit):
    finish(executor, [kit.job(phase=phase) for phase in PHASES])
    addresses = set()
    for process in (ray_driver_of(executor), *ray_driver_of(executor).children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            # psutil before 6.0 has only the older name.
            connections = getattr(process, "net_connections", None) or process.connections
            addresses |= {line.laddr.ip for line in connections()}
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@pytest.mark.parametrize(
    ("gpus", "settings"), [(2, {}), (4, {}), (4, {"workers": 4, "gpus_per_trial": 0.25})]
)
def test_trials_are_spread_over_the_gpus_and_each_sees_only_its_own(
    server, kit, monkeypatch, tmp_path, gpus, settings
):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", f'{{"GPU": {gpus}}}')
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with RayExecutor(Settings(**settings), lambda: server) as executor:
        for phase in PHASES:
            together = finish(executor, kit.meeting(tmp_path / phase, [phase] * gpus))
            in_turn = [finish(executor, kit.meeting(tmp_path / "alone", [phase]))[0] for _ in range(gpus)]
            for finished in (together, in_turn):
                assert sorted(each.gpus for each in finished) == [(str(gpu),) for gpu in range(gpus)]
                assert all(logged(each.result, "gpus") == 2 ** int(each.gpus[0]) for each in finished)
        assert executor.slots == gpus


def test_more_gpus_than_there_are_is_refused(server, kit):
    with (
        RayExecutor(Settings(gpus_per_trial=64), lambda: server) as executor,
        pytest.raises(InputError, match="64"),
    ):
        finish(executor, [kit.job()])


def test_a_kept_ray_is_reused_and_a_lost_one_gives_its_results_and_then_an_error(server, kit):
    settings = Settings(workers=1, keep_ray=True)
    with RayExecutor(settings, lambda: server) as executor:
        [first] = finish(executor, [kit.job()])
    with RayExecutor(settings, lambda: server) as executor:
        [second] = finish(executor, [kit.job()])
        assert first.worker == second.worker
        family = ray_driver_of(executor).children(recursive=True)
        executor.submit(done_in_time := kit.job())
        wait_until(lambda: executor._link.outputs)
        ray_driver_of(executor).kill()
        wait_until(lambda: executor._link.error)
        collect(executor, [done_in_time])
        with pytest.raises(RaybenchError, match="same command again"):
            finish(executor, [kit.job()])
    wait_until(lambda: not any(map(is_alive, family)), 30)


DRIVER = f"""
import sys; sys.path.append({str(TESTS)!r})
from execution.kit import Kit, ForkServer, finish
from raybench.execution.ray.executor import RayExecutor, Settings
with ForkServer() as server, RayExecutor(Settings(workers=2), lambda: server) as executor:
    assert (executor.platform().device, executor.slots) in (("cpu", 2), ("cuda", 2)) and not executor._link
    executor.prepare()
    print(server.folder, executor._link._group.folder, flush=True)
    kit = Kit(server)
    executor.submit(kit.job("hangs", "tune"))
    finish(executor, [kit.job()])
    assert not {{"torch", "ray"}} & set(sys.modules)
    print("busy", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("end", ["returns", "killed at work", "killed while starting"])
def test_nothing_outlives_the_driver(end):
    with subprocess.Popen([sys.executable, "-c", DRIVER], stdin=-1, stdout=-1, text=True) as driver:
        folders = driver.stdout.readline().split()
        if end != "killed while starting":
            assert driver.stdout.readline() == "busy\n"
        family = psutil.Process(driver.pid).children(recursive=True)
        assert len(family) >= 2
        assert [os.path.isdir(folder) for folder in folders] == [True, True]
        if end != "returns":
            driver.kill()
    wait_until(lambda: not any(map(is_alive, family)) and not any(map(os.path.exists, folders)), 30)


@pytest.mark.parametrize(
    "settings",
    [
        {"workers": 0},
        {"timeout": 0},
        {"timeout": float("nan")},
        {"gpus_per_trial": -1},
        {"gpus_per_trial": 1.5},
        {"gpus_per_trial": float("nan")},
        {"gpus_per_trial": float("inf")},
        {"address": "head"},
        {"address": "head:port"},
        {"address": "ray://head:10001"},
        {"address": "http://me:secret@head:8265"},
    ],
)
def test_impossible_settings_are_input_errors(settings):
    with pytest.raises(InputError) as error:
        Settings(**settings)
    assert "secret" not in str(error.value)
