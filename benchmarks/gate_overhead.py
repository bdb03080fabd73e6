"""The processor time that one call of the gate adds to its run, after a loop of some length.

    python -m benchmarks.gate_overhead [--earlier 30] [--rounds 3]

The script does almost nothing, and the peer is the same command with no raybench. Each call discards a new
edit after one run. The three ways take turns.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import psutil

import raybench as rb
from benchmarks.scripts import SCRIPT, make_project

COMMAND = f"{sys.executable} train.py"


def processor_seconds() -> float:
    """Return the time of this process and of all its descendants, living or ended."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def plain() -> None:
    subprocess.run([sys.executable, "train.py"], check=True, capture_output=True)


def as_function() -> None:
    assert rb.gate(script=COMMAND, metric="val_loss", lower_is_better=True).reason == "not better"


def as_command() -> None:
    flags = ["--script", COMMAND, "--metric", "val_loss", "--lower-is-better"]
    assert (
        subprocess.run([sys.executable, "-m", "raybench", "gate", *flags], capture_output=True).returncode
        == 3
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--earlier", type=int, default=30, help="the calls before any is timed")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    ways = {"no raybench": plain, "rb.gate": as_function, "raybench gate": as_command}
    turns = [*[("", as_function)] * arguments.earlier, *[*ways.items()] * arguments.rounds]
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        make_project(root := Path(scratch, "project"), files=40, data_mb=1)
        os.chdir(root)
        for (name, call), level in zip(turns, itertools.count(2)):
            Path("train.py").write_text(SCRIPT.replace("1.0", str(level)))
            before = processor_seconds()
            call()
            seconds[name].append(processor_seconds() - before)
    for name in ways:
        print(f"{name:<14} {statistics.median(seconds[name]):.2f} s of processor time")


if __name__ == "__main__":
    main()
