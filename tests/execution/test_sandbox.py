import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
from execution.kit import PLUGINS, Pack, is_alive, logged, perform, scores, stream
from testbed import TESTS, wait_until

from raybench.errors import RaybenchError
from raybench.execution.executor import tickets
from raybench.execution.sandbox import client
from raybench.execution.sandbox.fork_server import ForkServer
from raybench.jobs import Cancelled, Check, Checked, Describe, Failure, Progress, RunResult
from raybench.plugins.description import Arm
from raybench.processes import private_bytes


def server_of(server):
    return psutil.Process(server._group._process.pid)


def test_a_child_has_one_thread_no_ray_and_only_its_gpus(server, kit):
    result = perform(server, kit.job("witness"), ("1", "3"), None)
    assert [logged(result, name) for name in ("threads", "has_ray", "gpus")] == [1, 0, 0b1010]


def test_a_child_is_reused_only_for_its_own_arm_and_gpus(server, kit):
    def pid(job, gpus=("0",)):
        return logged(perform(server, job, gpus, None), "pid")

    job = kit.job("witness")
    stacked = Arm("both", (*job.arm.parts, *kit.arms["prints"].parts))
    assert pid(job) == pid(job)
    assert pid(job) not in (pid(job, ("1",)), pid(replace(job, arm=stacked)))


def test_a_child_is_not_reused_once_a_comment_in_a_local_module_has_changed(server, kit, tmp_path):
    idea = "import helper, raybench as rb\nclass Mine(rb.Intervention):\n    def self_check(self): assert {}"
    arms = []
    for number in (1, 2):
        # The new check makes a child load the arm again.
        (tmp_path / "idea.py").write_text(idea.format(number))
        (tmp_path / "helper.py").write_text(f"SIZE = 2  # edit {number}")
        arms.append(Arm("mine", tuple(perform(server, Describe(str(tmp_path / "idea.py"))).ideas)))
    assert arms[0].id == arms[1].id
    first, second = (perform(server, replace(kit.job(), arm=arm)) for arm in arms)
    assert isinstance(second, Pack), second
    assert scores(first) == scores(second)


def test_patching_torch_reaches_no_other_arm(server, kit):
    before = scores(perform(server, kit.job()))
    patched = scores(perform(server, kit.job("patches_torch")))
    assert patched[0][1] != before[0][1]
    assert scores(perform(server, kit.job())) == before
    assert scores(perform(server, kit.job("witness")))[0][1] == before[0][1]


@pytest.mark.parametrize(
    ("idea", "kind", "words", "line_shown"),
    [
        ("raises", "error", "on purpose", True),
        ("segfaults", "crash", "Segmentation fault", True),
        ("exits", "crash", "status 7", False),
        ("hangs", "timeout", "2 s", True),
        ("ignores_signals", "timeout", "2 s", False),
    ],
)
def test_trouble_comes_back_as_a_failure(server, kit, idea, kind, words, line_shown):
    failure = perform(server, kit.job(idea), timeout=2 if kind == "timeout" else 60)
    assert (failure.kind, words in failure.message) == (kind, True)
    assert ("troubles.py" in failure.detail) == line_shown
    assert "sandbox" not in failure.detail or not line_shown
    assert isinstance(perform(server, kit.job()), Pack)


def test_the_time_out_is_for_one_run_and_not_for_the_pack(server, kit):
    assert len(perform(server, kit.job("witness", seeds=range(6), pause=0.4), timeout=2).runs) == 6


def test_a_kill_from_outside_is_retried_and_one_that_repeats_is_reported(server, kit, tmp_path):
    job = kit.job("killed", tokens=str(tmp_path))
    (tmp_path / "once").touch()
    assert isinstance(perform(server, job), Pack)
    for number in range(50):
        (tmp_path / str(number)).touch()
    assert "killed each time" in perform(server, job).message


def test_a_pack_that_runs_out_of_memory_is_split(server, kit):
    split = perform(server, kit.job("hungry", seeds=range(7), fits=2))
    assert scores(split) == scores(perform(server, kit.job("hungry", seeds=range(7), fits=99)))
    assert perform(server, kit.job("hungry", seeds=range(4), fits=0)).kind == "out_of_memory"


def test_idle_children_are_bounded_and_threads_get_their_own_results(server, kit):
    def train(number):
        job = kit.job(seeds=[number])
        return perform(server, replace(job, track=replace(job.track, training_hash=str(number))))

    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(train, range(30)))
    assert [result.runs[0].run_id for result in results] == [f"baseline/{number}" for number in range(30)]
    wait_until(lambda: len(server_of(server).children()) <= 14, 30)


def test_a_killed_server_is_replaced_in_the_middle_of_a_job(server, kit):
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(perform, server, kit.job("witness", pause=1))
        wait_until(result.running)
        server_of(server).kill()
        assert isinstance(result.result(), Pack)


def test_a_torch_that_cannot_be_imported_is_named(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('libtorch.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    with ForkServer() as server, pytest.raises(RaybenchError, match=r"libtorch\.so is missing"):
        perform(server, Describe(str(PLUGINS / "speck.py")))


def test_prints_go_to_standard_error_and_the_users_folder_hides_no_module(tmp_path):
    (tmp_path / "numpy.py").write_text("raise SystemExit('the wrong numpy')")
    script = f"""
import sys; sys.path.append({str(TESTS)!r})
from execution.kit import Kit, ForkServer, perform
with ForkServer() as server:
    perform(server, Kit(server).job("prints"))
assert not {{"torch", "ray"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "hello from an idea\n")


def test_workers_import_the_raybench_of_the_working_directory_if_the_command_did(tmp_path):
    (installed := tmp_path / "raybench").mkdir()
    (installed / "__init__.py").write_text("raise SystemExit('another raybench')")
    script = """
from raybench.execution.process_group import ProcessGroup
(group := ProcessGroup()).spawn("raybench.cache", 2, 2, {}).wait()
group.close()
"""
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=TESTS.parent, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_building_the_native_kernel_does_not_count_against_the_time_out(kit, tmp_path, monkeypatch):
    compiler = tmp_path / "slow-cc"
    compiler.write_text("#!/bin/sh\nsleep 5; exit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    with ForkServer() as server:
        checked = perform(
            server, Check(kit.track, "cpu", kit.arms["baseline"], ({"lr": 0.1},), "auto"), timeout=4
        )
    assert isinstance(checked, Checked)


DIES_AS_IT_STARTS_A_SERVER = """
import os, subprocess
from raybench.execution.sandbox.fork_server import ForkServer

class Popen(subprocess.Popen):
    def __init__(self, command, **options):
        super().__init__(command, **options)
        if "raybench.execution.sandbox.server" in command:
            print(self.pid, flush=True)
            os._exit(0)

subprocess.Popen = Popen
ForkServer()
"""


def test_a_server_does_not_outlive_an_owner_that_dies_while_starting_it():
    # The server holds its owner's standard error, so this returns only once the server has gone.
    done = subprocess.run([sys.executable, "-c", DIES_AS_IT_STARTS_A_SERVER], capture_output=True, timeout=60)
    assert int(done.stdout) > 0


def test_a_slow_run_is_sent_when_it_ends_and_not_with_its_pack(server, kit, tmp_path):
    job = kit.job("meets", seeds=[0, 1], room=str(tmp_path), party=1, pause=1.1)
    held = replace(job.runs[1], config={**job.runs[1].config, "party": 3})
    outputs = stream(server, replace(job, runs=(job.runs[0], held)))
    first = next(output for output in outputs if any(isinstance(e, RunResult) for e in output.events))
    assert (first.events[-1].run_id, first.result) == ("meets/0", None)
    (tmp_path / "the test").touch()
    assert list(outputs)[-1].events[-1].run_id == "meets/1"


def test_a_slow_run_reports_its_step_and_loss(server, kit):
    events = [event for output in stream(server, kit.job("witness", pause=1.1)) for event in output.events]
    assert isinstance(events[0], Progress)
    assert (events[0].run_id, events[0].step, events[0].steps) == ("witness/0", 1, 4)
    assert events[0].metrics["train_loss"] > 0


def test_a_run_has_a_folder_that_outlasts_neither_a_kill_nor_the_run(server, kit, tmp_path):
    (token := tmp_path / "token").touch()
    pack = perform(server, kit.job("litters", seeds=[0, 1], tokens=str(tmp_path)))
    assert [run.curves["found"][1] for run in pack.runs] == [[0], [0]] and not token.exists()
    wait_until(lambda: not list((server.folder / "runs").glob("*/*")), 30)


def started_by(folder):
    """The processes of the idea `spawns`, once all three have signed in."""
    wait_until(lambda: len(list(folder.iterdir())) == 3)
    return [psutil.Process(int(path.name)) for path in folder.iterdir()]


@pytest.mark.parametrize("end", ["timeout", "cancel", "crash", "return", "close"])
def test_no_process_of_a_run_outlives_it(server, kit, tmp_path, end):
    own = ForkServer() if end == "close" else server
    (room := tmp_path / "room").mkdir()
    job, ticket = kit.job("spawns", room=str(room), then=end, go=str(tmp_path / "go")), next(tickets)
    with ThreadPoolExecutor(1) as thread:
        outputs = thread.submit(
            list, stream(own, job, timeout=5 if end == "timeout" else None, ticket=ticket)
        )
        processes = started_by(room)
        assert all(map(is_alive, processes))
        (tmp_path / "go").touch()
        if end == "cancel":
            client.cancel(own.address, ticket)
        if end == "close":
            own.close()
        else:
            result = outputs.result()[-1].result
            assert getattr(result, "kind", type(result).__name__) == {
                "cancel": "Cancelled",
                "return": "Trained",
            }.get(end, end)
    wait_until(lambda: not any(map(is_alive, processes)), 10)


def test_a_job_can_be_cancelled_before_it_arrives(server, kit):
    client.cancel(server.address, ticket := next(tickets))
    assert [output.result for output in stream(server, kit.job("hangs"), ticket=ticket)] == [Cancelled()]


def test_a_pause_of_the_machine_is_no_time_out(server, kit, tmp_path):
    [job] = kit.meeting(tmp_path, ["tune"], party=2)
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(perform, server, job, timeout=4)
        wait_until(lambda: list(tmp_path.iterdir()))
        paused = [server_of(server), *server_of(server).children()]
        for process in paused:
            process.send_signal(signal.SIGSTOP)
        time.sleep(4.5)
        for process in paused:
            process.send_signal(signal.SIGCONT)
        time.sleep(0.2)
        (tmp_path / "the test").touch()
        assert isinstance(result.result(), Pack)


def test_idle_children_are_bounded_in_bytes(kit):
    with ForkServer() as server:
        for number in range(4):
            job = kit.job("hoards")
            assert isinstance(
                perform(server, replace(job, track=replace(job.track, training_hash=str(number)))), Pack
            )
        held = [private_bytes(child.pid) for child in server_of(server).children()]
        assert max(held) >= 150 << 20, "the idea no longer hoards, so the bound is not put to the test"
        wait_until(lambda: sum(map(is_alive, server_of(server).children())) <= 2, 30)


def test_a_run_that_lacked_memory_is_tried_with_its_device_to_itself(server, kit, tmp_path):
    [neighbour] = kit.meeting(tmp_path, ["tune"], party=2)
    retry = replace(kit.job("witness"), after_failure=Failure("out_of_memory", ""))
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(perform, server, neighbour, ("0",))
        wait_until(lambda: list(tmp_path.iterdir()))
        second = threads.submit(perform, server, retry, ("0",))
        assert isinstance(perform(server, retry, ("1",)), Pack)
        (tmp_path / "the test").touch()
        assert logged(second.result(), "began") > logged(first.result(), "ended")


def test_lanes_are_imported_only_when_chosen_and_a_torch_without_them_gets_a_note(kit, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['raybench.lanes.runner'] = None")
    monkeypatch.syspath_prepend(tmp_path)
    with ForkServer() as server:
        assert logged(perform(server, kit.job("witness")), "has_lanes") == 0
        client.expect_lanes(server.address)
        assert logged(perform(server, kit.job("witness"), ("0",)), "has_lanes") == 1
        checked = perform(server, Check(kit.track, "cpu", kit.arms["baseline"], ({"lr": 0.1},), "auto"))
    assert (checked.status, checked.kernels) == ("ok", ("reference",))
    assert "lanes do not work with torch" in checked.message
