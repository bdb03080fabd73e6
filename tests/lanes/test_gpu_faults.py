"""What lanes and checks do about a GPU's faults. The errors are torch's own, raised here on the CPU."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from lanes_corpus import Kind
from lanes_tracks import Mlp

from raybench import lanes
from raybench.jobs import RunSpec
from raybench.lanes import packs
from raybench.lanes.kernels import graphs
from raybench.lanes.kernels.interpreter import Interpreter
from raybench.lanes.run_inputs import RunInputs
from raybench.training import cuda_state
from raybench.training.checking import check_arm
from raybench.training.factory import RunFactory
from raybench.training.failures import failure

CONFIG = {"lr": 0.01, "weight_decay": 0.01, "knob": 0.3}
NO_MEMORY = [
    MemoryError(),
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
    torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1024 bytes."),
]
BUSY = torch.AcceleratorError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
ASSERTION = torch.AcceleratorError("CUDA error: device-side assert triggered")


def raising(error):
    def raises(*_, **__):
        raise error

    return raises


def train(factory, kernel="batched"):
    specs = [RunSpec("", CONFIG, 0)]
    return lanes.train_pack(factory, kernel, specs, score_test=True, curve=False, tick=lambda: None)


def test_every_form_of_running_out_of_memory_is_known():
    assert {failure(error).kind for error in NO_MEMORY} == {"out_of_memory"}
    assert {failure(error).kind for error in (BUSY, ASSERTION, KeyError("memory"))} == {"error"}


def test_a_self_check_is_blamed_for_an_assertion_and_not_for_the_hardware():
    def checked(error):
        idea = type("Idea", (Kind,), {"self_check": raising(error)})
        return check_arm(None, RunFactory(Mlp, idea), [idea], lambda: None)[0]

    assert checked(ASSERTION).status == "self_check_failed"
    for error in (*NO_MEMORY, BUSY):
        with pytest.raises(type(error)):
            checked(error)


@pytest.mark.parametrize("where", ["recording", "allocating", "replaying"])
def test_lanes_are_not_refused_for_a_fault_of_the_hardware(monkeypatch, where):
    def with_fault(error):
        if where != "recording":
            monkeypatch.setattr(
                Interpreter, "perform" if where == "replaying" else "__init__", raising(error)
            )
        hooks = {"gradients": raising(error)} if where == "recording" else {}
        return RunFactory(Mlp, type("Idea", (Kind,), hooks))

    for error in (NO_MEMORY[1], BUSY):
        for attempt in (train, lambda factory: lanes.qualify(factory, [CONFIG])):
            with pytest.raises(type(error)) as raised:
                attempt(with_fault(error))
            assert "--engine reference" in failure(raised.value).detail
    assert "device-side assert" in lanes.qualify(with_fault(ASSERTION), [CONFIG]).reason


def test_the_parity_check_gives_no_nan_to_an_operation_that_asserts_on_it(monkeypatch):
    class Draws(Kind):
        def loss(self, run, batch):
            return super().loss(run, batch) * (1 + torch.bernoulli(batch[0].sigmoid()).mean())

    errors, perform = [], Interpreter.perform

    def noting(*arguments):
        try:
            perform(*arguments)
        except Exception as error:
            errors.append(error)
            raise

    monkeypatch.setattr(Interpreter, "perform", noting)
    monkeypatch.setattr(lanes, "best_kernel", lambda device: "batched")
    assert lanes.qualify(RunFactory(Mlp, Draws), [CONFIG]).kernels == ("batched",)
    assert errors == []


def test_a_gpus_pack_stays_within_its_memory_whatever_the_number_of_runs(monkeypatch):
    factory, widths = RunFactory(Mlp), []
    inputs = RunInputs(RunSpec("", CONFIG, 0), factory.seed_data(0))
    program = packs.record(factory, inputs, frozenset(), lambda: None)
    idle = SimpleNamespace(run=lambda *_: None)
    monkeypatch.setattr(packs, "_interpreter", lambda *arguments: widths.append(arguments[-1]) or idle)
    monkeypatch.setattr(packs, "PACK_BYTES", 5 * program.size + 1)
    lane = packs.lane_for(program, inputs, factory.device)
    for runs in (1, 32):
        packs.replay("batched", program, [lane] * runs, frozenset(), torch.device("cuda"), lambda: None)
    assert widths == [5, 5]


def test_on_a_gpu_lanes_are_checked_without_tf32_and_leave_it_as_it_was(monkeypatch):
    seen = []
    program = SimpleNamespace(size=1)
    for step in ("record_paths", "check_parity"):
        monkeypatch.setattr(lanes, step, lambda *_: seen.append(torch.backends.cudnn.allow_tf32) or [program])
    lanes.qualify(SimpleNamespace(device=torch.device("cuda")), [CONFIG])
    assert (seen, torch.backends.cudnn.allow_tf32) == ([False, False], True)


def test_a_capture_that_cannot_end_restores_the_stream_and_retires_the_process(monkeypatch):
    streams = ["default"]

    @contextmanager
    def graph(_):
        streams.append("capture")
        yield
        raise torch.AcceleratorError("CUDA error: operation failed due to a previous error during capture")

    fakes = {"graph": graph, "CUDAGraph": object, "current_stream": lambda: streams[-1]}
    for name, fake in {**fakes, "set_stream": streams.append}.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(cuda_state, "_damaged", False)
    with pytest.raises(RuntimeError):
        graphs.capture(lambda: None)
    assert (streams[-1], cuda_state.release()) == ("default", False)
