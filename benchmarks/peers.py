"""Whole commands on every core: `raybench sweep` against peers that train the very runs that it trained.

    python benchmarks/peers.py [--ideas 1 5 50] [--repeats 3] [--sample 96] [--json FILE]

Each sweep has default flags, an empty lake and an empty cache. `multiprocessing.Pool` is timed at every size
and the other peers at the largest. With more runs than twice `--sample`, a peer trains a random sample of
them, and each run left out is charged at the rate that the peer reached once it had started up.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl
import psutil
from peers_losses import NAMES

HERE = Path(__file__).parent
PEERS = {"pool": 1, "tune": 1, "optuna": 0.5, "loop": 0.25}
"""With the share of the sample that each trains."""

IDEA = """import peers_losses
import raybench as rb


class Idea(rb.Intervention):
    name = "{name}"
    space = {{"strength": peers_losses.STRENGTHS}}

    def loss(self, run, batch):
        return peers_losses.loss("{name}", run.hp.strength, run.model, run.model(batch.x), batch.y)
"""


def largest_worker(command: psutil.Process) -> int:
    """The resident bytes of the largest process that trains."""
    sizes = [0]
    with suppress(psutil.Error):
        for process in command.children(recursive=True):
            with suppress(psutil.Error):
                if "raybench.execution.sandbox.server" in process.cmdline():
                    sizes.append(process.memory_info().rss)
    return max(sizes)


def sweep(names: list[str], folder: Path) -> tuple[dict[str, Any], list[dict]]:
    """Its figures, and the runs that it trained."""
    shutil.copy(HERE / "peers_losses.py", folder)
    for name in names:
        (folder / f"{name}.py").write_text(IDEA.format(name=name))
    command = [sys.executable, "-m", "raybench", "sweep", *(f"{name}.py" for name in names)]
    environment = {
        **os.environ,
        "XDG_CACHE_HOME": str(folder / "cache"),
    }
    environment["RAYBENCH_LAKE"] = str(folder / "lake")
    started, peak = time.perf_counter(), 0
    with (folder / "log").open("w") as log:
        process = psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, largest_worker(process))
            with suppress(psutil.TimeoutExpired):
                process.wait(1)
    seconds = time.perf_counter() - started
    if process.returncode:
        sys.exit((folder / "log").read_text())
    table = pl.scan_parquet(folder / "lake/runs/**/*.parquet").unique("run_id").sort("run_id").collect()
    runs = [{**run, "config": json.loads(run["config"])} for run in table["arm", "config", "seed"].to_dicts()]
    in_lanes = (table["engine"] == "lanes").sum()
    return {"seconds": seconds, "runs": len(runs), "in_lanes": in_lanes, "worker_mb": peak >> 20}, runs


def peer_seconds(peer: str, runs: list[dict], sample: int, folder: Path) -> float:
    chosen = runs if len(runs) <= 2 * sample else random.Random(0).sample(runs, int(sample * PEERS[peer]))
    (folder / "runs.json").write_text(json.dumps(chosen))
    command = [sys.executable, str(HERE / "peers_runners.py"), peer, str(folder / "runs.json")]
    started = time.perf_counter()
    done = subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stderr)
    ended = json.loads(done.stdout.splitlines()[-1])
    assert len(ended) == len(chosen)
    # The first quarter holds the start-up, and in the last runs some cores are idle.
    steady = ended[len(ended) // 4 : -2]
    return seconds + (len(runs) - len(chosen)) * (steady[-1] - steady[0]) / (len(steady) - 1)


def measure(ideas: int, peers: list[str], repeats: int, sample: int) -> dict[str, Any]:
    # Eleven apart, so that a few ideas have errors and penalties as varied as all fifty.
    names = [NAMES[k * 11 % len(NAMES)] for k in range(ideas)]
    trials = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            trial, runs = sweep(names, Path(folder))
            for peer in peers:
                trial[peer] = peer_seconds(peer, runs, sample, Path(folder))
                trial[f"{peer}_ratio"] = trial[peer] / trial["seconds"]
        print(f"  {ideas} ideas:", {key: round(value, 1) for key, value in trial.items()}, file=sys.stderr)
        trials.append(trial)
    return {"ideas": ideas, **{key: statistics.median(trial[key] for trial in trials) for key in trials[0]}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ideas", type=int, nargs="+", default=[1, 5, 50], choices=range(1, 51), metavar="N")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sample", type=int, default=96)
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    rows = []
    for ideas in options.ideas:
        peers = [peer for peer in options.peers if peer == "pool" or ideas == max(options.ideas)]
        rows.append(row := measure(ideas, peers, options.repeats, options.sample))
        print(
            f"{ideas} ideas, {row['runs']} runs ({row['in_lanes']} in lanes): {row['seconds']:.1f} s, "
            f"largest worker {row['worker_mb']} MB"
        )
        for peer in peers:
            print(f"  {peer:7}{row[peer]:7.0f} s {row[f'{peer}_ratio']:5.1f}×", flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
