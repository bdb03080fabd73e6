"""Loads the plug-ins of these tests into this process as a worker would, and trains them."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from raybench.jobs import RunSpec
from raybench.plugins.description import Code
from raybench.plugins.snapshot import loading_apart
from raybench.plugins.source import read_source
from raybench.training.loop import load_arm
from raybench.training.reference import train_run

PLUGINS = Path(__file__).parent / "plugins"
CONFIG = {"lr": 0.03}


@contextmanager
def loaded(idea=None, track="Waves", file="unfair.py"):
    waves = read_source(PLUGINS / "waves.py")
    codes = [Code(waves, track, {}, str(PLUGINS), {})]
    if idea:
        codes.append(Code(read_source(PLUGINS / file), idea, {"waves": waves}, str(PLUGINS), {}))
    with loading_apart(codes):
        yield load_arm(codes, "cpu").factory


def trained(factory, seed=1, curve=True):
    return replace(train_run(factory, RunSpec("", CONFIG, seed), score_test=True, curve=curve), seconds=0)


def result_of(idea=None, track="Waves", file="unfair.py", seed=1):
    with loaded(idea, track, file) as factory:
        return trained(factory, seed)


def in_lanes(factory, seed=1):
    from raybench import lanes

    found = lanes.qualify(factory, [CONFIG])
    assert found.kernels, found.reason
    wanted = {"score_test": True, "curve": True, "tick": lambda: None}
    return lanes.train_pack(factory, found.kernels[0], [RunSpec("", CONFIG, seed)], **wanted)[0]


def scores(result):
    return result.val_metric, result.test_metric
