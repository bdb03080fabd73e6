"""A space in the manner of another library is searched as that library would search it, or is refused."""

import math

import numpy as np
import pytest
import scipy.stats
from ray import tune

import raybench as rb
from raybench.inputs.options import Options
from raybench.plugins.space import read_space


def read(search):
    return read_space({"k": search}, "space")["k"]


@pytest.mark.parametrize(
    ("search", "meant"),
    [
        (tune.uniform(0, 1), rb.Range(0, 1)),
        (tune.loguniform(1e-4, 1e-1), rb.LogRange(1e-4, 1e-1)),
        (tune.choice(["a", "b"]), rb.Grid(["a", "b"])),
        (tune.grid_search([1, 2]), rb.Grid([1, 2])),
        ({"values": [1, 2]}, rb.Grid([1, 2])),
        ({"value": [1, 2]}, rb.Grid([(1, 2)])),
        ({"min": 1, "max": 4}, rb.IntRange(1, 4)),
        ({"min": 1, "max": 4.0}, rb.Range(1, 4)),
        ({"distribution": "uniform", "min": 1, "max": 4}, rb.Range(1, 4)),
        ({"distribution": "log_uniform_values", "min": 0.1, "max": 1}, rb.LogRange(0.1, 1)),
        ({"exp": math.exp, "sin": math.sin}, rb.Grid(["exp", "sin"])),
        (np.float32(0.5), rb.Grid([0.5])),
        (np.array(0.5), rb.Grid([0.5])),
    ],
    ids=range(13),
)
def test_a_search_is_understood(search, meant):
    assert read(search) == meant


@pytest.mark.parametrize(
    "domain",
    [
        tune.randint(1, 4),
        tune.randint(3, 4),
        tune.qrandint(3, 12, 4),
        tune.qrandint(1, 4),
        tune.quniform(0.1, 0.5, 0.1),
    ],
    ids=range(5),
)
def test_a_discrete_search_has_the_values_that_tune_draws(domain):
    axis, drawn = read(domain), domain.sample(size=500, random_state=np.random.default_rng(0))
    assert set(axis.values or range(axis.low, axis.high + 1)) == {round(value, 9) for value in drawn}


def test_optunas_distributions_are_understood():
    d = pytest.importorskip("optuna.distributions")
    assert read(d.FloatDistribution(0.1, 1, log=True)) == rb.LogRange(0.1, 1)
    assert read(d.FloatDistribution(0, 1)) == rb.Range(0, 1)
    assert read(d.FloatDistribution(0.1, 0.3, step=0.1)).values == (0.1, 0.2, 0.3)
    assert read(d.IntDistribution(1, 4)) == rb.IntRange(1, 4)
    assert read(d.IntDistribution(1, 7, step=3)).values == (1, 4, 7)
    assert read(d.CategoricalDistribution([None, "a"])) == rb.Grid([None, "a"])
    with pytest.raises(rb.InputError, match="log scale"):
        read(d.IntDistribution(1, 64, log=True))


@pytest.mark.parametrize(
    "search",
    [
        *(tune.randn(), tune.lograndint(1, 64), tune.qloguniform(0.1, 1, 0.1), tune.sample_from(lambda _: 1)),
        *(tune.choice([tune.uniform(0, 1)]), tune.quniform(0, 1, 1e-9), scipy.stats.loguniform(0.1, 1)),
        {"distribution": "log_uniform", "min": 0.1, "max": 1},
        {"distribution": "q_uniform", "min": 0, "max": 8, "q": 2},
        {"values": [1, 2], "probabilities": [0.9, 0.1]},
        *(
            {"min": "1e-4", "max": 1},
            {"values": "abc"},
            {"low": 0, "high": 1},
            {"beta": [0.9], "eps": [0.1]},
            {},
        ),
        *((1e-4, 1e-1, "log-uniform"), ("log", 1e-4, 1e-1), lambda trial: 1, rb.Grid([1], low="0")),
    ],
    ids=range(19),
)
def test_any_other_search_is_refused(search):
    with pytest.raises(rb.InputError, match=r"^space\['k'\]") as raised:
        read(search)
    assert raised.value.code == "invalid_space"


def test_a_whole_config_of_wandb_is_refused():
    with pytest.raises(rb.InputError, match="only its `parameters`"):
        read_space({"method": "bayes", "parameters": {"k": {"values": [1]}}}, "space")


@pytest.mark.parametrize(
    "grid",
    ["k=choice(1,2)", "k={min:0,max:1}", {"k": {"min": 0, "max": 1}}, {"k": tune.uniform(0, 1)}],
    ids=range(4),
)
def test_a_grid_flag_takes_only_listed_values(grid):
    with pytest.raises(rb.InputError, match=r"[Ll]ist the values"):
        Options.read({"grid": grid}).check()
