"""Packs of lanes share the lake's files, and none of their runs is lost by the wait."""

import polars as pl
import pytest

import raybench as rb
from benchmarks.simulation import Idea, SimulatedExecutor, World, sweep
from raybench.engine import store


class StoppedAfterFourPacks(SimulatedExecutor):
    def wait(self, timeout):
        if len(self.packs) == 4:
            raise KeyboardInterrupt
        updates = super().wait(timeout)
        self.packs += [update for update in updates if update.events]
        return updates


@pytest.mark.parametrize(("seconds", "files"), [(0, 4), (3600, 1)])
def test_an_interrupted_sweep_writes_the_runs_that_it_held(tmp_path, monkeypatch, seconds, files):
    monkeypatch.setattr(store, "HELD_SECONDS", seconds)
    monkeypatch.setattr("raybench.engine.session.HEARTBEAT_SECONDS", 3600)
    executor = StoppedAfterFourPacks(World(0), [Idea("null")])
    executor.packs = []
    with pytest.raises(KeyboardInterrupt):
        sweep(executor, rb.Lake(tmp_path))
    assert sorted(pl.read_parquet(tmp_path / "runs")["run_id"]) == sorted(executor.trained)
    assert len(list((tmp_path / "runs").iterdir())) == files
