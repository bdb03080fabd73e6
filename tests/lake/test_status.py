import json
from datetime import UTC, datetime, timedelta

import pytest

import raybench as rb


def record(lake, sweep, state, *, started, heard, command="raybench sweep clip"):
    def ago(seconds):
        return datetime.now(UTC) - timedelta(seconds=seconds)

    row = {"command": command, "ideas": ["clip"], "tracks": ["tabular"], "written_at": ago(started)}
    lake.append("sweeps", [row], sweep)
    counts = {
        "trained": 40,
        "cached": 8,
        "remaining": 60,
        "decided": 0,
        "comparisons": 1,
        "seconds_left": 300,
    }
    if state:
        rows = [
            {**counts, "state": state, "written_at": ago(heard)},
            {"state": "running", "trained": 0, "written_at": ago(started)},
        ]
        lake.append("progress", rows, sweep)


@pytest.mark.parametrize(
    ("written", "heard", "state", "resumable"),
    [
        ("running", 5, "running", False),
        ("running", -30, "running", False),
        ("running", 100, "dead", True),
        (None, None, "dead", True),
        ("interrupted", 5, "interrupted", True),
        ("failed", 5, "failed", True),
        ("finished", 100, "finished", False),
    ],
)
def test_a_sweeps_state_and_how_to_resume_it(lake, cli, written, heard, state, resumable):
    record(lake, "s1", written, started=500, heard=heard)
    [sweep] = json.loads(cli("status", "--json", lake=lake).stdout)["sweeps"]
    assert (sweep["state"], sweep["resume"]) == (state, "raybench sweep clip" if resumable else None)
    assert sweep["seconds_left"] == (300 if state == "running" else None)
    text = cli("status", lake=lake).stdout
    assert f"s1  {state}" in text and ("resume    raybench sweep clip" in text) == resumable
    assert ("40 trained, 8 from the lake" in text) == bool(written)


def test_a_resumed_sweep_asks_for_nothing(lake):
    record(lake, "first", "interrupted", started=900, heard=800)
    record(lake, "other", "interrupted", started=700, heard=600, command="raybench sweep gelu")
    record(lake, "again", "finished", started=500, heard=400)
    found = [(sweep["sweep_id"], sweep["resumed_by"], sweep["resume"]) for sweep in rb.status(lake)["sweeps"]]
    assert found == [("again", None, None), ("other", None, "raybench sweep gelu"), ("first", "again", None)]


def test_an_old_sweep_shows_while_it_runs(lake, cli):
    record(lake, "old", "running", started=900, heard=1)
    for number in range(7):
        record(lake, f"new{number}", "finished", started=800 - number, heard=700)
    assert [sweep["sweep_id"] for sweep in rb.status(lake, last=1)["sweeps"]] == ["new6", "old"]
    assert "--all shows 2 older sweeps" in cli("status", lake=lake).stdout
    assert len(json.loads(cli("status", "--all", "--json", lake=lake).stdout)["sweeps"]) == 8
    assert [rb.status(lake, sweep=word)["sweeps"][0]["sweep_id"] for word in ("ol", "last")] == [
        "old",
        "new6",
    ]
    assert "7 sweeps begin with" in cli("status", "new", lake=lake, exit_code=2).stderr


def test_real_sweeps_show_their_verdicts_and_failures_as_plain_text(cli):
    text = cli("status").stdout
    assert text.count("  finished ") == 3 and "not judged: 1" in text
    assert "broken on wave" in text and r"<b>broken</b> \x1b[31m on purpose" in text


@pytest.mark.parametrize("words", [["status"], ["compact"], ["report"], ["query", "leaderboard"]])
def test_a_missing_lake_is_an_input_error(cli, tmp_path, words):
    assert "There is no lake at" in cli(*words, lake=tmp_path / "typo", exit_code=2).stderr
    assert not list(tmp_path.iterdir())
