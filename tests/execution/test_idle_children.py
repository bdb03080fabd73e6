"""What the fork server does so that children which wait for a job do not keep a GPU from others."""

import resource
import sys
from dataclasses import replace

import psutil
import pytest
import torch
from execution.kit import Pack, is_alive, logged, perform

from raybench.execution.sandbox.fork_server import ForkServer
from raybench.jobs import Describe, Failure
from raybench.plugins.description import Arm
from raybench.training import cuda_state

IDEAS = """
import os, resource, sys, types
import psutil
import raybench as rb

class Looks(rb.Intervention):
    def model(self, run, model):
        run.log("pid", os.getpid())
        run.log("siblings", len(psutil.Process().parent().children()) - 1)
        run.log("open_files", resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        run.log("preallocates", os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] != "false")
        return model

class UsesJax(Looks):
    def model(self, run, model):
        sys.modules["jax"] = types.ModuleType("jax")
        return super().model(run, model)

class Reads(rb.Intervention):
    def model(self, run, model):
        open(run.hp.path).close()
        return model
"""


@pytest.fixture(scope="module")
def job(server, kit, tmp_path_factory):
    (file := tmp_path_factory.mktemp("ideas") / "ideas.py").write_text(IDEAS)
    arms = {idea.name: Arm(idea.name, (idea,)) for idea in perform(server, Describe(str(file))).ideas}
    return lambda name, **knobs: replace(kit.job(**knobs), arm=arms[name])


def test_a_child_that_has_used_jax_does_not_stay_on_a_gpu(server, job):
    def children(name, gpus):
        return len({logged(perform(server, job(name), gpus), "pid") for _ in range(2)})

    assert [children("looks", ("0",)), children("uses_jax", ("0",)), children("uses_jax", ())] == [1, 2, 1]
    assert not logged(perform(server, job("looks"), ("0",)), "preallocates")


def test_a_run_that_lacked_memory_starts_only_once_the_idle_children_are_gone(server, kit, job):
    idle = [psutil.Process(int(logged(perform(server, job("looks"), ("0",)), "pid")))]
    assert isinstance(perform(server, kit.job("hoards"), ("0",)), Pack)
    retry = replace(job("looks"), after_failure=Failure("out_of_memory", ""))
    assert logged(perform(server, retry, ("0",)), "siblings") == 0
    assert not any(map(is_alive, idle))


def test_no_child_waits_on_a_gpu_that_admits_one_process_and_a_low_limit_of_files_is_raised(nvidia, kit, job):
    nvidia("A100 80 3")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        server = ForkServer()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    with server:
        results = [perform(server, each, ("0",)) for each in (kit.job("hoards"), job("looks")) * 2][1::2]
    assert [logged(result, "siblings") for result in results] == [0, 0]
    assert logged(results[0], "open_files") == min(hard, 10_240)


def test_cached_memory_is_given_back_and_a_dead_context_is_not_reused(monkeypatch):
    def asserted():
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")

    emptied = []
    for name in cuda_state.KEEP_THEIR_MEMORY:
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    assert cuda_state.release() and emptied
    monkeypatch.setattr(torch.cuda, "synchronize", asserted)
    assert not cuda_state.release()


def test_the_sandboxs_own_files_need_no_declaring(server, job, tmp_path):
    def reading(folder):
        (file := folder / "recorded.program").touch()
        return perform(server, replace(job("reads", path=str(file)), sweep_began=2e10))

    assert isinstance(reading(server.folder), Pack)
    assert "not listed in `files`" in reading(tmp_path).message
