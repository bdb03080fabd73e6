"""The chart of docs/speed.md, from the figures that training.py and peers.py wrote.

python benchmarks/peers_chart.py TRAINING.json PEERS.json CHART.svg
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

OURS, OTHERS = "#1f6fb2", "#a9b0b8"
PEERS = {"pool": "multiprocessing.Pool", "optuna": "Optuna", "tune": "Ray Tune", "loop": "plain loop"}


def bars(axes: Any, title: str, values: dict[str, float], label: str, colours: Any) -> None:
    drawn = axes.barh(list(values), list(values.values()), color=colours, height=0.65)
    axes.bar_label(drawn, fmt=label, padding=3)
    axes.set_title(title, loc="left", fontsize=10)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main(training: str, peers: str, chart: str) -> None:
    cases, sweep = json.loads(Path(training).read_text()), json.loads(Path(peers).read_text())[-1]
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    seconds = {
        "raybench": sweep["seconds"],
        **{name: sweep[peer] for peer, name in PEERS.items() if peer in sweep},
    }
    title = f"Whole command: {sweep['ideas']} ideas, {sweep['runs']:,} runs"
    bars(left, title, seconds, "{:,.0f} s", [OURS, *[OTHERS] * len(PEERS)])
    ratios = {f"{case['track']}, {case['idea']}": next(iter(case["ratio"].values())) for case in cases}
    bars(right, "One core: speed against a plain loop", ratios, "{:.1f}×", OURS)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
