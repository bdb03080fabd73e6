"""Lanes on a real GPU. Needs no Ray."""

import pytest
import torch
from lanes_corpus import GETS_LANES, Kind
from lanes_tracks import Cnn, Gru, Lstm, Mlp, Transformer

from raybench import lanes
from raybench.jobs import RunSpec
from raybench.lanes import packs
from raybench.lanes.ir import Operation
from raybench.lanes.kernels.batched import BatchedInterpreter
from raybench.lanes.kernels.graphs import Graphed
from raybench.lanes.parity import NORM_TOLERANCE, difference, in_float64
from raybench.lanes.run_inputs import RunInputs
from raybench.training.factory import RunFactory
from raybench.training.reference import train_run

CONFIG = {"lr": 0.01, "weight_decay": 0.01, "knob": 0.3}
STAGES = frozenset()


def train(factory, seeds):
    specs = [RunSpec("", CONFIG, seed) for seed in seeds]
    return lanes.train_pack(factory, "batched", specs, score_test=True, curve=True, tick=lambda: None)


def recorded(track):
    factory = RunFactory(track, Kind, "cuda")
    inputs = RunInputs(RunSpec("", {**CONFIG, "epochs": 6}, 0), factory.seed_data(0))
    return packs.record(factory, inputs, STAGES, lambda: None), inputs


@pytest.mark.parametrize(
    "idea", [idea for idea in GETS_LANES if idea.on is not Transformer], ids=lambda idea: idea.__name__
)
def test_the_corpus_qualifies_for_lanes_that_match_the_reference_loop_in_any_pack(idea):
    factory = RunFactory(idea.on, idea, "cuda")
    qualification = lanes.qualify(factory, [CONFIG])
    assert qualification.kernels == ("batched",), qualification.reason
    assert difference(train(factory, [5])[0], train(factory, range(9))[5], 0, 0) is None
    with in_float64(factory) as exact:
        expected = train_run(exact, RunSpec("", CONFIG, 2), score_test=True, curve=True)
        assert difference(train(exact, range(3))[2], expected, 1e-8, NORM_TOLERANCE) is None


def test_dropout_inside_fused_attention_takes_the_reference_loop():
    """The fused kernel draws another mask than the plain form that lanes record."""
    assert "gave another" in lanes.qualify(RunFactory(Transformer, Kind, "cuda"), [CONFIG]).reason


@pytest.mark.parametrize("track", [Mlp, Cnn, Gru, Lstm, Transformer])
def test_steps_are_graphs_and_never_sync(track):
    program, inputs = recorded(track)
    interpreter = BatchedInterpreter(program, torch.device("cuda"), 4)
    interpreter.run([packs.lane_for(program, inputs, torch.device("cuda"))], STAGES, lambda: None)
    step = interpreter._plan[3]
    graphs = [launch for launch in step if isinstance(launch, Graphed)]
    assert graphs and all(graph.replay for graph in graphs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for launch in step:
            launch()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("track", [Gru, Lstm])
def test_recurrent_cells_are_not_launched_for_each_lane(track):
    steps = (step for routine in recorded(track)[0].routines for step in routine)
    assert [step.name for step in steps if isinstance(step, Operation) and "cell" in step.name] == []
