import numpy as np
import pytest
import torch
from science.support import SEED, Small, track
from torch import nn
from torch.utils.data import Dataset

import raybench as rb
from raybench.training.factory import RunFactory
from raybench.training.yardsticks import MAX_EXAMPLES, yardstick_scores


def arrays(split):
    x, y = split.tensors
    return np.column_stack([x.flatten(1).double(), np.ones(len(x))]), y.numpy()


@pytest.mark.parametrize("name", ["tabular", "tabular_raw", "dynamics", "manufactured_heat_pde", "sequence"])
def test_on_squared_error_they_are_the_mean_and_about_least_squares(name):
    factory = RunFactory(track(name))
    task = factory.seed_data(SEED)
    (x, y), (test_x, test_y) = arrays(task.train), arrays(task.test)
    unit = getattr(task.track, "y_std", 1) ** 2
    constant, linear = yardstick_scores(factory, SEED)
    exact = unit * np.mean((test_x @ np.linalg.lstsq(x, y.astype(float), rcond=1e-6)[0] - test_y) ** 2)
    assert constant == pytest.approx(unit * np.mean((test_y - y.mean()) ** 2), rel=1e-3)
    assert linear == pytest.approx(exact, rel=0.03, abs=1e-5 * constant)


def test_on_cross_entropy_they_are_the_class_shares_and_about_logistic_regression():
    factory = RunFactory(track("vision"))
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    (x, y), (test_x, test_y) = arrays(factory.seed_data(SEED).train), arrays(factory.seed_data(SEED).test)
    peer = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500)).fit(x, y)
    constant, linear = yardstick_scores(factory, SEED)
    assert constant == pytest.approx(-np.log(np.bincount(y) / len(y))[test_y].mean(), rel=1e-3)
    assert linear == pytest.approx(log_loss(test_y, peer.predict_proba(test_x)), rel=0.15)


class Classes(Small):
    lower_is_better = False

    def data(self, seed):
        inputs = [torch.randn(400, 3) for _ in range(3)]
        return rb.Data(*((x, (x[:, 0] + torch.randn(400) / 2 > 0.6).long()) for x in inputs))

    def model(self):
        return nn.Linear(3, 2)

    def criterion(self, output, y):
        return nn.functional.cross_entropy(output, y, reduction="none")

    def metric(self, output, y):
        return (output.argmax(1) == y).float()


class LogProbabilities(Classes):
    def model(self):
        return nn.Sequential(nn.Linear(3, 2), nn.LogSoftmax(1))

    def criterion(self, output, y):
        return nn.functional.nll_loss(output, y, reduction="none")


class Probability(Classes):
    def model(self):
        return nn.Sequential(nn.Linear(3, 1), nn.Sigmoid(), nn.Flatten(0))

    def criterion(self, output, y):
        return nn.functional.binary_cross_entropy(output, y.float(), reduction="none")

    def metric(self, output, y):
        return ((output > 0.5) == y).float()


@pytest.mark.parametrize("form", [Classes, LogProbabilities, Probability])
def test_accuracy_is_the_majoritys_and_the_best_planes_however_the_model_ends(form):
    x, y = RunFactory(form).seed_data(SEED).test.tensors
    constant, linear = yardstick_scores(RunFactory(form), SEED)
    assert constant == pytest.approx(1 - y.float().mean().item())
    assert linear == pytest.approx(((x[:, 0] > 0.6) == y).float().mean().item(), abs=0.02)


def test_on_absolute_error_the_constant_is_the_median():
    class Skewed(Small):
        def data(self, seed):
            return rb.Data(*((torch.randn(501, 3), torch.randn(501, 1).exp() * 1000) for _ in range(3)))

        def criterion(self, output, y):
            return (output - y).abs().mean(1)

    task = RunFactory(Skewed).seed_data(SEED)
    expected = (task.test.tensors[1] - task.train.tensors[1].median()).abs().mean().item()
    assert yardstick_scores(RunFactory(Skewed), SEED)[0] == pytest.approx(expected, rel=1e-3)


class NamedOutputs(Small):
    def forward(self, model, x):
        return {"mean": model(x)}


class NoMinimum(Small):
    def criterion(self, output, y):
        return -output.sum(1)


class RefusingMetric(Small):
    def metric(self, output, y):
        raise RuntimeError("only for my own model")


class NanMetric(Small):
    def metric(self, output, y):
        return output.sum(1) * torch.nan


@pytest.mark.parametrize("odd", [NamedOutputs, NoMinimum, RefusingMetric, NanMetric])
def test_an_odd_track_has_no_yardsticks_and_raises_nothing(odd):
    assert yardstick_scores(RunFactory(odd), SEED) == (None, None)


def test_inputs_that_are_not_one_real_tensor_have_only_a_constant():
    class Named(Small):
        def data(self, seed):
            return rb.Data(*(({"input": x}, y) for x, y in super().data(seed)))

    assert yardstick_scores(RunFactory(Named), SEED) == (yardstick_scores(RunFactory(Small), SEED)[0], None)


@pytest.mark.parametrize(("width", "most"), [(3, MAX_EXAMPLES), (10_000, 400)])
def test_a_huge_dataset_is_sampled_from_end_to_end(width, most):
    read = []

    class Huge(Dataset):
        def __len__(self):
            return 10**9

        def __getitem__(self, position):
            read.append(position)
            return torch.full((width,), position / 1e9), torch.tensor([position / 1e9])

    class Streamed(Small):
        def data(self, seed):
            return rb.Data(Huge(), Huge(), Huge())

        def model(self):
            return nn.Linear(width, 1)

    constant, linear = yardstick_scores(RunFactory(Streamed), SEED)
    assert len(read) <= 3 * most + 8
    assert constant == pytest.approx(1 / 12, rel=0.01)
    assert linear < 1e-6
