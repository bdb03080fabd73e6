"""Probes of a trained model look at the confirmation run itself."""

from collections import Counter
from pathlib import Path

import pytest
import torch

import raybench as rb

SOURCE = """
import os, torch, raybench as rb

class Slow(rb.Track):
    steps, batch_size, grid = 3, 8, {"lr": [0.1]}
    def data(self, seed): return rb.Data(*[(x := torch.randn(16, 2), x.sum(1)) for _ in range(3)])
    def model(self): return torch.nn.Linear(2, 1)
    def criterion(self, output, y): return (output[:, 0] - y) ** 2
    def optimizer(self, run, model):
        with open(os.environ["STARTS"], "a") as file:
            print(run.seed, file=file)
        model.bias.requires_grad_(False)
        return super().optimizer(run, model)

def length(run): return run.model.weight.norm()

class Halves(rb.Intervention):
    track = Slow
    predictions = [rb.Contrast("shorter", length, direction="lower")]
    def predictor(self, run):
        run.model.weight.data /= 2
        return run.model
"""


def test_a_run_that_is_trained_alone_is_probed_without_a_replay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STARTS", str(tmp_path / "starts"))
    Path("halves.py").write_text(SOURCE)
    # Under a budget each run is trained alone, as a long one is.
    options = {"seeds": 6, "tune_seeds": 1, "engine": "reference", "max_runs": 200, "workers": 1}
    rb.sweep("halves.py", **options, keep_trained=True, lake="lake", quiet=True)
    lake, starts = rb.Lake("lake"), Counter(Path("starts").read_text().split())
    probed = lake.measurements.filter(status="ok").collect()
    assert probed.height == 12 and {starts[str(seed)] for seed in probed["seed"]} == {2}
    for run_id, value in probed.select("run_id", "value").iter_rows():
        kept = torch.load(f"lake/weights/{run_id}.trained.pt")
        assert list(kept) == ["weight"] and kept["weight"].norm().item() == pytest.approx(value)
