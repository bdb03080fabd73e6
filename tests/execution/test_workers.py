"""The embedded Ray, through the interface that the driver uses."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from itertools import product

import psutil
import pytest
from execution.kit import collect, finish, logged, scores
from testbed import TESTS, kill_all, wait_until

from raybench.errors import InputError, RaybenchError
from raybench.execution.dispatcher import LOSSES_FORGIVEN
from raybench.execution.workers import Settings, Workers
from raybench.jobs import Trained

PHASES = ("tune", "confirm")
TITLES = {"tune": "ray::PackTrial", "confirm": "ray::PoolWorker"}


@pytest.fixture(scope="module")
def workers(nursery):
    with Workers(Settings(workers=2, timeout=30), lambda: nursery) as workers:
        yield workers


def conductor_of(workers):
    return psutil.Process(workers._link._tether._process.pid)


def named(workers, title):
    found = []
    for process in conductor_of(workers).children(recursive=True):
        with suppress(psutil.Error):
            found += [process] if "".join(process.cmdline()).startswith(title) else []
    return found


def test_tuning_runs_as_trials_and_the_rest_on_the_pool_with_the_same_numbers(workers, nursery, kit):
    jobs = [kit.job(phase=phase, seeds=[seed]) for seed in range(10) for phase in PHASES]
    finished = finish(workers, jobs)
    trials, actors = ({each.worker for each in finished if each.job.phase == phase} for phase in PHASES)
    assert len(trials) == 10
    assert all(trial.startswith("tune:") for trial in trials)
    assert len(actors) <= 2
    assert all(actor.startswith("pool:") for actor in actors)
    assert [scores(each.result) for each in finished] == [scores(nursery.perform(job)) for job in jobs]
    wait_until(lambda: len(named(workers, "ray::PackTrial")) == len(named(workers, "ray::PoolWorker")) == 2)


def test_both_phases_share_the_slots_in_order_and_start_no_process(workers, kit, tmp_path):
    finish(workers, kit.meeting(tmp_path / "warm", ["tune"] * 2))
    actors = named(workers, "ray::P")
    pairs = list(product(PHASES, repeat=2)) * 2
    jobs = [job for number, pair in enumerate(pairs) for job in kit.meeting(tmp_path / str(number), pair)]
    spans = [(logged(each.result, "began"), logged(each.result, "ended")) for each in finish(workers, jobs)]
    assert max(sum(began <= moment < ended for began, ended in spans) for moment, _ in spans) == 2
    assert [i // 2 for i in sorted(range(16), key=spans.__getitem__)] == [i // 2 for i in range(16)]
    assert set(named(workers, "ray::P")) == set(actors)


@pytest.mark.parametrize("phase", PHASES)
def test_a_crash_is_a_failure_and_the_slot_goes_on(workers, kit, phase):
    crashed, fine = finish(workers, [kit.job("segfaults", phase), kit.job(phase=phase)])
    assert crashed.result.kind == "crash"
    assert isinstance(fine.result, Trained)


@pytest.mark.parametrize("victim", PHASES)
def test_killed_workers_lose_no_job(workers, kit, tmp_path, victim):
    """They are at work in their own phase, and idle in the other."""
    for phase in PHASES:
        # A worker that died while idle is replaced only once it is needed.
        finish(workers, kit.meeting(tmp_path / f"before-{phase}", [victim] * 2))
        room = tmp_path / phase
        jobs = kit.meeting(room, [phase] * 2, party=3) + [kit.job(phase=each) for each in PHASES * 3]
        for job in jobs:
            workers.submit(job)
        wait_until(lambda room=room: len(list(room.iterdir())) == 2)
        kill_all(wait_until(lambda: named(workers, TITLES[victim])))
        (room / "the test").touch()
        assert all(isinstance(each.result, Trained) for each in collect(workers, jobs))
        assert workers.wait(0.1) == []


def test_a_job_is_not_blamed_for_workers_that_died_while_idle(nursery, kit):
    count = LOSSES_FORGIVEN + 2
    with Workers(Settings(workers=count), lambda: nursery) as workers:

        def has_all(phase):
            finish(workers, [kit.job(phase=phase) for _ in range(2 * count)])
            return len(named(workers, TITLES[phase])) >= count

        for phase in PHASES:
            wait_until(partial(has_all, phase))
            kill_all(named(workers, TITLES[phase]))
            [alone] = finish(workers, [kit.job(phase=phase)])
            assert isinstance(alone.result, Trained), alone.result


def test_cancel_drops_only_queued_jobs(workers, kit, tmp_path):
    running, queued = kit.meeting(tmp_path, ["confirm"] * 2, party=3), [kit.job(phase=p) for p in PHASES * 3]
    for job in running:
        workers.submit(job)
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    for job in queued:
        workers.submit(job)
    dropped = workers.cancel(lambda job: job is not queued[-1])
    assert list(map(id, dropped)) == list(map(id, queued[:-1]))
    (tmp_path / "the test").touch()
    collect(workers, [*running, queued[-1]])
    assert workers.wait(0.1) == []


def test_ctrl_c_comes_out_of_wait(workers, kit, tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    [job] = kit.meeting(tmp_path, ["tune"], party=2)
    workers.submit(job)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        workers.wait(60)
    (tmp_path / "the test").touch()
    collect(workers, [job])


def test_ray_listens_on_loopback_alone(workers, kit):
    finish(workers, [kit.job(phase=phase) for phase in PHASES])
    addresses = set()
    for process in (conductor_of(workers), *conductor_of(workers).children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            addresses |= {line.laddr.ip for line in process.net_connections()}
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@pytest.mark.parametrize(
    ("gpus", "settings"), [(2, {}), (4, {}), (4, {"workers": 4, "gpus_per_trial": 0.25})]
)
def test_trials_are_spread_over_the_gpus_and_each_sees_only_its_own(
    nursery, kit, monkeypatch, tmp_path, gpus, settings
):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", f'{{"GPU": {gpus}}}')
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with Workers(Settings(**settings), lambda: nursery) as workers:
        for phase in PHASES:
            together = finish(workers, kit.meeting(tmp_path / phase, [phase] * gpus))
            in_turn = [finish(workers, kit.meeting(tmp_path / "alone", [phase]))[0] for _ in range(gpus)]
            for finished in (together, in_turn):
                assert sorted(each.gpus for each in finished) == [(str(gpu),) for gpu in range(gpus)]
                assert all(logged(each.result, "gpus") == 2 ** int(each.gpus[0]) for each in finished)
        assert workers.slots == gpus


def test_more_gpus_than_there_are_is_refused(nursery, kit):
    with (
        Workers(Settings(gpus_per_trial=64), lambda: nursery) as workers,
        pytest.raises(InputError, match="64"),
    ):
        finish(workers, [kit.job()])


def test_a_kept_ray_is_reused_and_a_lost_one_gives_its_results_and_then_an_error(nursery, kit):
    settings = Settings(workers=1, keep_ray=True)
    with Workers(settings, lambda: nursery) as workers:
        [first] = finish(workers, [kit.job()])
    with Workers(settings, lambda: nursery) as workers:
        [second] = finish(workers, [kit.job()])
        assert first.worker == second.worker
        family = conductor_of(workers).children(recursive=True)
        workers.submit(done_in_time := kit.job())
        wait_until(lambda: workers._link.done)
        conductor_of(workers).kill()
        wait_until(lambda: workers._link.error)
        collect(workers, [done_in_time])
        with pytest.raises(RaybenchError, match="same command again"):
            finish(workers, [kit.job()])
    wait_until(lambda: not any(map(is_alive, family)), 30)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


DRIVER = f"""
import sys; sys.path.append({str(TESTS)!r})
from execution.kit import Kit, Nursery, finish
from raybench.execution.workers import Settings, Workers
with Nursery() as nursery, Workers(Settings(workers=2), lambda: nursery) as workers:
    assert (workers.platform().device, workers.slots) in (("cpu", 2), ("cuda", 2)) and not workers._link
    workers.prepare()
    print(nursery.folder, workers._link._tether.folder, flush=True)
    kit = Kit(nursery)
    workers.submit(kit.job("hangs", "tune"))
    finish(workers, [kit.job()])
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
