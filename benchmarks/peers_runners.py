"""The peers of peers.py, each a whole command that trains a list of runs on every core that it can use.

    python benchmarks/peers_runners.py PEER RUNS.json

It prints the time at which each run ended.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import peers_losses
import torch
from training_plain import Changes, plain_run

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def train(run: dict[str, Any]) -> dict[str, float]:
    def loss(config: dict, model: Any, output: Any, y: Any, epoch: int) -> Any:
        return peers_losses.loss(run["arm"], config, model, output, y)

    torch.set_num_threads(1)
    changes = Changes() if run["arm"] == "baseline" else Changes(loss=loss)
    return {"metric": plain_run("tabular", changes, run["config"], run["seed"]), "ended": time.time()}


def warm_before_forking() -> None:
    torch.optim.Adam([torch.zeros(1)])


def loop(runs: list[dict]) -> list[dict]:
    return [train(run) for run in runs]


def pool(runs: list[dict]) -> list[dict]:
    warm_before_forking()
    with multiprocessing.get_context("fork").Pool(CORES) as workers:
        return list(workers.imap_unordered(train, runs))


def optuna(runs: list[dict]) -> list[dict]:
    """A process for each core, sharing a journal, since Optuna's own `n_jobs` are threads."""
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    def objective(trial: Any) -> float:
        result = train(runs[trial.number])
        trial.set_user_attr("ended", result["ended"])
        return result["metric"]

    def study() -> Any:
        storage = JournalStorage(JournalFileBackend(f"{folder}/journal"))
        return optuna.create_study(study_name="runs", storage=storage, load_if_exists=True)

    def work(core: int) -> None:
        study().optimize(objective, n_trials=len(runs[core::CORES]))

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warm_before_forking()
    with tempfile.TemporaryDirectory() as folder:
        study()
        workers = [multiprocessing.get_context("fork").Process(target=work, args=(k,)) for k in range(CORES)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        return [trial.user_attrs for trial in study().trials]


def tune(runs: list[dict]) -> list[dict]:
    """A trial for each run, with actors reused and no log files. Ray is sealed as raybench seals it."""
    from raybench.execution.ray.link import QUIET, sealed

    os.environ.update(QUIET | sealed(), PYTHONPATH=str(Path(__file__).parent))
    # That setting suits raybench's own scheduler. Tune's default is quicker here.
    del os.environ["TUNE_MAX_PENDING_TRIALS_PG"]
    import ray
    from ray._private.node import Node
    from ray.tune import RunConfig, TuneConfig, Tuner, grid_search

    assert hasattr(Node, "start_api_server")
    Node.start_api_server = lambda *_, **__: None
    with tempfile.TemporaryDirectory(prefix="rb-") as folder:
        ray.init(
            address="local", num_cpus=CORES, include_dashboard=False, log_to_driver=False, _temp_dir=folder
        )
        try:
            results = Tuner(
                lambda config: train(runs[config["run"]]),
                param_space={"run": grid_search(list(range(len(runs))))},
                tune_config=TuneConfig(reuse_actors=True),
                run_config=RunConfig(storage_path=folder, verbose=0),
            ).fit()
            return [result.metrics for result in results]
        finally:
            ray.shutdown()


if __name__ == "__main__":
    peer = {"loop": loop, "pool": pool, "optuna": optuna, "tune": tune}[sys.argv[1]]
    print(json.dumps(sorted(result["ended"] for result in peer(json.loads(Path(sys.argv[2]).read_text())))))
