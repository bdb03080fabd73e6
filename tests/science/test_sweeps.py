"""Signatures and the documented examples, through real sweeps."""

import re
from pathlib import Path

import polars as pl
import pytest
from science.support import SEED

import raybench as rb
from raybench.jobs import RunSpec
from raybench.plugins.loading import load_file
from raybench.training.factory import RunFactory
from raybench.training.reference import train_run

DOCS = Path(__file__).parents[2] / "docs"
QUICK = {"seeds": 8, "tune_seeds": 1, "engine": "reference", "workers": 1, "quiet": True}


def example(page, folder, name):
    """The first Python block of a page, saved as a file."""
    text = (DOCS / page).read_text(encoding="utf-8")
    (folder / name).write_text(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], encoding="utf-8")
    return folder / name


def test_the_documented_predictions_get_their_statuses_and_land_in_the_lake(tmp_path):
    sphere, lake = example("signatures.md", tmp_path, "sphere.py"), tmp_path / "lake"
    grid = {"lr": [0.03], "weight_decay": [0.0], "epochs": [2]}
    (document,) = rb.sweep(sphere, grid=grid, lake=lake, **QUICK).documents
    predictions = document["bench_report"]["mechanism_signature"]["predictions"]
    assert [(p["kind"], p["status"], p["baseline_status"]) for p in predictions[:5]] == [
        ("bound", "confirmed", "refuted"),
        ("monotone", "confirmed", "refuted"),
        ("invariant", "confirmed", "refuted"),
        ("match", "confirmed", "refuted"),
        ("trend", "confirmed", "confirmed"),
    ]
    (message,) = [finding["message"] for finding in document["findings"] if finding["code"] == "not_specific"]
    assert [p["name"] for p in predictions if p["name"] in message] == ["still learns"]

    measurements = pl.read_parquet(lake / "measurements/**/*.parquet")
    assert measurements["status"].to_list() == ["ok"] * (6 * 2 * 8)
    gaps = measurements.filter(prediction="overfits less", arm="baseline").sort("seed")
    assert gaps["value"].to_list() == predictions[5]["baseline"]


def test_the_documented_track_learns(tmp_path):
    (spirals,) = load_file(example("tracks.md", tmp_path, "spirals.py"))
    assert train_run(RunFactory(spirals), RunSpec("", {"lr": 0.03}, SEED), score_test=True).test_metric > 0.9


@pytest.mark.slow
def test_the_five_source_ideas_get_five_verdicts_and_five_signatures(tmp_path):
    names = [
        "greedy_growth",
        "quadrature_whitening",
        "tikhonov_damping",
        "lyapunov_regularizer",
        "schur_trust_adam",
    ]
    grid = {"lr": [0.01], "weight_decay": [0.0], "atoms": [16], "tau": [1e-6], "eps0": [0.01]}
    documents = rb.sweep(*names, grid=grid, lake=tmp_path, **QUICK).documents
    assert [document["idea"] for document in documents] == names
    for document in documents:
        assert document["system_judged"]
        signature = document["bench_report"]["mechanism_signature"]
        assert signature["status"] != "undeclared"
        assert all(None not in p["idea"] and len(p["idea"]) == 8 for p in signature["predictions"])
