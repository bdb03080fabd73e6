"""Times `raybench sweep` as a whole command on every core, against peers that train the same runs.

    python benchmarks/peers.py [--cases NAME...] [--peers NAME...] [--repeats 3] [--sample 64] [--json FILE]

Each sweep has an empty lake and an empty cache. The peer `reference` is the same command with
`--engine reference`. The others only train the runs that the sweep chose. If those are more than four times
`--sample`, such a peer trains a random sample, and each run left out is charged at the rate that it reached
once it had started up. The table then calls its time extrapolated. `--sample 0` trains them all.
"""

import argparse
import compileall
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from peers_cases import CASES, Case

from raybench.builtin_files import PACKAGE

HERE = Path(__file__).parent
PEERS = {
    "pool": "`multiprocessing.Pool`",
    "tune": "Ray Tune with actor reuse",
    "optuna": "Optuna, a process for each core",
    "loop": "A plain loop, on one core",
    "reference": "`--engine reference`",
}
HEADING = """\
| Sweep | Runs | In lanes | Seconds | Peer | Its seconds | raybench is faster by | Range |
|---|---|---|---|---|---|---|---|"""


class Swept(NamedTuple):
    """The time of a sweep, and the runs that it trained."""

    seconds: float
    runs: list[dict[str, Any]]


def timed(command: list[str], folder: Path, **variables: str) -> tuple[float, str]:
    """Return the seconds that a command takes, and what it prints."""
    started = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return seconds, done.stdout


def sweep(case: Case, *flags: str) -> Swept:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(HERE / "peers_losses.py", folder)
        for file, source in case.files.items():
            (folder / file).write_text(source)
        command = [sys.executable, "-m", "raybench", "sweep", *case.files, *case.flags.split(), *flags]
        seconds, _ = timed(command, folder, XDG_CACHE_HOME=f"{folder}/cache", RAYBENCH_LAKE=f"{folder}/lake")
        table = pl.scan_parquet(folder / "lake/runs/**/*.parquet").unique("run_id").sort("run_id").collect()
    runs = table["arm", "config", "seed", "engine"].to_dicts()
    return Swept(seconds, [{**run, "config": json.loads(run["config"])} for run in runs])


def peer_seconds(peer: str, runs: list[dict[str, Any]], sample: int) -> tuple[float, int]:
    """Return a peer's time for these runs, and how many of them it really trained."""
    chosen = random.Random(0).sample(runs, sample) if 0 < 4 * sample < len(runs) else runs
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "runs.json").write_text(json.dumps(chosen))
        command = [sys.executable, str(HERE.resolve() / "peers_runners.py"), peer, "runs.json"]
        seconds, printed = timed(command, Path(folder), OMP_NUM_THREADS="1")
    ended = json.loads(printed.splitlines()[-1])
    assert len(ended) == len(chosen)
    if len(chosen) < len(runs):
        # The first quarter holds the start-up, and in the last runs some cores are idle.
        steady = ended[len(ended) // 4 : -2]
        seconds += (len(runs) - len(chosen)) * (steady[-1] - steady[0]) / (len(steady) - 1)
    return seconds, len(chosen)


def measure(name: str, peers: list[str], repeats: int, sample: int) -> list[dict[str, Any]]:
    """Return a row for each peer. Each repeat times the sweep and then every peer, which pairs them."""
    case = CASES[name]
    trials: dict[str, list[dict[str, float]]] = {peer: [] for peer in peers}
    for _ in range(repeats):
        seconds, runs = sweep(case)
        ours = {"seconds": seconds, "runs": len(runs), "lanes": sum(run["engine"] == "lanes" for run in runs)}
        for peer in peers:
            if peer == "reference":
                theirs, trained = sweep(case, "--engine", "reference").seconds, len(runs)
            else:
                theirs, trained = peer_seconds(peer, runs, sample)
            trials[peer].append({**ours, "theirs": theirs, "trained": trained, "ratio": theirs / seconds})
            print(f"  {name}: {seconds:.1f} s, {peer} {theirs:.1f} s", file=sys.stderr)
    return [
        {"case": name, "peer": peer, "ratios": [trial["ratio"] for trial in each]}
        | {key: statistics.median(trial[key] for trial in each) for key in each[0]}
        for peer, each in trials.items()
    ]


def markdown(row: dict[str, Any]) -> str:
    basis = f", extrapolated from {row['trained']:,.0f} runs" if row["trained"] < row["runs"] else ""
    cells = (
        CASES[row["case"]].title,
        f"{row['runs']:,.0f}",
        f"{row['lanes']:,.0f}",
        f"{row['seconds']:.1f}",
        PEERS[row["peer"]],
        f"{row['theirs']:,.1f}{basis}",
        f"{row['ratio']:.2f}×",
        f"{min(row['ratios']):.2f}–{max(row['ratios']):.2f}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="These replace each case's own peer.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sample", type=int, default=64)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if 0 < options.sample < 8:
        parser.error("--sample needs 8 runs or more to show a rate, or 0 for all of them")
    compileall.compile_dir(PACKAGE, quiet=1)  # An installed package has its bytecode, as the peers' do.
    print(HEADING, flush=True)
    rows = []
    for name in options.cases:
        for row in measure(name, options.peers or [CASES[name].peer], options.repeats, options.sample):
            rows.append(row)
            print(markdown(row), flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
