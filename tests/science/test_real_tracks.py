"""The tracks that read or generate outside data, and `lorenz`, each against an independent source."""

import gzip
import random
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from science.support import SEED, names_in, track
from scipy.integrate import solve_ivp

import raybench as rb
from raybench.builtin_files import builtin_files
from raybench.inputs.descriptions import with_file_hashes
from raybench.plugins.describe import describe_file
from raybench.plugins.loading import load_file
from raybench.training.factory import RunFactory

FASHION_FILES = {
    "train-images-idx3-ubyte": (60_000, 28, 28),
    "train-labels-idx1-ubyte": (60_000,),
    "t10k-images-idx3-ubyte": (10_000, 28, 28),
    "t10k-labels-idx1-ubyte": (10_000,),
}


@pytest.fixture
def copied(tmp_path, monkeypatch):
    """A file is imported once, so each setting of the variables needs its own copy of the track."""

    def copy(name, **variables):
        for variable, value in variables.items():
            monkeypatch.setenv(variable, str(value))
        path = tmp_path / f"copy_{len(list(tmp_path.iterdir()))}.py"
        path.write_bytes(builtin_files("tracks")[name].read_bytes())
        return str(path)

    return copy


def splits_of(path, seed=SEED):
    task = RunFactory(load_file(path)[0]).seed_data(seed)
    return [split.tensors for split in (task.train, task.val, task.test)]


def test_lorenz_follows_scipys_solution_of_the_equations(monkeypatch):
    lorenz = names_in(track("lorenz"))
    monkeypatch.setattr(lorenz, "NOISE", 0)
    x, y = lorenz.orbits(40)
    paths = torch.cat([x, y], 1).view(40, 5, 3).numpy() * 8.5 + [0, 0, 23.5]

    def slope(_, s):
        return 10 * (s[1] - s[0]), 28 * s[0] - s[0] * s[2] - s[1], s[0] * s[1] - 8 * s[2] / 3

    times = [0, 0.05, 0.1, 0.15, 0.65]
    exact = [solve_ivp(slope, (0, 0.65), path[0], t_eval=times, rtol=1e-7).y.T for path in paths]
    assert np.quantile(abs(paths - exact).max((1, 2)), 0.9) < 0.3


def test_mnist1d_is_what_its_generator_makes_and_leaves_the_global_generators_alone():
    signals = names_in(track("mnist1d")).signals
    signals.cache_clear()
    np.random.seed(1)
    random.seed(1)
    x, y = signals()
    assert (np.random.rand(), random.random()) == (np.random.RandomState(1).rand(), random.Random(1).random())
    assert y.bincount().tolist() == [600] * 10

    from mnist1d.data import get_dataset_args, make_dataset

    settings = get_dataset_args()
    settings.num_samples, settings.train_split = 10, 1
    made = make_dataset(settings)
    # Both begin with the same zero, and each is standardised on its own examples.
    first = torch.tensor(made["x"][made["y"] == 0])
    assert torch.cat([first, x[y == 0, 0]]).corrcoef()[0, 1:].max() == pytest.approx(1)


def test_fashion_mnist_has_its_published_classes_and_first_labels():
    fashion = track("fashion_mnist")
    x, y = names_in(fashion).pictures(*fashion.files)
    assert y.bincount().tolist() == [7000] * 10
    assert (y[:5].tolist(), y[60_000:60_005].tolist()) == ([9, 0, 0, 3, 0], [9, 2, 1, 1, 6])
    trousers, pullovers = (x[60_000:][y[60_000:] == label].float().mean((0, 1, 2)) for label in (1, 2))
    assert trousers[6] < pullovers[6] / 10


def write_fashion(folder, packed):
    """Write blank pictures with one pixel that gives away the label."""
    for name, shape in FASHION_FILES.items():
        values = np.zeros(shape, np.uint8)
        values.reshape(shape[0], -1)[:, 0] = np.arange(shape[0]) % 7
        content = struct.pack(f">{len(shape) + 1}I", 0x800 + len(shape), *shape) + values.tobytes()
        if packed:
            (folder / f"{name}.gz").write_bytes(gzip.compress(content, 1))
        else:
            (folder / name).write_bytes(content)


@pytest.mark.parametrize("packed", [False, True])
def test_fashion_mnist_reads_a_folder_and_names_a_damaged_file(packed, copied, tmp_path):
    write_fashion(tmp_path, packed)
    for x, y in splits_of(copied("fashion_mnist", FASHION_MNIST_DIR=tmp_path)):
        assert torch.equal((x[:, 0, 0, 0] * 90 + 72.9).round().long(), y)
    (damaged,) = tmp_path.glob("train-images*")
    for content in (damaged.read_bytes()[:5000], b"<html>Not found</html>"):
        damaged.write_bytes(content)
        with pytest.raises(rb.InputError, match=damaged.name):
            splits_of(copied("fashion_mnist"))


@pytest.mark.parametrize(
    ("name", "variables", "cause", "fix"),
    [
        ("fashion_mnist", {"FASHION_MNIST_DIR": "/no/such/folder"}, "holds no train-images", "apt install"),
        ("fashion_mnist", {"FASHION_MNIST_DIR": "data"}, "not an absolute path", "apt install"),
        ("byte_gpt", {"BYTE_GPT_TEXT": ""}, "BYTE_GPT_TEXT is not set", "BYTE_GPT_TEXT="),
        ("byte_gpt", {"BYTE_GPT_TEXT": "book.txt"}, "not the absolute path of a file", "$PWD"),
        ("byte_gpt", {"BYTE_GPT_TEXT": "/no/such/book.txt"}, "not the absolute path of a file", "$PWD"),
    ],
)
def test_missing_data_is_named_with_the_fix(name, variables, cause, fix, copied):
    with pytest.raises(rb.InputError, match=cause) as caught:
        load_file(copied(name, **variables))
    assert fix in caught.value.fix


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "too short"),
        (b"word " * 600, "too short"),
        (("word " * 2000).encode("utf-16"), "UTF-16"),
        (gzip.compress(random.Random(0).randbytes(9000), mtime=0), "compressed"),
    ],
    ids=["empty", "short", "utf-16", "gzip"],
)
def test_byte_gpt_refuses_what_is_not_a_usable_text(content, cause, copied, tmp_path):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(rb.InputError, match=cause):
        splits_of(copied("byte_gpt", BYTE_GPT_TEXT=tmp_path / "text"))


def test_byte_gpt_puts_each_byte_in_one_split_and_predicts_the_next(copied, tmp_path):
    lines = [f"é{number:030}\n".encode() for number in range(200)]
    (tmp_path / "text").write_bytes(b"".join(lines) + b"left over")
    splits = splits_of(copied("byte_gpt", BYTE_GPT_TEXT=tmp_path / "text"))
    assert [len(x) for x, _ in splits] == [160, 20, 20]
    assert all(torch.equal(x[:, 1:], y[:, :-1]) for x, y in splits)
    windows = [bytes(row) for x, y in splits for row in torch.cat([x, y[:, -1:]], 1).tolist()]
    assert sorted(windows) == lines


def test_the_gpt_cannot_see_the_byte_that_it_predicts():
    factory = RunFactory(track("byte_gpt"))
    model, x = factory.initial_model(SEED), factory.seed_data(SEED).train[:4].x
    changed = x.clone()
    changed[:, 7] += 1
    assert (model(x) != model(changed)).any(2).any(0).tolist() == [False] * 7 + [True] * 25


def test_a_tracks_id_follows_the_content_of_its_data(copied, tmp_path):
    write_fashion(tmp_path, packed=True)
    (tmp_path / "text").write_text("word " * 2000)
    paths = {
        copied("byte_gpt", BYTE_GPT_TEXT=tmp_path / "text"): tmp_path / "text",
        copied("fashion_mnist", FASHION_MNIST_DIR=tmp_path): tmp_path / "t10k-labels-idx1-ubyte.gz",
    }
    for path, data in paths.items():
        _, (described,), _ = describe_file(path)
        first, content = with_file_hashes(described).id, Path(data).read_bytes()
        data.write_bytes(content[:-1] + b"!")
        assert with_file_hashes(described).id != first
        data.write_bytes(content)
        assert with_file_hashes(described).id == first
