"""Tracks over users' datasets, in this process."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import raybench as rb
from raybench.builtin_files import builtin_files
from raybench.jobs import RunSpec
from raybench.plugins.loading import load_file
from raybench.training.factory import RunFactory
from raybench.training.failures import failure
from raybench.training.reference import train_run

CPU = torch.device("cpu")


class Tokens:
    """As a Hugging Face dataset is: no torch Dataset, and dicts of plain lists."""

    def __init__(self, size, ragged=False):
        self.size, self.ragged, self.reads = size, ragged, 0

    def __len__(self):
        return self.size

    def __getitem__(self, i):
        ids = [i % 7, 1, 2, 3][: 2 + i % 3 if self.ragged else 3]
        return {"ids": ids, "weight": 0.5, "label": i % 7 % 2}

    def __getitems__(self, positions):
        self.reads += 1
        return [self[i] for i in positions]


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Embedding(7, 6).requires_grad_(False)
        self.head = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))

    def forward(self, ids, weight):
        return self.head(self.frozen(ids).sum(1) * weight[:, None])


class Words(rb.Track):
    task, epochs, batch_size, size, ragged = "classification", 3, 8, 32, False

    def data(self, seed):
        return rb.Data(*(Tokens(self.size, self.ragged) for _ in range(3)))

    def model(self):
        return Bag()

    def criterion(self, output, y):
        return nn.functional.cross_entropy(output, y, reduction="none")


def trained(track, idea=rb.Intervention, **knobs):
    return train_run(RunFactory(track, idea), RunSpec("", {"lr": 0.03, **knobs}, 0), score_test=True)


def test_dict_examples_become_keywords_and_a_target():
    dataset = Tokens(10**12)
    x, y, _ = rb.Split(dataset, CPU)[[3, 10**11]]
    assert x["ids"].tolist() == [[3, 1, 2], [10**11 % 7, 1, 2]] and x["weight"].dtype == torch.float32
    assert y.tolist() == [1, 1] and dataset.reads == 1


def test_a_memory_map_is_read_only_where_asked(tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float64, (1000, 4))
    rows[7] = 7

    class Mapped(Dataset):
        def __len__(self):
            return len(rows)

        def __getitem__(self, i):
            return rows[i, :2], rows[i, 2], rows[i, 3]

    (first, second), y, _ = rb.Split(Mapped(), CPU)[[7, 8]]
    assert first.tolist() == [[7, 7], [0, 0]] and second.tolist() == y.tolist() == [7, 0]
    assert first.dtype == y.dtype == torch.float32
    first += 1
    assert rows[7, 0] == 7


def test_arrays_and_dicts_serve_as_whole_splits():
    x, y, _ = rb.Split({"a": np.ones((4, 2)), "labels": torch.arange(4)}, CPU)[1:3]
    assert x["a"].dtype == torch.float32 and y.tolist() == [1, 2]
    assert rb.Split((torch.ones(4, 2).double(), np.arange(4)), CPU)[0].x.dtype == torch.float64


def test_a_tensor_dataset_is_read_as_its_tensors_unless_it_is_collated():
    whole = TensorDataset(torch.arange(10.0), torch.arange(10))
    part = Subset(Subset(whole, range(4, 10)), [5, 0, 2])
    assert rb.Split(part, CPU).tensors[1].tolist() == [9, 4, 6]
    doubled = rb.Split(
        part, CPU, own_collate=lambda examples: [2 * torch.stack(t) for t in zip(*examples, strict=True)]
    )
    assert doubled[:].y.tolist() == [18, 8, 12]


def test_splits_that_cannot_be_paired_are_refused():
    with pytest.raises(rb.InputError, match="give its `dataset`"):
        rb.Split(DataLoader(Tokens(4)), CPU)
    with pytest.raises(rb.InputError, match="keys a, b: which is the target"):
        rb.Split([{"a": 1, "b": 2}] * 3, CPU)[0]


def test_ragged_examples_need_a_collate_and_train_with_one():
    class Ragged(Words):
        ragged = True

    class Padded(Ragged):
        def collate(self, examples):
            return super().collate([{**e, "ids": [*e["ids"], 0, 0][:4]} for e in examples])

    with pytest.raises(RuntimeError) as raised:
        trained(Ragged)
    assert "collate(self, examples)" in failure(raised.value).detail
    assert trained(Padded).status == "ok"


def test_a_last_batch_of_one_under_batch_norm_is_explained():
    with pytest.raises(ValueError) as raised:
        trained(type("Odd", (Words,), {"size": 33}))
    assert "batch_size" in failure(raised.value).detail


@pytest.mark.parametrize(
    "name",
    [
        "adamw",
        "clip",
        "curriculum",
        "dropout",
        "gelu",
        "label_smoothing",
        "lion",
        "lookahead",
        "muon",
        "sam",
        "sgd_momentum",
        "warmup",
        "weight_ema",
    ],
)
def test_built_in_ideas_train_with_dict_batches_batch_norm_and_frozen_weights(name):
    [idea] = load_file(builtin_files("interventions")[name])
    knobs = {knob: getattr(axis, "values", axis)[0] for knob, axis in idea.space.items()}
    result = trained(Words, idea, **knobs)
    assert result.status == "ok" and result.steps == 12
