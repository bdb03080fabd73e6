"""Machines without a compiler or a writable cache, and torch's compiler left unimported."""

import errno
import fcntl
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from lanes_corpus import GradientNoise
from lanes_tracks import Mlp

from raybench import InputError, c_compiler, lanes
from raybench.jobs import RunSpec
from raybench.lanes import packs
from raybench.lanes.kernels import library
from raybench.lanes.kernels.batched import BatchedInterpreter
from raybench.lanes.kernels.graphs import Graphed
from raybench.lanes.parity import difference
from raybench.lanes.run_inputs import RunInputs
from raybench.lanes.trace.recorder import Recorder
from raybench.training.factory import RunFactory

CONFIG = {"lr": 0.01, "weight_decay": 0.01, "knob": 0.3}
CPU, STAGES = torch.device("cpu"), frozenset()


def train(factory, kernel, seeds):
    specs = [RunSpec("", CONFIG, seed) for seed in seeds]
    return lanes.train_pack(factory, kernel, specs, score_test=True, curve=False, tick=lambda: None)


@pytest.fixture
def fresh_library():
    library.library_or_error.cache_clear()
    yield
    library.library_or_error.cache_clear()


needs_a_compiler = pytest.mark.skipif(not c_compiler.command(), reason="there is no C compiler")


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-compiler", "no C compiler"), ("false", "exit status 1")]
)
def test_without_a_working_compiler_lanes_are_batched(fresh_library, monkeypatch, compiler, reason):
    monkeypatch.setenv("CC", compiler)
    assert lanes.qualify(RunFactory(Mlp), [CONFIG]).kernels == ("batched",)
    # On one bad node of a cluster that has the kernel, neither may be stored as the arm's own refusal.
    with pytest.raises(InputError, match=reason):
        train(RunFactory(Mlp), "native", [0])
    with pytest.raises(InputError, match=reason):
        lanes.qualify(RunFactory(Mlp), [CONFIG], has_compiler=True)


@needs_a_compiler
def test_without_a_cache_or_locks_a_sweeps_processes_still_build_once(fresh_library, monkeypatch, tmp_path):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    (source := tmp_path / "native.c").write_text("int answer(void) { return 42; }")
    (compiler := tmp_path / "cc").write_text(f'#!/bin/sh\necho built >>{tmp_path}/log; exec cc "$@"')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(source / "below a file"))
    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(library, "SOURCE", source)
    monkeypatch.setattr(library, "spare_folders", [tmp_path / "sandbox"])
    for _ in range(3):
        library.library_or_error.cache_clear()
        assert library.library().answer() == 42
    assert (tmp_path / "log").read_text() == "built\n"


@needs_a_compiler
@pytest.mark.parametrize("trouble", ["unwritable", "damaged"])
def test_a_bad_cache_costs_only_a_build(fresh_library, monkeypatch, tmp_path, trouble):
    damaged = tmp_path / "raybench" / library._file_name()
    damaged.parent.mkdir()
    damaged.write_bytes(b"not a library")
    monkeypatch.setenv(
        "XDG_CACHE_HOME", str(damaged / "below a file" if trouble == "unwritable" else tmp_path)
    )
    assert library.library() is not None


@needs_a_compiler
def test_warming_up_builds_the_kernel_in_the_background(monkeypatch, tmp_path):
    spawned, spawn = [], os.posix_spawn
    monkeypatch.setattr(os, "posix_spawn", lambda *args: spawned.append(spawn(*args)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    library.start_building()
    assert os.waitpid(spawned[0], 0)[1] == 0
    assert (tmp_path / "raybench" / library._file_name()).exists()
    library.start_building()
    assert len(spawned) == 1


def test_operations_on_the_host_are_copied_there_and_back(monkeypatch):
    """As a GPU's run does with its model's initialisation. Here every operation counts as the host's."""
    expected = train(RunFactory(Mlp, GradientNoise), "batched", [0, 1])[1]
    monkeypatch.setattr(Recorder, "_on_gpu", property(lambda _: True, lambda *_: None), raising=False)
    assert difference(train(RunFactory(Mlp, GradientNoise), "batched", [0, 1])[1], expected, 0, 0) is None


def test_training_never_imports_torchs_compiler_but_users_still_can():
    script = """
import sys, torch
from lanes_tracks import Mlp
from raybench import lanes
from raybench.lanes.trace.recorder import Recorder
from raybench.training.factory import RunFactory
from raybench.execution.sandbox.work import warm_up
warm_up()
lanes.warm_up()
assert lanes.qualify(RunFactory(Mlp), [{"lr": 0.01}]).kernels
assert "torch._dynamo.eval_frame" not in sys.modules and "sympy" not in sys.modules
assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)) == 2
import torch._dynamo.config
assert "torch._dynamo.eval_frame" in sys.modules and lanes.qualify(RunFactory(Mlp), [{"lr": 0.01}]).kernels
"""
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path!r}" + script], check=True)


def test_a_fork_server_never_asks_about_gpus_and_a_gpus_child_imports_no_compiler():
    script = """
import sys, torch
from raybench.execution.sandbox import work
from raybench.training import loop
asked = []
torch.cuda.is_available = torch.cuda.device_count = lambda: asked.append("cuda")
torch.accelerator.current_accelerator = lambda **_: asked.append("accelerator")
work.warm_up()
assert asked == [], asked
loop.make_cuda_repeatable()
assert torch.are_deterministic_algorithms_enabled() and "sympy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def failing_capture(launch):
    launch()
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("capture", "trusted"),
    [(lambda launch: launch, True), (lambda launch: lambda: None, False), (failing_capture, False)],
    ids=["faithful", "does nothing", "fails"],
)
def test_a_graph_is_used_only_if_it_changes_nothing(capture, trusted):
    """The grouping and the check, with a stand-in for CUDA's capture."""
    factory, graphs, kept = RunFactory(Mlp, GradientNoise), [], []
    inputs = RunInputs(RunSpec("", CONFIG, 0), factory.seed_data(0))
    program = packs.record(factory, inputs, STAGES, lambda: None)
    plain, graphed = BatchedInterpreter(program, CPU, 2), BatchedInterpreter(program, CPU, 2)
    graphed.use_graphs(lambda *args: graphs.append(partial(Graphed, capture=capture)(*args)) or graphs[-1])
    for interpreter in (plain, graphed):
        lane = packs.lane_for(program, inputs, CPU)
        interpreter.run([lane], STAGES, lambda: None)
        kept.append(lane.kept.tobytes())
    assert kept[0] == kept[1]
    assert any(graph.replay for graph in graphs) == trusted
