"""1, 1.0 and True are equal in Python, and three values of a knob everywhere in raybench."""

import polars as pl
import pytest

import raybench as rb
from benchmarks.simulation import Idea, World, pairings
from raybench.analysis.sentences import config_text
from raybench.api.result import SweepResult
from raybench.engine.session import SweepRequest, run_sweep
from raybench.execution.local import LocalExecutor
from raybench.execution.ray.trial import trial_config
from raybench.inputs.catalog import Catalog
from raybench.inputs.comparisons import plan_comparisons
from raybench.inputs.options import Options
from raybench.jobs import RunSpec, Train
from raybench.plugins.space import Grid, read_space
from raybench.protocol import edges, grids, local_search

THREE = [1, 1.0, True]


@pytest.mark.parametrize("values", [THREE, [0, 0.0, False], [(1, 2), (1.0, 2), (True, 2)]])
def test_a_space_and_a_sample_of_it_keep_all_three(values):
    space = read_space({"k": values * 2}, "space")
    assert repr(space["k"].values) == repr(tuple(values))
    assert sorted(repr(config["k"]) for config in grids.sample(space, 9)) == sorted(map(repr, values))


def test_a_grid_flag_keeps_all_three():
    assert repr(Options(grid=["k=1,1.0,true"]).grids().both["k"].values) == "(1, 1.0, True)"


def test_a_grid_whose_types_matter_is_neither_extended_nor_refined():
    axis = Grid([1, 1.0, 2])
    assert edges.beyond("k", axis, 2) is None
    assert not local_search.is_continuous(axis)
    assert grids.around({"k": axis}, {"k": 2}) == {"k": Grid([2])}


def test_tune_and_the_terminal_show_all_three():
    [pairing] = pairings(World(0), [Idea("idea")])
    runs = tuple(RunSpec("", {"k": value}, 0) for value in THREE)
    job = Train(pairing.track, "cpu", pairing.idea, "reference", "tune", False, runs)
    assert repr(trial_config(job)["k"]) == "[1, 1.0, True]"
    assert [config_text({"k": value}) for value in THREE] == ["k=1", "k=1.0", "k=True"]


def test_a_sweep_tries_each_and_its_frames_keep_them_apart(write, tmp_path):
    body = """
        import random

        @rb.trainer(metric="loss", lower_is_better=True, sampling="fresh")
        def baseline(config, seed):
            return 5 + random.random(), 5 + random.random()

        @rb.trainer(metric="loss", lower_is_better=True, sampling="fresh", space={"k": [1, 1.0]})
        def typed(config, seed):
            level = 1 if isinstance(config["k"], float) else 9
            return level + random.random(), level + random.random()
    """
    options, lake = Options(seeds=8), rb.Lake(tmp_path / "lake")
    with LocalExecutor() as executor:
        planned = plan_comparisons([write("mine.py", body)], options, Catalog(executor))
        done = run_sweep(SweepRequest(planned, options, ""), lake, executor, lambda news: None)
    result = SweepResult(done.documents, lake, done.sweep_id, done.status, None)
    assert result[0]["practical_verdict"] == "helps"
    assert result.tuning.filter(role="idea").select("hp_k", "best").rows() == [("1", False), ("1.0", True)]
    assert set(lake.runs.filter(pl.col("arm") == "typed").collect()["hp_k"]) == {"1", "1.0"}
