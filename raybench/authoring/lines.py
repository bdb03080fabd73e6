"""What `list`, `check` and `replay` print."""

import shutil
from collections.abc import Iterator, Sequence

from rich.text import Text

from raybench.analysis.fields import Json
from raybench.analysis.sentences import config_text, counted, number
from raybench.report.escaping import one_line
from raybench.report.terminal import Lines

HEADINGS = {
    ("idea", False): "Ideas, each with its default track",
    ("trainer", False): "Trainers",
    ("track", True): "Tracks to start with",
    ("track", False): "Tracks",
    ("broken", False): "Files that fail to import",
}


def listing_lines(entries: Sequence[Json]) -> Lines:
    if not entries:
        yield Text("No idea, trainer or track is defined there.")
    width = max(60, shutil.get_terminal_size((200, 0)).columns)
    for group, heading in HEADINGS.items():
        rows = [
            [one_line(entry[key] or "") for key in ("reference", "track", "description")]
            for entry in entries
            if (entry["kind"], entry["recommended"]) == group
        ]
        if not rows:
            continue
        names, tracks = (max(len(row[column]) for row in rows) for column in (0, 1))
        yield Text(heading, "bold")
        for name, track, description in rows:
            line = Text.assemble(
                f"  {name:<{names}}  ", (f"{track:<{tracks}}  " * bool(tracks), "dim"), description
            )
            line.truncate(width, overflow="ellipsis")
            line.rstrip()
            yield line
        yield Text()


def check_lines(report: Json) -> Lines:
    heading = one_line(" on ".join(filter(None, (report["idea"], report["track"]))))
    if report["status"] != "ok":
        yield Text.assemble((heading, "bold"), ": ", ("cannot be judged", "bold red"))
        opening = {"self_check_failed": "Its self-check failed: ", "unfit": "It does not fit this track: "}
        text = f"{opening.get(report['status'], '')}{report['message']}\n{report['detail']}"
        yield from (Text(f"  {one_line(line.expandtabs())}") for line in text.splitlines() if line)
        if report["line"] and report["file"] not in text:
            yield Text(f"  See {one_line(report['file'])}, line {report['line']}.")
    else:
        facts = list(_facts(report))
        doubts = any(style for *_, style in facts)
        verdict = ("runs, with warnings", "bold yellow") if doubts else ("ready", "bold green")
        yield Text.assemble((heading, "bold"), ": ", verdict)
        yield from (_fact(*fact) for fact in facts)
    yield Text()


def _facts(report: Json) -> Iterator[tuple[str, str, str]]:
    steps = counted(report["steps"], "step") if report["steps"] else "a run"
    if report["self_check"]:
        yield "self-check", report["self_check"], ""
    if report["deterministic"]:
        yield "deterministic", f"yes, over {steps}", ""
    elif report["deterministic"] is not None:
        cause = "Look for the clock, or a generator with no seed"
        yield "deterministic", f"no: the same seed gave two results. {cause}.", "yellow"
    if report["active"]:
        yield "active", "yes: its predictions differ from the baseline's", ""
    elif report["active"] is not None:
        yield "active", f"no: after {steps} it predicts exactly as the baseline does", "yellow"
    if report["diverged"]:
        yield "diverged", "on some of the configs tried", "yellow"
    yield "lanes", "yes" if report["lanes"] else f"no: {report['lanes_reason']}", ""
    if report["seconds"]:
        yield (
            "one run",
            f"about {number(report['seconds'], digits=2)} s{' without lanes' * report['lanes']}",
            "",
        )
    yield from (("warning", warning, "yellow") for warning in report["warnings"])


def replay_lines(replayed: Json) -> Lines:
    heading = "{arm} on {track}, seed {seed}, ".format(**replayed) + config_text(replayed["config"])
    exact = replayed["stored"] == replayed["replayed"]
    word = "identical" if exact else "the same, up to rounding" if replayed["same"] else "different"
    yield Text.assemble(
        (one_line(heading), "bold"), ": ", (word, "bold green" if replayed["same"] else "bold yellow")
    )
    for which in ("stored", "replayed"):
        scores = {key.removesuffix("_metric"): replayed[which][key] for key in ("val_metric", "test_metric")}
        text = ", ".join(f"{split} {score:.9g}" for split, score in scores.items() if score is not None)
        yield _fact(which, text or replayed[which]["status"])
    loss = replayed["curves"].get("train_loss")
    if loss and loss["value"][-1] is None:
        yield _fact("loss", f"not finite by step {loss['step'][-1]}")
    yield from (_fact("note", note, "yellow") for note in replayed["notes"])


def _fact(label: str, text: str, style: str = "") -> Text:
    return Text(f"  {label:<14} {one_line(' '.join(text.splitlines()))}", style)
