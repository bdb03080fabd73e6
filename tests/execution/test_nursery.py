import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
from execution.kit import PLUGINS, logged, scores
from testbed import TESTS, wait_until

from raybench.errors import RaybenchError
from raybench.execution import requests
from raybench.execution.nursery import Nursery
from raybench.jobs import Check, Checked, Describe, Trained
from raybench.plugins.description import Arm


def server_of(nursery):
    return psutil.Process(nursery._tether._process.pid)


def test_a_child_has_one_thread_no_ray_and_only_its_gpus(nursery, kit):
    result = requests.perform(nursery.address, kit.job("witness"), ("1", "3"), None)
    assert [logged(result, name) for name in ("threads", "has_ray", "gpus")] == [1, 0, 0b1010]


def test_a_child_is_reused_only_for_its_own_arm_and_gpus(nursery, kit):
    def pid(job, gpus=("0",)):
        return logged(requests.perform(nursery.address, job, gpus, None), "pid")

    job = kit.job("witness")
    stacked = Arm("both", (*job.arm.parts, *kit.arms["prints"].parts))
    assert pid(job) == pid(job)
    assert pid(job) not in (pid(job, ("1",)), pid(replace(job, arm=stacked)))


def test_patching_torch_reaches_no_other_arm(nursery, kit):
    before = scores(nursery.perform(kit.job()))
    patched = scores(nursery.perform(kit.job("patches_torch")))
    assert patched[0][1] != before[0][1]
    assert scores(nursery.perform(kit.job())) == before
    assert scores(nursery.perform(kit.job("witness")))[0][1] == before[0][1]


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
def test_trouble_comes_back_as_a_failure(nursery, kit, idea, kind, words, line_shown):
    failure = nursery.perform(kit.job(idea), timeout=2 if kind == "timeout" else 60)
    assert (failure.kind, words in failure.message) == (kind, True)
    assert ("troubles.py" in failure.detail) == line_shown
    assert "forkserver" not in failure.detail or not line_shown
    assert isinstance(nursery.perform(kit.job()), Trained)


def test_the_time_out_is_for_one_run_and_not_for_the_pack(nursery, kit):
    assert len(nursery.perform(kit.job("witness", seeds=range(6), pause=0.4), timeout=2).runs) == 6


def test_a_kill_from_outside_is_retried_and_one_that_repeats_is_reported(nursery, kit, tmp_path):
    job = kit.job("killed", tokens=str(tmp_path))
    (tmp_path / "once").touch()
    assert isinstance(nursery.perform(job), Trained)
    for number in range(50):
        (tmp_path / str(number)).touch()
    assert "killed each time" in nursery.perform(job).message


def test_a_pack_that_runs_out_of_memory_is_split(nursery, kit):
    split = nursery.perform(kit.job("hungry", seeds=range(7), fits=2))
    assert scores(split) == scores(nursery.perform(kit.job("hungry", seeds=range(7), fits=99)))
    assert nursery.perform(kit.job("hungry", seeds=range(4), fits=0)).kind == "out_of_memory"


def test_idle_children_are_bounded_and_threads_get_their_own_results(nursery, kit):
    def train(number):
        job = kit.job(seeds=[number])
        return nursery.perform(replace(job, track=replace(job.track, training_hash=str(number))))

    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(train, range(30)))
    assert [result.runs[0].run_id for result in results] == [f"baseline/{number}" for number in range(30)]
    wait_until(lambda: len(server_of(nursery).children()) <= 14, 30)


def test_a_killed_server_is_replaced_in_the_middle_of_a_job(nursery, kit):
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(nursery.perform, kit.job("witness", pause=1))
        wait_until(result.running)
        server_of(nursery).kill()
        assert isinstance(result.result(), Trained)


def test_a_torch_that_cannot_be_imported_is_named(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('libtorch.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    with Nursery() as nursery, pytest.raises(RaybenchError, match=r"libtorch\.so is missing"):
        nursery.perform(Describe(str(PLUGINS / "speck.py")))


def test_prints_go_to_standard_error_and_the_users_folder_hides_no_module(tmp_path):
    (tmp_path / "numpy.py").write_text("raise SystemExit('the wrong numpy')")
    script = f"""
import sys; sys.path.append({str(TESTS)!r})
from execution.kit import Kit, Nursery
with Nursery() as nursery:
    nursery.perform(Kit(nursery).job("prints"))
assert not {{"torch", "ray"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "hello from an idea\n")


@pytest.mark.slow
def test_building_the_native_kernel_does_not_count_against_the_time_out(kit, tmp_path, monkeypatch):
    compiler = tmp_path / "slow-cc"
    compiler.write_text("#!/bin/sh\nsleep 5; exit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    with Nursery() as nursery:
        checked = nursery.perform(Check(kit.track, "cpu", kit.arms["baseline"], ({"lr": 0.1},), "auto"), 4)
    assert isinstance(checked, Checked)


DIES_AS_IT_STARTS_A_SERVER = """
import os, subprocess
from raybench.execution.nursery import Nursery

class Popen(subprocess.Popen):
    def __init__(self, command, **options):
        super().__init__(command, **options)
        if "raybench.execution.forkserver" in command:
            print(self.pid, flush=True)
            os._exit(0)

subprocess.Popen = Popen
Nursery()
"""


def test_a_server_does_not_outlive_an_owner_that_dies_while_starting_it():
    # The server holds its owner's standard error, so this returns only once the server has gone.
    done = subprocess.run([sys.executable, "-c", DIES_AS_IT_STARTS_A_SERVER], capture_output=True, timeout=60)
    assert int(done.stdout) > 0
