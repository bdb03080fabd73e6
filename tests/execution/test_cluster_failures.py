"""Things that die in the middle of a sweep. Each must end in the report of an undisturbed one."""

import json
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest
from execution.study import IN_CONFIRMATION, IN_TUNING, Sweep, hold, stored, take_started, values, write_study
from s3_server import needs_s3
from testbed import Bed, kill_all, needs_namespaces, wait_until

pytestmark = needs_namespaces

STUDY = ("ideas", "--track", "slow_speck.py", "--seeds", "8", "--engine", "reference", "--cluster")
IN_FLIGHT = 4
"""Packs that may be with the two workers, or on their way to the lake."""


@pytest.fixture(scope="module")
def bed(tmp_path_factory):
    # With no compiler, no machine spends time on the native kernel, which these sweeps do not use.
    with Bed(write_study(tmp_path_factory.mktemp("user"), 8), environment={"CC": "none"}) as bed:
        yield bed


@pytest.fixture(scope="module")
def undisturbed(bed):
    sweep = Sweep(bed.head, *STUDY, lake="undisturbed").ends()
    sweep.started = take_started(bed.workers)
    sweep.largest_pack = stored(sweep.lake).filter(phase="tune").group_by("worker").len()["len"].max()
    return sweep


@pytest.fixture
def recovers(bed, undisturbed):
    take_started(bed.workers)

    def check(sweep, *, packs=IN_FLIGHT, started_on_the_lost=(), lake=None):
        assert sweep.report() == undisturbed.report()
        assert values(lake or sweep.lake) == values(undisturbed.lake)
        again = take_started(bed.workers) + Counter(started_on_the_lost) - undisturbed.started
        print(
            f"{again.total()} of {undisturbed.started.total()} runs were started again; {sweep.seconds:.0f} s"
        )
        assert again.total() <= packs * undisturbed.largest_pack
        assert len({run.split()[0] for run in again}) <= packs

    yield check
    hold(bed.workers, None)
    for process, command in bed.head.processes():
        if "raybench sweep" in command:
            process.kill()


def kill(machine, title):
    victims = [process for process, command in machine.processes() if title in command]
    assert victims
    kill_all(victims)


def test_killed_processes_a_lost_node_and_one_that_joins(bed, recovers):
    hold(bed.workers, IN_TUNING)
    sweep = Sweep(bed.head, *STUDY, lake="blows").until_held(*bed.workers)
    lost, other = bed.workers
    wait_until(lambda: "pending placement groups" in bed.head.run("ray", "status", check=False).stdout, 60)
    kill(other, "ray::TuningTrial")
    started = take_started([lost])
    bed.remove_worker(lost)
    joined = bed.add_worker(prepare=f"touch /tmp/hold-{IN_TUNING}")
    sweep.until_held(joined, other)
    hold(bed.workers, IN_CONFIRMATION)
    time.sleep(0.3)
    sweep.until_held(joined, other)
    kill(other, "ray::PoolWorker")
    hold(bed.workers, None)
    recovers(sweep, packs=3, started_on_the_lost=started)


@pytest.mark.slow
def test_a_killed_server_and_its_node_agent(bed, recovers):
    hold(bed.workers, IN_TUNING)
    sweep = Sweep(bed.head, *STUDY, lake="server").until_held(*bed.workers)
    kill(bed.workers[0], "ray::NodeAgent")
    kill(bed.workers[1], "execution.sandbox.server")
    hold(bed.workers, None)
    recovers(sweep, packs=2)


@pytest.mark.slow
def test_a_node_agent_that_always_dies_ends_the_sweep(bed, recovers):
    hold(bed.workers, IN_TUNING)
    sweep = Sweep(bed.head, *STUDY, lake="node_agents").until_held(*bed.workers)

    def has_given_up():
        with suppress(AssertionError):
            kill(bed.workers[0], "ray::NodeAgent")
        return sweep.process.poll() is not None

    wait_until(has_given_up)
    assert "keeps dying" in sweep.ends(1).stderr
    hold(bed.workers, None)
    recovers(Sweep(bed.head, *STUDY, lake="node_agents"))


@pytest.mark.slow
def test_a_killed_head(bed, recovers):
    hold(bed.workers, IN_TUNING)
    sweep = Sweep(bed.head, *STUDY, lake="lost-head").until_held(*bed.workers)
    kill(bed.head, "/gcs_server ")
    kill(bed.head, "/raylet ")
    assert "same command again" in sweep.ends(1).stderr
    started = take_started(bed.workers)
    for machine in [bed.head, *bed.workers]:
        machine.pull_the_plug()
    bed.start_cluster(2)
    recovers(Sweep(bed.head, *STUDY, lake="lost-head"), packs=2, started_on_the_lost=started)


def until_a_pack_is_stored(sweep):
    before = set(sweep.lake.glob("runs/*.parquet"))
    wait_until(lambda: set(sweep.lake.glob("runs/*.parquet")) - before or sweep.process.poll() is not None)
    return sweep.process.poll() is None


@pytest.mark.slow
def test_a_driver_killed_at_twenty_random_moments(bed, recovers):
    """Most fall just after a pack is stored, when the driver is writing. The rest fall in its start-up."""
    moments, lakes, mid_sweep = random.Random(0), 0, 0
    for _ in range(20):
        sweep = Sweep(bed.head, *STUDY, lake=f"killed-driver{lakes}")
        driver = sweep.driver()
        if moments.random() < 0.7:
            mid_sweep += until_a_pack_is_stored(sweep)
            time.sleep(moments.expovariate(10))
        else:
            time.sleep(moments.uniform(0, 8))
        with suppress(psutil.NoSuchProcess):
            driver.kill()
        if sweep.process.wait() == 0:
            recovers(sweep, packs=20 * IN_FLIGHT)
            lakes += 1
        wait_until(lambda: "raybench.execution" not in str(bed.head.processes()), 10)
    recovers(Sweep(bed.head, *STUDY, lake=f"killed-driver{lakes}"), packs=20 * IN_FLIGHT)
    print(f"{mid_sweep} kills fell in training")
    assert mid_sweep >= 10
    assert not list(bed.head.path("/tmp").glob("rb-*"))


@pytest.mark.slow
def test_ctrl_c(bed, recovers):
    hold(bed.workers, IN_CONFIRMATION)
    sweep = Sweep(bed.head, *STUDY, lake="ctrl-c").until_held(*bed.workers)
    assert '"running"' in bed.head.run("raybench", "status", "--lake", "ctrl-c", "--json").stdout
    sweep.driver().send_signal(signal.SIGINT)
    assert "raybench sweep ideas" in sweep.ends(130).stderr
    assert '"interrupted"' in bed.head.run("raybench", "status", "--lake", "ctrl-c", "--json").stdout
    hold(bed.workers, None)
    recovers(Sweep(bed.head, *STUDY, lake="ctrl-c"), packs=2)


@pytest.mark.slow
def test_a_full_disk(bed, recovers):
    bed.head.run("sh", "-ec", "mkdir /tmp/disk; mount -t tmpfs -o size=200k none /tmp/disk")
    message = Sweep(bed.head, *STUDY, lake="/tmp/disk/lake").ends(1).stderr
    assert "disk is full" in message
    assert "Traceback" not in message
    assert len(stored(bed.head.path("/tmp/disk/lake"))) > 0
    bed.head.run("mount", "-o", "remount,size=100m", "/tmp/disk")
    recovers(Sweep(bed.head, *STUDY, lake="/tmp/disk/lake"), lake=bed.head.path("/tmp/disk/lake"))


COPY_LAKE = "import sys; from pyarrow import fs; fs.copy_files(*sys.argv[1:])"


@pytest.fixture(scope="module")
def s3(bed):
    return bed.start_s3()


def download(bed, s3, uri):
    folder = bed.folder / uri.rpartition("/")[2]
    folder.mkdir()
    bed.head.run("python", "-c", COPY_LAKE, f"{uri}?region={s3['AWS_REGION']}", folder, env=s3)
    return folder


@pytest.mark.slow
@needs_s3
def test_the_s3_server_down_for_ten_seconds(bed, s3, recovers):
    lake = "s3://lakes/outage"
    hold(bed.workers, IN_TUNING)
    sweep = Sweep(bed.head, *STUDY, lake=lake, env=s3).until_held(*bed.workers)
    status = json.loads(bed.head.run("raybench", "status", "--lake", lake, "--json", env=s3).stdout)
    assert status["sweeps"][0]["state"] == "running"
    bed.interrupt_s3(10)
    time.sleep(0.5)
    hold(bed.workers, None)
    copy = sweep.ends() and download(bed, s3, lake)
    recovers(sweep, packs=0, lake=copy)
    secret = s3["AWS_SECRET_ACCESS_KEY"].encode()
    files = [
        *copy.rglob("*"),
        *(p for m in (bed.head, *bed.workers) for p in m.path("/tmp/ray").glob("*/logs/**/*")),
    ]
    assert [path for path in files if path.is_file() and secret in path.read_bytes()] == []


@pytest.mark.slow
@needs_s3
def test_two_drivers_share_a_lake_on_s3(bed, s3, undisturbed):
    sweeps = [Sweep(bed.head, *STUDY, "--workers", "1", lake="s3://lakes/shared", env=s3) for _ in range(2)]
    assert [sweep.report() for sweep in sweeps] == [undisturbed.report()] * 2
    assert set(values(download(bed, s3, "s3://lakes/shared"))) == set(values(undisturbed.lake))
