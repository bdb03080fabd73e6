"""The built-ins on a real GPU, in the isolated processes that a sweep uses. Needs no Ray."""

import io
from dataclasses import replace

import pytest
import torch
from execution import kit
from science.support import IDEAS, TRACKS, idea, middle_config

from raybench.builtin_files import builtin_files
from raybench.execution.sandbox.fork_server import ForkServer
from raybench.jobs import REFERENCE, Check, Describe, Failure, Measure, RunSpec, Train, Yardsticks
from raybench.plugins.description import BASELINE, Arm

DEVICE = "cuda"


@pytest.fixture(scope="module")
def perform():
    with ForkServer() as server:

        def perform(job):
            result = kit.perform(server, job)
            assert not isinstance(result, Failure), f"{result.message}\n{result.detail}"
            return result

        yield perform


def described(perform, kind, name):
    found = perform(Describe(str(builtin_files(kind)[name])))
    return (*found.ideas, *found.tracks)[0]


def runs(config, seeds):
    return tuple(RunSpec(str(seed), {**config, "epochs": 2}, seed) for seed in seeds)


def timeless(trained):
    return [replace(run, seconds=0, weights=None) for run in trained.runs]


@pytest.mark.parametrize("name", TRACKS)
def test_a_baseline_earns_lanes_and_repeats_exactly_in_either_engine(perform, name):
    track, arm, specs = described(perform, "tracks", name), Arm(BASELINE), runs({"lr": 0.01}, range(2))
    checked = perform(Check(track, DEVICE, arm, (specs[0].config,), "auto"))
    assert checked.kernels == ("batched", REFERENCE), checked.message
    scores = []
    for kernel in checked.kernels:
        job = Train(track, DEVICE, arm, kernel, "confirm", True, specs, keep_weights=True)
        first, again = perform(job), perform(replace(job, runs=specs[::-1]))
        assert timeless(first) == timeless(again)[::-1]
        assert all(weight.is_cpu for weight in torch.load(io.BytesIO(first.runs[0].weights)).values())
        scores.append([run.test_metric for run in first.runs])
    assert scores[0] == pytest.approx(scores[1], rel=0.02)
    on_gpu, on_cpu = (perform(Yardsticks(track, device, (0,))) for device in (DEVICE, "cpu"))
    assert (*on_gpu.constant, *on_gpu.linear) == pytest.approx((*on_cpu.constant, *on_cpu.linear), rel=0.02)


@pytest.mark.parametrize("name", IDEAS)
def test_an_idea_passes_its_check_and_trains_and_is_measured(perform, name):
    plugin = described(perform, "interventions", name)
    track, arm = described(perform, "tracks", plugin.track), Arm(name, (plugin,))
    specs = runs(middle_config(idea(name)), range(2))
    checked = perform(Check(track, DEVICE, arm, (specs[0].config,), "auto"))
    assert checked.status == "ok", checked.message
    trained = perform(Train(track, DEVICE, arm, checked.kernels[0], "confirm", True, specs))
    assert [run.status for run in trained.runs] == ["ok", "ok"]
    for measured in (arm, Arm(BASELINE)) if plugin.predictions else ():
        job = Measure(
            track, DEVICE, measured, arm, specs[0].config, runs({"lr": 0.01} | specs[0].config, [0])
        )
        assert [
            m.message for m in perform(job).measurements if m.status not in ("ok", "not_applicable")
        ] == []
