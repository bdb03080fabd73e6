"""`--log-to` as the loggers' own readers see it. MLflow and W&B are tested where they are installed."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import polars as pl
import pytest

import raybench as rb

SWEEP = ("clip", "--track", "tabular", "--seeds", "2", "--tune-seeds", "1", "--budget", "1")
LOCAL_ONLY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs `pip install {package}`")


def swept(folder, logger):
    """Return each run's config, with the facts that loggers add to it, and its curves, by its id."""
    command = [sys.executable, "-m", "raybench", "sweep", *SWEEP, "--log-to", logger, "--lake", "lake"]
    env = {k: v for k, v in os.environ.items() if not k.startswith(("MLFLOW_", "WANDB_"))} | LOCAL_ONLY
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "has stopped" not in done.stderr, done.stderr
    lake, runs = rb.Lake(folder / "lake"), {}
    for row in lake.scan("runs").collect().iter_rows(named=True):
        config = json.loads(row["config"]) | {key: row[key] for key in ("arm", "phase", "seed")}
        curves = lake.curves.filter(pl.col("run_id") == row["run_id"]).collect()
        runs[row["run_id"]] = (
            config,
            {c["name"]: (c["step"], c["value"]) for c in curves.iter_rows(named=True)},
        )
    kinds = {(config["arm"], config["phase"]) for config, _ in runs.values()}
    assert kinds == {(arm, phase) for arm in ("baseline", "clip") for phase in ("tune", "confirm")}
    return runs


def check_curves(curves, points_of):
    steps, values = curves["val_metric"]
    assert [point.step for point in points_of("val_metric")] == steps
    assert [point.value for point in points_of("val_metric")] == pytest.approx(values)
    # A run that lasts over a second gives the start of this curve as it trains, from single batches.
    assert points_of("train_loss")[-1].step == curves["train_loss"][0][-1]


@pytest.mark.slow
@needs("tensorboard")
def test_tensorboard_shows_both_arms_curves_under_their_configs(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    runs = swept(tmp_path, "tensorboard")
    for file in tmp_path.glob("lake/logs/**/events.out.tfevents.*"):
        events = EventAccumulator(str(file)).Reload()
        started = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
        hparams = parse_session_start_info_plugin_data(started).hparams
        shown = {knob: getattr(value, value.WhichOneof("kind")) for knob, value in hparams.items()}
        config, curves = runs.pop(shown["run_id"])
        assert config.items() <= shown.items()
        assert f"/{config['arm']}/{config['phase']}/" in str(file)
        check_curves(curves, lambda name, events=events: events.Scalars(f"ray/tune/{name}"))
    assert not runs


@pytest.mark.slow
@needs("mlflow")
def test_a_local_mlflow_store_shows_both_arms_curves_under_their_configs(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    runs = swept(tmp_path, "mlflow")
    client = MlflowClient(f"sqlite:///{tmp_path}/lake/logs/mlflow.db")
    for run in client.search_runs([client.get_experiment_by_name("raybench").experiment_id]):
        config, curves = runs.pop(run.data.params["run_id"])
        assert {knob: str(value) for knob, value in config.items()}.items() <= run.data.params.items()
        assert run.info.status == "FINISHED"
        check_curves(curves, lambda name, run=run: client.get_metric_history(run.info.run_id, name))
    assert not runs


@pytest.mark.slow
@needs("wandb")
def test_wandb_offline_writes_a_run_for_each(tmp_path):
    runs = swept(tmp_path, "wandb")
    written = [file.read_bytes() for file in tmp_path.glob("lake/logs/**/offline-run-*/*.wandb")]
    assert len(written) == len(runs)
    for run_id in runs:
        assert any(run_id.encode() in content and b"val_metric" in content for content in written)
