"""A run gives the same result whatever ran before it in its process."""

import sys

import pytest
from fairness.kit import PLUGINS, in_lanes, loaded, result_of, scores, trained

from raybench import InputError
from raybench.jobs import RunSpec
from raybench.plugins.description import Code, Source
from raybench.plugins.snapshot import loading_apart
from raybench.plugins.source import read_source
from raybench.training.function import load_trainer, run_trainer
from raybench.training.loop import load_arm

CARRIERS = ["OnTheClass", "InAGlobal", "InAGlobalTensor", "InAGlobalGenerator", "InADefaultArgument"]


@pytest.mark.parametrize(
    ("idea", "track"),
    [
        *((idea, "Waves") for idea in (*CARRIERS, "OnTheTrack", "InTheData")),
        *((None, track) for track in ("CachedModel", "CachedRandomModel", "KeptModel")),
        *((None, track) for track in ("NumpyJitter", "TorchJitter")),
    ],
)
def test_a_run_is_that_of_a_new_process(idea, track):
    alone = result_of(idea, track)
    with loaded(idea, track) as factory:
        assert [trained(factory, seed) for seed in (2, 1, 1)][1:] == [alone, alone]


@pytest.mark.parametrize("idea", ["OnTheClass", "InAGlobal"])
def test_and_so_is_a_lane(idea):
    alone = result_of(idea)
    with loaded(idea) as factory:
        assert scores(in_lanes(factory)) == pytest.approx(scores(alone), rel=1e-4)


def test_a_cached_model_is_restored_and_not_made_again():
    with loaded(track="CachedModel") as factory:
        pretrained = sys.modules[factory.track.__module__].pretrained
        trained(factory)
        first = pretrained()
        trained(factory)
        assert pretrained() is first


@pytest.mark.parametrize("idea", ["OnlyDraws", "OnlyLooks"])
def test_augmentations_stay_paired(idea):
    assert result_of(idea, "GlobalJitter").curves == result_of(None, "GlobalJitter").curves


def test_a_batch_is_augmented_anew_each_time_it_is_read():
    with loaded(track="GlobalJitter") as factory:
        train = factory.start({"lr": 0.1}, 0).train
        assert not train[:4].x.equal(train[:4].x)


TRAINERS = """
import numpy as np
import raybench as rb

class Estimator:
    __slots__ = ("weight",)

MODEL, SEEN, LARGE = Estimator(), {}, np.zeros(9_000_000)
MODEL.weight = 0
task = rb.trainer(metric="loss", lower_is_better=True)

@task
def warm_start(config, seed, seeds=[]):
    seeds.append(seed)
    MODEL.weight += 1
    SEEN[len(SEEN)] = seed
    return MODEL.weight, len(SEEN) * len(seeds)

@task
def overwrites(config, seed):
    LARGE[:] += 1
    return LARGE[0], 0
"""


def trainer_scores(name, folder):
    code = Code(Source(str(folder / "trainers.py"), TRAINERS), name, {}, str(folder), {})
    with loading_apart([code]):
        specs = [RunSpec("", {}, seed) for seed in range(3)]
        return [scores(run_trainer(load_trainer(code), name, spec, score_test=True)) for spec in specs]


def test_a_trainer_finds_its_module_as_it_was_imported(tmp_path):
    assert trainer_scores("warm_start", tmp_path) == [(1, 1)] * 3


def test_a_change_that_cannot_be_undone_is_refused(tmp_path):
    with pytest.raises(InputError, match="later runs would depend on it"):
        trainer_scores("overwrites", tmp_path)


COUNTING = """
import raybench as rb
class Counting(rb.Intervention):
    calls = 0
    def loss(self, run, batch):
        type(self).calls += 1
        return super().loss(run, batch) / type(self).calls
class Idle(rb.Intervention):
    pass
"""


def test_the_class_of_a_stack_is_restored(tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING)
    codes = [Code(read_source(PLUGINS / "waves.py"), "Waves", {}, str(PLUGINS), {})]
    source = read_source(tmp_path / "counting.py")
    codes += [Code(source, name, {}, str(tmp_path), {}) for name in ("Counting", "Idle")]
    with loading_apart(codes):
        factory = load_arm(codes, "cpu").factory
        assert trained(factory) == trained(factory)
