"""A sweep with one run that is slow for as long as a test wants, so that it can be killed part-way."""

import shutil
from pathlib import Path

import polars as pl

import raybench as rb

PLUGINS = Path(__file__).parent / "plugins"
STEPS_A_SECOND = 10


def study(folder, steps, trace="/tmp/trace"):
    """Copy the plug-ins to `folder`, and return the words of their sweep."""
    for plugin in PLUGINS.glob("*.py"):
        shutil.copy(plugin, folder)
    grids = ("lr=0.01", "weight_decay=0.0", f"steps={steps}", f"idea.trace={trace}")
    grids += ("idea.easy_share=0.5", "idea.ema_decay=0.9")
    return [
        *("dawdles.py+curriculum+weight_ema", "--track", "long_ripples.py", "--engine", "reference"),
        *("--seeds", "2", "--tune-seeds", "1", *(word for grid in grids for word in ("--grid", grid))),
    ]


def traced(trace):
    """Each step that the slow run has taken, with the process that took it."""
    lines = trace.read_text().split("\n")[:-1]
    return [tuple(map(int, line.split())) for line in lines]


def reported(lake):
    """All that the runs reported, less where and how fast they ran."""
    lake, varying = rb.Lake(lake), ("sweep_id", "written_at", "seconds", "node", "gpus", "worker")
    tables = (lake.scan("runs").sort("run_id"), lake.curves.sort("run_id", "name"))
    return [table.select(pl.exclude(varying)).collect().to_dicts() for table in tables]
