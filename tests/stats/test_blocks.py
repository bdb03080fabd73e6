import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from torch import nn

import raybench as rb
from raybench.jobs import RunSpec
from raybench.stats.blocks import block_positions
from raybench.training.factory import RunFactory
from raybench.training.reference import train_run

SORTED = np.repeat([2, 0, 1], [60, 200, 40])


def listed(blocks):
    return [block.tolist() for block in blocks]


@pytest.mark.parametrize("targets", [SORTED, SORTED[:, None] * 1.0, np.eye(3)[SORTED]])
def test_a_set_sorted_by_class_is_cut_as_scikit_learn_stratifies_it(targets):
    folds = StratifiedKFold(20).split(SORTED, SORTED)
    assert listed(block_positions(300, targets)) == [fold.tolist() for _, fold in folds]


@pytest.mark.parametrize(
    "targets",
    [None, np.linspace(0, 1, 300), np.arange(300) // 50 % 2, np.arange(300) // 10, np.ones((300, 4))],
    ids=["unknown", "a trend", "regimes that return", "a growing count", "several targets"],
)
def test_any_other_set_keeps_its_neighbours_together(targets):
    assert listed(block_positions(300, targets)) == np.arange(300).reshape(20, 15).tolist()


def test_many_sorted_classes_are_spread_if_the_task_is_classification():
    labels = np.arange(1000) // 20
    assert all(len(set(labels[block])) == 50 for block in block_positions(1000, labels, classes=True))


@pytest.mark.parametrize("sizes", [(1, 1), (3, 4), (7, 500), (33, 21, 1)])
def test_every_example_is_in_one_block_and_no_block_is_empty(sizes):
    blocks = block_positions(sum(sizes), np.repeat(range(len(sizes)), sizes))
    assert sorted(np.concatenate(blocks)) == list(range(sum(sizes)))
    assert min(map(len, blocks)) > 0


@pytest.mark.parametrize("as_dataset", [False, True])
def test_auc_exists_on_every_block_of_a_sorted_test_set(as_dataset):
    y = (torch.arange(200) >= 120).float()
    x = torch.randn(200, 1, generator=torch.Generator().manual_seed(0)) + y[:, None]

    class Ranked(rb.Track):
        epochs, batch_size, lower_is_better = 1, 4, False

        def data(self, seed):
            return rb.Data((x[::20], y[::20]), (x, y), list(zip(x, y, strict=True)) if as_dataset else (x, y))

        def model(self):
            model = nn.Linear(1, 1)
            nn.init.ones_(model.weight)
            return model

        def criterion(self, output, y):
            return (output[:, 0] - y).square()

        def metric(self, output, y):
            return torch.stack([y, output[:, 0]], 1)

        def summarise(self, scores):
            return roc_auc_score(*scores.T)

    result = train_run(RunFactory(Ranked), RunSpec("", {"lr": 1e-4}, 0), score_test=True)
    expected = [roc_auc_score(y[fold], x[fold, 0]) for _, fold in StratifiedKFold(20).split(x, y)]
    assert result.test_blocks == pytest.approx(expected)
