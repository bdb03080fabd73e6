"""Whole sweeps on a real GPU."""

import pytest
import torch

import raybench as rb

pytest.importorskip("ray")

IDEAS = """
import torch
import raybench as rb

class Draws(rb.Intervention):
    def gradients(self, run):
        torch.randn(5, device=run.device), torch.rand(3, device=run.device, generator=run.generator)
"""


def test_a_shared_gpu_gives_the_numbers_of_a_whole_one(tmp_path):
    (file := tmp_path / "draws.py").write_text(IDEAS)
    whole, shared = (
        rb.sweep("gelu", file, seeds=8, lake=tmp_path / str(share), gpus_per_trial=share, quiet=True)
        for share in (1, 0.25)
    )
    assert [document["practical_verdict"] for document in whole] == ["helps", "no effect"]
    assert set(whole.runs["device"]) == set(shared.runs["device"]) == {"cuda"}
    assert (
        whole.pairs.drop("sweep_id")
        .sort("idea", "seed")
        .equals(shared.pairs.drop("sweep_id").sort("idea", "seed"))
    )
    assert rb.replay(whole.runs["run_id"][0], lake=whole.lake)["replayed"]["status"] == "ok"
    assert not torch.are_deterministic_algorithms_enabled(), "a replay must leave torch as it was"
