"""Queries over a generated lake of 1,000,000 runs, and over one a tenth of its size.

    python benchmarks/lake.py [--runs 1000000] [--repeats 3]

The lake has the shape that sweeps of 100 ideas leave: one file for each table and sweep, 48 tuning runs
for each idea, a shared baseline, and a full-sized document for each verdict. Its scores are random.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy import stats

import raybench as rb
from raybench.analysis.document import ComparisonReport, Document, ScoreSummary, TunedConfig, verdict_row

IDEAS_A_SWEEP = 100
CONFIGS = [{"lr": lr, "strength": strength} for lr in (0.003, 0.01, 0.03, 0.1) for strength in (0.1, 1, 10)]
SEEDS = {8: 0.05, 16: 0.50, 32: 0.35, 64: 0.10}
"""The share of comparisons that stop at each look; most ideas do nothing, and stop as futile."""
QUERIES = ("leaderboard", "recompute", "paired_deltas", "sensitivity", "power")
LOOP_SAMPLE = 200
RESAMPLES = (9_999, 99_999)
"""SciPy's default, and what raybench draws where it is not exact."""

Row = dict[str, Any]


def arm_runs(name: str, seeds: int, effect: float, random: np.random.Generator) -> list[Row]:
    cells = [("tune", config, 1000 + seed) for config in CONFIGS for seed in range(4)]
    cells += [("confirm", CONFIGS[0], seed) for seed in range(seeds)]
    shared = {"track": "generated", "track_id": "0" * 32, "arm": name, "arm_id": random.bytes(16).hex()}
    shared |= {"status": "ok", "lower_is_better": True, "engine": "lanes", "steps": 320, "device": "cpu"}
    ids, draws = (
        random.bytes(16 * len(cells)).hex(),
        random.normal(1.5 + effect, 0.03, (len(cells), 4)).tolist(),
    )
    return [
        {
            **shared,
            "run_id": ids[32 * i : 32 * i + 32],
            "phase": phase,
            "seed": seed,
            "config": json.dumps(config),
            "val_metric": val,
            "seconds": seconds,
            "update_norm": norm,
            "test_metric": test if phase == "confirm" else None,
        }
        for i, ((phase, config, seed), (val, test, seconds, norm)) in enumerate(
            zip(cells, draws, strict=True)
        )
    ]


def verdict(baseline: list[Row], idea: list[Row]) -> Row:
    document, tuned = Document(), 4 * len(CONFIGS)
    report, seeds = document.bench_report, len(idea) - tuned
    for role, runs in (("baseline", baseline), ("idea", idea)):
        final, tuning = (
            runs[tuned : tuned + seeds],
            np.reshape([r["val_metric"] for r in runs[:tuned]], (-1, 4)),
        )
        scores = [run["test_metric"] for run in final]
        report.scores(role).update(ScoreSummary(per_seed=scores, mean=sum(scores) / seeds, n=seeds))
        arm = report.arm(role)
        arm.name, arm.arm_id, arm.best_cfg = runs[0]["arm"], runs[0]["arm_id"], CONFIGS[0]
        arm.run_ids = [run["run_id"] for run in final]
        arm.val_per_seed = [run["val_metric"] for run in final]
        arm.sweep = [
            TunedConfig(cfg=config, mean=row.mean(), failures=0, per_seed=row.tolist())
            for config, row in zip(CONFIGS, tuning, strict=True)
        ]
    deltas = np.subtract(report.idea.per_seed, report.baseline.full.per_seed)
    mean, reach = float(deltas.mean()), float(3 * deltas.std() / seeds**0.5)
    report.track, report.metric_direction, report.n_seeds = "generated", "lower is better", seeds
    report.comparison_id = idea[0]["arm_id"]
    report.comparison = ComparisonReport(
        n_pairs=seeds,
        per_seed_diffs=deltas.tolist(),
        delta_mean=mean,
        ci95=[mean - reach, mean + reach],
        mde80=reach,
        comparisons=IDEAS_A_SWEEP,
    )
    document.idea, document.practical_verdict = idea[0]["arm"], "helps" if mean < -reach else "inconclusive"
    return verdict_row(document)


def generate(folder: Path, runs: int) -> None:
    lake, random = rb.Lake(folder), np.random.default_rng(0)
    baseline = arm_runs("baseline", max(SEEDS), 0.0, random)
    lake.append("runs", baseline, "baseline")
    total, number = len(baseline), 0
    while total < runs:
        ideas = []
        while len(ideas) < IDEAS_A_SWEEP and total < runs:
            seeds, effect = random.choice(list(SEEDS), p=list(SEEDS.values())), random.normal(0, 0.01)
            ideas.append(arm_runs(f"idea_{number}", seeds, effect, random))
            total, number = total + len(ideas[-1]), number + 1
        lake.append("runs", [run for idea in ideas for run in idea], f"sweep-{number}")
        lake.append("verdicts", [verdict(baseline, idea) for idea in ideas], f"sweep-{number}")


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float = 0.0


def command(*words: object) -> Cost:
    """A raybench command, from the start of its interpreter."""
    # Linux hands a parent's peak memory down to its child, so a small process stands in between.
    measure = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss)"
    )
    line = [sys.executable, "-c", measure, sys.executable, "-m", "raybench", *map(str, words)]
    seconds, cpu, peak = map(float, subprocess.check_output(line).split())
    return Cost(seconds, cpu, peak / (1e6 if sys.platform == "darwin" else 1e3))


def call(work: Callable[..., Any], *arguments: Any) -> tuple[Cost, Any]:
    start, cpu = time.perf_counter(), time.process_time()
    result = work(*arguments)
    return Cost(time.perf_counter() - start, time.process_time() - cpu), result


def show(label: str, small: Cost, large: Cost) -> None:
    growth = f"{large.seconds / small.seconds:>14.1f}{large.cpu_seconds / small.cpu_seconds:>8.1f}"
    print(
        f"{label:<24}{large.seconds:>8.2f}{large.cpu_seconds:>7.2f}{large.megabytes:>9.0f}{growth}",
        flush=True,
    )


def scipy_loop(sample: list[np.ndarray], resamples: int) -> list[float]:
    options = {"permutation_type": "samples", "vectorized": True, "n_resamples": resamples, "rng": 0}
    return [stats.permutation_test((deltas,), np.mean, **options).pvalue for deltas in sample]


def against_scipy(small: Path, large: Path) -> None:
    """Ours opens and reads the lake; the loop is handed its differences in memory."""
    by_idea = rb.query("paired_deltas", large).group_by("idea", maintain_order=True).agg("delta")
    chosen = by_idea.sample(min(LOOP_SAMPLE, len(by_idea)), seed=0)
    sample, scale = [np.array(row) for row in chosen["delta"].to_list()], len(by_idea) / len(chosen)
    (tenth, _), (ours, table) = (call(rb.query, "recompute", lake) for lake in (small, large))
    print(f"\nRecomputing {len(table):,} comparisons: {ours.seconds:.1f} s, {ours.cpu_seconds:.1f} s of CPU.")
    print(f"Without start-up, that is {ours.cpu_seconds / tenth.cpu_seconds:.1f} times the CPU of a tenth.")
    print(f"A loop over scipy.stats.permutation_test, timed on {len(sample)} of them:")
    for resamples in RESAMPLES:
        theirs, p_values = call(scipy_loop, sample, resamples)
        both = chosen.with_columns(theirs=pl.Series(p_values)).join(table, on="idea")
        gap = (both["theirs"] - both["p_value"]).abs().to_numpy().max()
        print(
            f"{resamples:>8,} resamples: {scale * theirs.seconds:.0f} s, "
            f"{scale * theirs.seconds / ours.seconds:.1f} times our time, "
            f"{scale * theirs.cpu_seconds / ours.cpu_seconds:.1f} times our CPU; p agrees within {gap:.3f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        lakes = small, large = Path(scratch, "small"), Path(scratch, "large")
        generate(small, options.runs // 10)
        generate(large, options.runs)
        size = sum(path.stat().st_size for path in large.glob("*/*.parquet")) / 1e6
        print(f"{options.runs:,} runs in {size:.0f} MB, on {os.cpu_count()} cores.")
        print(f"{'':<24}{'seconds':>8}{'CPU':>7}{'peak MB':>9}{'times a tenth':>14}{'in CPU':>8}")

        def query(name: str) -> list[Cost]:
            words = ("query", name, "-o", Path(scratch, "result.parquet"), "--lake")
            return [min(command(*words, lake) for _ in range(options.repeats)) for lake in lakes]

        for name in QUERIES:
            show(name, *query(name))
        show("compact", *(command("compact", "--lake", lake) for lake in lakes))
        show("leaderboard, compacted", *query("leaderboard"))
        against_scipy(small, large)


if __name__ == "__main__":
    main()
