"""Time and memory of a whole `raybench sweep`, at 100 ideas and at ten times as many.

    python benchmarks/scaling.py [--ideas 100 1000] [--repeats 1] [-- FLAGS FOR THE SWEEP]

The track is nearly free to train, so what is measured is raybench itself. Each idea is a file of its own,
with its own loss. Each sweep starts from an empty lake and an empty cache.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import polars as pl
import psutil

TRACK = """
import torch
import raybench as rb


class Free(rb.Track):
    epochs, batch_size, grid = 2, 16, {"lr": [0.03, 0.3, 3.0]}

    def data(self, seed):
        inputs = [torch.randn(32, 3) for _ in range(3)]
        return rb.Data(*((x, x.sum(1, keepdim=True) + 0.1 * torch.randn(32, 1)) for x in inputs))

    def model(self):
        return torch.nn.Linear(3, 1)

    def criterion(self, output, y):
        return (output - y).square().mean(1)
"""
IDEA = """
import raybench as rb


class Idea{number}(rb.Intervention):
    def loss(self, run, batch):
        return super().loss(run, batch) + {strength} * run.model.weight.square().sum()
"""
ROLES = {
    "ray::": "Ray worker",
    "execution.ray.driver": "Ray driver",
    "execution.sandbox.server": "training process",
}


def role_of(process: psutil.Process, driver: psutil.Process) -> str | None:
    command = " ".join(process.cmdline())
    return (
        "driver"
        if process == driver
        else next((role for mark, role in ROLES.items() if mark in command), None)
    )


def sweep(ideas: int, flags: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "ideas").mkdir()
        (folder / "free.py").write_text(TRACK)
        for number in range(1, ideas + 1):
            idea = IDEA.format(number=number, strength=0.3 * number / ideas)
            (folder / "ideas" / f"idea{number:05}.py").write_text(idea)
        command = [sys.executable, "-m", "raybench", "sweep", "ideas", "--track", "free.py", "--lake", "lake"]
        environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
        peaks: Counter[str] = Counter()
        cpu: dict[psutil.Process, float] = {}
        began = time.perf_counter()
        with (folder / "report.json").open("w") as report:
            driver = psutil.Popen(
                [*command, "--json", "--quiet", *flags], cwd=folder, env=environment, stdout=report
            )
        while driver.poll() is None:
            with suppress(psutil.Error):
                look(driver, peaks, cpu)
            with suppress(psutil.TimeoutExpired):
                driver.wait(0.5)
        seconds = time.perf_counter() - began
        if driver.returncode or len(json.loads((folder / "report.json").read_text())) != ideas:
            raise subprocess.CalledProcessError(driver.returncode, command)
        runs = pl.scan_parquet(folder / "lake" / "runs" / "*.parquet").select(pl.len()).collect().item()
    memory = {f"{role}, MB": peak / 1e6 for role, peak in sorted(peaks.items())}
    return {"runs": runs, "seconds": seconds, "CPU seconds": sum(cpu.values()), **memory}


def look(driver: psutil.Process, peaks: Counter[str], cpu: dict[psutil.Process, float]) -> None:
    """Note the peak resident memory of each kind of process, and the CPU time of all."""
    for process in (driver, *driver.children(recursive=True)):
        with suppress(psutil.Error), process.oneshot():
            role, times = role_of(process, driver), process.cpu_times()
            if role:
                peaks[role] = max(peaks[role], peak_memory(process))
            if role != "training process":
                cpu[process] = times.user + times.system
            elif process.ppid() == driver.pid:
                # The server, which is credited with each child's time when that child ends.
                cpu[process] = sum(times[:4])


def peak_memory(process: psutil.Process) -> int:
    """Linux keeps the true peak. Elsewhere it is sampled."""
    with suppress(OSError, IndexError):
        return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
    return process.memory_info().rss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ideas", type=int, nargs=2, default=[100, 1000])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()
    pairs = [[sweep(ideas, options.flags) for ideas in options.ideas] for _ in range(options.repeats)]
    print(f"| | {options.ideas[0]:,} ideas | {options.ideas[1]:,} ideas | Ratio |\n|---|---|---|---|")
    for figure in pairs[0][0]:
        few, many = (statistics.median(pair[size][figure] for pair in pairs) for size in (0, 1))
        ratio = statistics.median(pair[1][figure] / pair[0][figure] for pair in pairs)
        print(f"| {figure} | {few:,.0f} | {many:,.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
