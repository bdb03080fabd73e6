"""What today's `raybench sweep` writes, as the readers see it."""

import json
import subprocess
import sys
import time
from pathlib import Path

import raybench as rb


def test_a_sweep_is_watched_and_compacted_while_it_runs_and_then_reported(swept, lake, tmp_path, cli):
    for path, text in swept.sources.select("path", "text").collect().iter_rows():
        (tmp_path / Path(path).name).write_text(text)
    words = [
        "sweep",
        "ideas.py:Frozen",
        "--track",
        "tracks.py:Wave",
        "--seeds",
        "8",
        "--workers",
        "1",
        "--json",
    ]
    command = [sys.executable, "-m", "raybench", *words, "--lake", lake.location]
    states = set()
    with (tmp_path / "out.json").open("w") as output, subprocess.Popen(command, stdout=output) as sweep:
        while sweep.poll() is None:
            if lake.sweeps.collect().height:
                lake.compact()
                states.add(rb.status(lake)["sweeps"][0]["state"])
            time.sleep(0.5)
    assert sweep.returncode == 0 and "running" in states
    [document] = json.loads((tmp_path / "out.json").read_text())

    status = rb.status(lake)
    assert status["sweeps"][0]["state"] == "finished" and status["problems"] == []
    assert status["runs"] == status["sweeps"][0]["trained"]
    deltas = document["bench_report"]["comparison"]["per_seed_diffs"]
    assert rb.query("paired_deltas", lake)["delta"].to_list() == deltas
    assert rb.query("signatures", lake)["refuted"].to_list() == [1]
    assert rb.query("cost", lake)["passes_ratio"].to_list() == [1.0]
    cli("report", lake=lake)
    page = Path("raybench-report.html").read_text()
    assert all(
        part in page for part in ("Paired differences", "By width", "weight norm", "no unit is active")
    )
