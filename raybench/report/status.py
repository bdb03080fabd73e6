"""`raybench status` as text."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from raybench.analysis.sentences import counted, number, some
from raybench.report.escaping import one_line
from raybench.report.progress import duration

LISTED = 5
RUNS_LISTED = 16
BLOCKS = "▁▂▃▄▅▆▇█"


def status_lines(status: dict[str, Any]) -> Iterator[str]:
    sweeps, runs = counted(status["sweeps_in_lake"], "sweep"), counted(status["runs"], "run")
    yield f"{one_line(status['lake'])}: {sweeps}, {runs}"
    if saved := status["checkpoints"]:
        megabytes = sum(checkpoint["bytes"] for checkpoint in saved) / 1e6
        yield f"It holds {counted(len(saved), 'checkpoint')} of unfinished runs, {megabytes:,.1f} MB."
    for sweep in status["sweeps"]:
        yield ""
        yield one_line(f"{sweep['sweep_id']}  {_state(sweep)}")
        yield from (f"  {label:<9} {one_line(text)}" for label, text in _details(sweep))
    if (older := status["sweeps_in_lake"] - len(status["sweeps"])) and len(status["sweeps"]) > 1:
        yield f"\n--all shows {counted(older, 'older sweep')}."
    if status["problems"]:
        yield "\nLeft out of the tables. Move these away; a sweep trains again any run that is lost:"
        yield from (one_line(f"  {problem['path']}: {problem['reason']}") for problem in status["problems"])


def _state(sweep: dict[str, Any]) -> str:
    silent, left = duration(sweep["silent_seconds"]), sweep["seconds_left"]
    if sweep["state"] == "running":
        return f"running{'' if left is None else f', about {duration(left)} left'} (last heard {silent} ago)"
    if sweep["state"] == "dead":
        return f"dead: silent for {silent}, so it was killed or cannot reach the lake"
    return f"{sweep['state']} {silent} ago"


def _details(sweep: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if sweep["ideas"]:
        yield "ideas", f"{some(sweep['ideas'])} on {some(sweep['tracks'] or [])}"
    if sweep["trained"] is not None:
        runs = f"{sweep['trained']:,} trained, {sweep['cached'] or 0:,} from the lake"
        unfinished = sweep["remaining"] and sweep["state"] != "finished"
        yield "runs", runs + (f", about {sweep['remaining']:,} to go" if unfinished else "")
    for run in sweep["running"][:RUNS_LISTED]:
        yield from _running(run)
    if verdicts := Counter(row["verdict"] for row in sweep["verdicts"]):
        yield "verdicts", ", ".join(f"{verdict}: {count}" for verdict, count in verdicts.most_common())
    elif sweep["comparisons"]:
        yield "decided", f"{sweep['decided'] or 0} of {counted(sweep['comparisons'], 'comparison')}"
    for failure in sweep["failures"][:LISTED]:
        yield "failure", "{arm} on {track} ({kind} at {stage}): {message}".format_map(failure)
    if len(sweep["failures"]) > LISTED:
        yield "", f"and {len(sweep['failures']) - LISTED} more: raybench query failures"
    if sweep["log"] and sweep["state"] != "finished":
        yield "log", sweep["log"]
    if sweep["resumed_by"]:
        yield "resumed", f"by {sweep['resumed_by']}"
    elif sweep["command"]:
        yield "resume" if sweep["resume"] else "command", sweep["command"]


def _running(run: dict[str, Any]) -> Iterator[tuple[str, str]]:
    text = f"{run['run_id'][:8]} {run['arm']}, seed {run['seed']}"
    if run["metric"] is not None:
        step = f"{run['step']:,}" + (f" of {run['steps']:,}" if run["steps"] else "")
        latest = number(run["metrics"].get(run["metric"]))
        text += f", step {step}: {run['metric']} {latest} {_sparkline(run['curve'])}"
    yield "running", text
    details = [" ".join([run["phase"], *(f"{knob}={value}" for knob, value in run["config"].items())])]
    if scores := run.get("validation"):
        details.append(f"validation {number(scores[-1])} {_sparkline(scores)}")
    if run.get("checkpoint") is not None:
        details.append(f"saved at step {run['checkpoint']:,}")
    yield "", f"{'':8} {', '.join(details)}"


def _sparkline(curve: list[float | None]) -> str:
    values = [value for value in curve if value is not None]
    low, span = min(values, default=0), max(values, default=0) - min(values, default=0)
    return "".join(BLOCKS[round(7 * (value - low) / span) if 0 < span < math.inf else 0] for value in values)
