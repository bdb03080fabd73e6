"""The time that raybench adds to each run of a script, in a large repository with ignored data.

    python benchmarks/scripts.py [--files 2000] [--data-mb 1000] [--seeds 8 64]

The script does almost nothing, and the peer is a plain loop that runs it in the checkout. Two sweeps of
different sizes separate what is paid for each run from what is paid for each sweep. An earlier one fills the
cache. One run trains at a time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """\
import random

random.seed(0)
with open("data/part-0.bin", "rb") as data:
    data.read(16)
print("val_loss", 1.0 + random.gauss(0, 0.01))
"""
DATA_FILES = 100
FILES_IN_A_FOLDER = 40


def make_project(root: Path, files: int, data_mb: int) -> None:
    """Make a repository with a branch named `idea`."""

    def git(*words: str) -> None:
        identity = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com"]
        subprocess.run(["git", *identity, *words], cwd=root, check=True, capture_output=True)

    (root / "data").mkdir(parents=True)
    for number in range(DATA_FILES):
        (root / f"data/part-{number}.bin").write_bytes(os.urandom(data_mb * 10**6 // DATA_FILES))
    for number in range(files):
        (folder := root / f"package{number // FILES_IN_A_FOLDER}").mkdir(exist_ok=True)
        (folder / f"module{number}.py").write_text(f"VALUE = {number}\n" * 400)
    (root / ".gitignore").write_text("data/\n")
    (root / "train.py").write_text(SCRIPT)
    git("init", "--initial-branch", "main")
    git("add", "--all")
    git("commit", "--message", "Baseline")
    git("switch", "--create", "idea")
    (root / "train.py").write_text(SCRIPT.replace("1.0", "0.9"))
    git("commit", "--all", "--message", "Idea")
    git("switch", "main")


def plain_seconds(root: Path, runs: int) -> float:
    """Return the seconds for one run without raybench."""
    started = time.perf_counter()
    for _ in range(runs):
        subprocess.run([sys.executable, "train.py"], cwd=root, check=True, capture_output=True)
    return (time.perf_counter() - started) / runs


def sweep_seconds(root: Path, seeds: int) -> float:
    """Return the seconds for a whole sweep, from an empty lake."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "raybench", "sweep", "idea", "--json", "--seeds", str(seeds)]
        command += ["--script", f"{sys.executable} train.py", "--metric", "val_loss", "--lower-is-better"]
        command += ["--cpus-per-trial", str(len(os.sched_getaffinity(0))), "--lake", f"{scratch}/lake"]
        environment = {**os.environ, "XDG_CACHE_HOME": str(root.with_name("cache"))}
        started = time.perf_counter()
        done = subprocess.run(command, cwd=root, env=environment, check=True, stdout=subprocess.PIPE)
        seconds = time.perf_counter() - started
    if [document["practical_verdict"] for document in json.loads(done.stdout)] != ["helps"]:
        sys.exit("The sweep did not find that the branch helps, so its time means nothing.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--files", type=int, default=2000)
    parser.add_argument("--data-mb", type=int, default=1000)
    parser.add_argument("--seeds", type=int, nargs=2, default=[8, 64])
    arguments = parser.parse_args()
    few, many = arguments.seeds
    with tempfile.TemporaryDirectory() as scratch:
        make_project(root := Path(scratch, "project"), arguments.files, arguments.data_mb)
        plain = plain_seconds(root, 2 * many)
        first, small, large = (sweep_seconds(root, seeds) for seeds in (few, few, many))
    each = (large - small) / (2 * (many - few))
    print(f"plain loop     {plain:.3f} s a run")
    print(f"raybench       {each:.3f} s a run, {each / plain:.1f}x the plain loop")
    print(f"added          {each - plain:.3f} s a run, and {small - 2 * few * each:.1f} s a sweep")
    print(f"first sweep    {first - small:.1f} s more, to parse the Python files")
    print(f"all included   {large / (2 * many) - plain:.3f} s a run over {2 * many} runs")


if __name__ == "__main__":
    main()
