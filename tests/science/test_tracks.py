"""Each track's data against its definition, and its baseline against the yardsticks."""

import math
import sys
from itertools import product

import numpy as np
import pytest
import torch
from science.support import OPTIONAL, SEED, TRACKS, marked_slow, names_in, track

from raybench.authoring.listing import RECOMMENDED_TRACKS
from raybench.builtin_files import builtin_files
from raybench.execution.sandbox.work import perform
from raybench.jobs import Describe, RunSpec
from raybench.training.factory import RunFactory
from raybench.training.reference import train_run
from raybench.training.yardsticks import yardstick_scores

BEST = {
    "tabular": (0.03, 0.003),
    "tabular_raw": (0.03, 0.01),
    "dynamics": (0.03, 0.01),
    "manufactured_heat_pde": (0.1, 0.0),
    "vision": (0.01, 0.0),
    "sequence": (0.03, 1e-4),
    "language": (0.03, 0.0),
    "lorenz": (0.03, 0.0),
    "mnist1d": (0.03, 0.1),
    "fashion_mnist": (0.01, 0.1),
    "byte_gpt": (0.03, 0.0),
}
"""The rate and the weight decay that docs/tracks.md and docs/study.md give."""
WELL_ABOVE_LINEAR = {"tabular", "manufactured_heat_pde", "language", *RECOMMENDED_TRACKS}


def baseline(factory, lr, weight_decay, seed):
    return train_run(factory, RunSpec("", {"lr": lr, "weight_decay": weight_decay}, seed), score_test=True)


def bigram_score(task):
    """The bits per byte of counting pairs, which is the best that a linear model of the last byte can do."""
    counts = np.full((256, 256), 0.01)
    np.add.at(counts, tuple(part.numpy() for part in task.train.tensors), 1)
    return -np.log2(counts / counts.sum(1, keepdims=True))[task.test.tensors].mean()


@pytest.mark.parametrize("name", marked_slow(TRACKS, "fashion_mnist", "byte_gpt"))
def test_the_tuned_baseline_beats_its_yardsticks(name):
    factory = RunFactory(track(name))
    score, (constant, linear) = (
        baseline(factory, *BEST[name], SEED).test_metric,
        yardstick_scores(factory, SEED),
    )
    if name == "byte_gpt":
        linear = bigram_score(factory.seed_data(SEED))
    assert max(score, linear) < constant
    assert score < linear or name not in WELL_ABOVE_LINEAR


@pytest.mark.slow
@pytest.mark.parametrize("name", TRACKS)
def test_the_best_point_of_the_default_grid_is_inside_it(name):
    factory, (rates, decays) = RunFactory(track(name)), track(name).grid.values()
    lr, decay = min(
        product(rates, decays),
        key=lambda point: sum(baseline(factory, *point, SEED + k).val_metric or math.inf for k in range(4)),
    )
    assert rates[0] < lr < rates[-1]
    assert decays[0] == 0 <= decay < decays[-1]


@pytest.mark.parametrize(
    ("name", "package"), [("vision", "scikit-learn"), ("sequence", "statsmodels"), ("mnist1d", "mnist1d")]
)
def test_a_missing_package_is_named_with_its_install_command(name, package, monkeypatch, tmp_path):
    class Absent:
        def find_spec(self, module, path=None, target=None):
            if module == OPTIONAL[name]:
                raise ModuleNotFoundError(name=module)

    for module in [module for module in sys.modules if module.partition(".")[0] == OPTIONAL[name]]:
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.setattr(sys, "meta_path", [Absent(), *sys.meta_path])
    copy = tmp_path / "copy.py"
    copy.write_bytes(builtin_files("tracks")[name].read_bytes())
    failure = perform(Describe(str(copy)))
    assert failure.kind == "input"
    assert f"pip install {package}" in failure.detail


@pytest.mark.parametrize("name", ["tabular", "tabular_raw"])
def test_friedman_has_the_moments_of_scikit_learns(name):
    datasets = pytest.importorskip("sklearn.datasets")
    x, y = names_in(track(name)).friedman(200_000)
    their_x, their_y = datasets.make_friedman1(200_000, noise=1.0, random_state=0)

    def moments(x, y):
        return np.cov(np.column_stack([x, (x - 0.5) ** 2, y / 5]).T)[-1]

    np.testing.assert_allclose(moments(x.numpy(), y.numpy()), moments(their_x, their_y), atol=0.006)
    assert y.mean().item() == pytest.approx(their_y.mean(), abs=0.05)


def test_the_pendulums_target_is_seven_steps_past_the_last_one_seen():
    x, y = names_in(track("dynamics")).swings(5)
    for seen, target in zip(x.tolist(), y.tolist(), strict=True):
        path = [seen[0]]
        for _ in range(14):
            theta, omega, u = path[-1]
            omega += 0.05 * (u - 0.2 * omega - 9.81 * math.sin(theta))
            path.append([theta + 0.05 * omega, omega, u])
        np.testing.assert_allclose(seen, path[:8], atol=1e-5)
        assert target[0] == pytest.approx(path[7 + 7][0], abs=1e-5)


def test_the_heat_solution_vanishes_on_the_boundary_and_its_dictionary_can_fit_it():
    heat = track("manufactured_heat_pde")
    edges = torch.cartesian_prod(torch.tensor([0.0, 1.0]), torch.rand(9))
    assert names_in(heat).solution(edges).abs().max() < 1e-6
    factory = RunFactory(heat, dtype=torch.float64)
    features, task = factory.initial_model(SEED)[0], factory.seed_data(SEED)
    (x, y), (test_x, test_y) = task.train.tensors, task.test.tensors
    readout = np.linalg.lstsq(features(x).numpy(), y.numpy())[0]
    assert np.mean((features(test_x).numpy() @ readout - test_y.numpy()) ** 2) < 2e-4


def test_each_week_of_the_sequence_follows_its_window_and_the_splits_follow_each_other():
    task = RunFactory(track("sequence")).seed_data(SEED)
    from statsmodels.datasets import co2

    splits = [split.tensors for split in (task.train, task.val, task.test)]
    weeks = torch.cat([torch.cat([x[0, :, 0], y[:, 0]]) for x, y in splits])
    changes = co2.load_pandas().data["co2"].ffill().diff().dropna()
    assert np.corrcoef(weeks, changes)[0, 1] == pytest.approx(1)
    assert all(torch.equal(x[1:, -1], y[:-1]) for x, y in splits)


def test_counting_reaches_the_languages_entropy_floor():
    x, y = names_in(track("language")).sentences(20_000)
    counts = np.zeros((8, 8, 8))
    np.add.at(counts, (x[:, :-1].numpy(), x[:, 1:].numpy(), y.numpy()), 1)
    chances = counts / counts.sum(2, keepdims=True)
    assert -np.log(chances[x[:, :-1], x[:, 1:], y]).mean() == pytest.approx(0.802, abs=0.004)


def test_the_transformer_cannot_see_the_token_that_it_predicts():
    factory = RunFactory(track("language"))
    model, (x, y, _) = factory.initial_model(SEED), factory.seed_data(SEED).train[:4]
    assert torch.equal(x[:, 7], y[:, 5])
    changed = x.clone()
    changed[:, 7] = (x[:, 7] + 1) % 8
    moved = (model(x) != model(changed)).any(2).any(0)
    assert moved.tolist() == [False] * 6 + [True] * 6
