"""What a run costs in memory as it grows longer, and the native kernel at other vector widths."""

import ctypes
import pickle
import platform
import tracemalloc
from dataclasses import replace

import pytest
from lanes_corpus import Kind
from lanes_tracks import Cnn, Gru, Mlp, Transformer
from torch import nn

from raybench import c_compiler, lanes
from raybench.jobs import RunSpec
from raybench.lanes import packs, size_limits
from raybench.lanes.kernels import library, native
from raybench.lanes.run_inputs import RunInputs
from raybench.lanes.trace import formulas
from raybench.training.factory import RunFactory

CONFIG = {"lr": 0.01, "weight_decay": 0.01, "knob": 0.3}


def recorded(factory, **knobs):
    inputs = RunInputs(RunSpec("", {**CONFIG, **knobs}, 0), factory.seed_data(0))
    return packs.record_stages(factory, inputs, frozenset(), lambda: None)


def train(factory, kernel):
    specs = [RunSpec("", {**CONFIG, "lr": lr}, 0) for lr in (0.01, 0.02)]
    results = lanes.train_pack(factory, kernel, specs, score_test=True, curve=True, tick=lambda: None)
    return [replace(result, seconds=0) for result in results]


def test_a_step_adds_a_few_numbers_to_a_lane_and_little_to_its_program():
    short, long = (recorded(RunFactory(Mlp), epochs=epochs, batch_size=20) for epochs in (4, 54))
    steps = 100
    assert (long.size - short.size) / steps < 128  # Its 20 rows of an epoch's order alone would take 160.
    assert (len(pickle.dumps(long)) - len(pickle.dumps(short))) / steps < 600


@pytest.mark.slow
def test_recording_a_step_takes_under_three_kilobytes(monkeypatch):
    def peak(epochs):
        tracemalloc.start()
        recorded(factory, epochs=epochs, batch_size=2)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(formulas, "MOST_REMEMBERED", 64)
    recorded(factory := RunFactory(Mlp))
    assert (peak(25) - peak(5)) / 400 < 3000


def test_forgetting_old_formulas_changes_no_result(monkeypatch):
    expected = train(RunFactory(Mlp), "batched")
    monkeypatch.setattr(formulas, "MOST_REMEMBERED", 3)
    assert train(RunFactory(Mlp), "batched") == expected


def test_steps_that_never_repeat_are_refused_at_a_limit(monkeypatch):
    class Grows(Kind):
        def gradients(self, run):
            run.batch.x.repeat(run.step + 1, 1)

    monkeypatch.setattr(size_limits, "MOST_STORED_OPERATIONS", 400)
    assert "steps that do not repeat" in lanes.qualify(RunFactory(Mlp, Grows), [CONFIG]).reason
    assert recorded(RunFactory(Mlp))


class Broad(Mlp):
    def model(self):
        layers = nn.Linear(5, 150), nn.LayerNorm(150), nn.SiLU(), nn.Linear(150, 75), nn.GELU()
        return nn.Sequential(*layers, nn.Linear(75, 1))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64" or not c_compiler.command(), reason="it needs cc on x86")
@pytest.mark.parametrize("width", [32, 16])
def test_narrower_vectors_give_the_same_bits(monkeypatch, tmp_path, width):
    if ctypes.c_int64.in_dll(library.library(), "vector_bytes").value <= width:
        pytest.skip("this processor has no wider vectors")
    tracks = (Broad, Cnn, Gru, Transformer)
    expected = [train(RunFactory(track), "native") for track in tracks]
    monkeypatch.setattr(c_compiler, "TUNING", (*c_compiler.TUNING, f"-DVECTOR_BYTES={width}"))
    c_compiler.build(library.SOURCE, tmp_path / "narrow.so")
    narrow = ctypes.CDLL(tmp_path / "narrow.so")
    monkeypatch.setattr(native, "library", lambda: narrow)
    assert [train(RunFactory(track), "native") for track in tracks] == expected
