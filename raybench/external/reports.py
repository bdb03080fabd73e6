"""Reads reports from files: raybench's own, and those of protocol v1, whose keys vary in place."""

import json
import os
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raybench.analysis.document import DIRECTIONS, ArmReport
from raybench.analysis.fields import Json, json_value
from raybench.errors import InputError
from raybench.ids import digest
from raybench.plugins.space import is_number
from raybench.protocol.outcome import ROLES
from raybench.tables.files import decode, errors_in, read_bytes

MOST_BYTES = 200_000_000
SUFFIXES = (".json", ".jsonl", ".txt", ".md")
_OBJECT_START = re.compile(r'\{\s*"')
_FALSE_STARTS = 200
_DEEPEST = 50
_TOP_KEYS = (
    "worked",
    "confidence",
    "files",
    "system_verdict",
    "practical_verdict",
    "mechanism_ok",
    "system_judged",
)
_SENTENCES = ("baseline", "idea", "comparison", "cost", "mechanism")


@dataclass(frozen=True)
class Report:
    """One report as it was found in a file, before any validation."""

    source: str
    """The file's path, with the report's position if the file holds several."""
    name: str
    """The name to give the idea if the report has none."""
    content: Json

    @property
    def id(self) -> str:
        """A hash of the content, which does not depend on the file's path or encoding."""
        return digest(self.content)

    @property
    def is_raybench(self) -> bool:
        """Whether raybench wrote the report, so that every key is in its usual place."""
        return "unchecked" in self.content and "bench_report" in self.content


def read_reports(*paths: str | os.PathLike[str]) -> list[Report]:
    """Read every report in these files, and in the .json, .jsonl, .txt and .md files of folders."""
    if not paths:
        raise InputError("No report was named.", "Give one or more files or folders.")
    reports = []
    for path in map(Path, paths):
        if not path.is_dir():
            reports += _read_file(path) or _none_in(path)
            continue
        files = sorted(file for file in path.iterdir() if file.suffix.lower() in SUFFIXES and file.is_file())
        # A README beside the reports is no mistake.
        reports += [
            report for file in files if file.stat().st_size for report in _read_file(file)
        ] or _none_in(path)
    return reports


def _none_in(path: Path) -> list[Report]:
    raise InputError(
        f"{path} holds no report.",
        "A report is a JSON object with a `bench_report`. For a table of scores, use `raybench compare`.",
    )


def _read_file(path: Path) -> list[Report]:
    with errors_in(path):
        return _reports_of(path)


def _reports_of(path: Path) -> list[Report]:
    text = decode(read_bytes(path, MOST_BYTES), str(path)).replace("\xa0", " ")
    try:
        found = [report for value in _objects(text, path) for report in _reports_in(value)]
        contents = [_tidy(content) for content in found]
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a report.", "Check the file.") from None
    marks = [""] if len(found) == 1 else [f"#{position + 1}" for position in range(len(found))]
    return [
        Report(f"{path}{mark}", f"{path.stem}{mark}", content)
        for mark, content in zip(marks, contents, strict=True)
    ]


def _objects(text: str, path: Path) -> Iterator[Any]:
    """Yield the JSON objects in a text, and skip whatever else it says."""
    decoder, position, false_starts = json.JSONDecoder(strict=False), 0, 0
    while start := _OBJECT_START.search(text, position):
        if false_starts >= _FALSE_STARTS:
            raise InputError(
                f"{path} holds over {_FALSE_STARTS} things that start like JSON and are not.",
                "Cut it down to the reports.",
            )
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            # Going on would find a part of the broken report, and take it for the whole.
            if re.search(
                r'"(bench_report|per_seed|worked|practical_verdict)"\s*:', text[start.start() : error.pos]
            ):
                raise InputError(
                    f"{path} holds a report that is not valid JSON: "
                    f"{error.msg.lower()} at line {error.lineno}, column {error.colno}.",
                    "Correct it, or copy the whole report again.",
                    line=error.lineno,
                ) from None
            position, false_starts = start.end(), false_starts + 1
        except ValueError as error:
            raise InputError(f"{path} holds a number that cannot be read: {error}", "Correct it.") from None
        else:
            yield value


def _reports_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and (
        "bench_report" in value or {"baseline", "idea", "comparison"} <= value.keys()
    ):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _reports_in(item)


def _tidy(value: Any, depth: int = 0) -> Any:
    """Replace NaN with null, and replace lone surrogates, which JSON allows but UTF-8 does not."""
    if depth > _DEEPEST:
        raise RecursionError
    if isinstance(value, dict):
        return {_tidy(key): _tidy(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_tidy(item, depth + 1) for item in value]
    return value.encode(errors="replace").decode() if isinstance(value, str) else json_value(value)


def stated_document(report: Report) -> Json:
    """Return what the report states, with each key moved to its place in a `Document`."""
    if report.is_raybench:
        return report.content
    top = report.content
    bench = top["bench_report"] if isinstance(top.get("bench_report"), dict) else top

    def find(kind: type, *keys: str) -> Any:
        found = (nearest(part, kind, *keys) for part in (bench, top))
        return next((item for item in found if item is not None), None)

    arms: dict[str, Any] = {role: bench[role] if isinstance(bench.get(role), dict) else {} for role in ROLES}
    idea_sweep = _sweep(arms["idea"].get("sweep") or find(list, "idea_sweep"))
    idea_config = arms["idea"].get("best_cfg") or find(
        dict, "selected_idea_cfg", "best_idea_cfg", "idea_best_cfg"
    )
    idea_scores = _scores(arms["idea"])
    # A sweep that keeps its scores shows which config the final ones came from.
    final = (tried["cfg"] for tried in idea_sweep if tried.get("per_seed") == idea_scores.get("per_seed", []))
    baseline = {"best_cfg": arms["baseline"].get("best_cfg"), "sweep": _sweep(arms["baseline"].get("sweep"))}
    comparison = find(dict, "comparison") or {}
    signature = find(dict, "mechanism_signature") or {}
    confirmed = nearest(signature, bool, "confirmed")
    metrics = top["metrics"] if isinstance(top.get("metrics"), dict) else {}
    return {
        **{key: top[key] for key in _TOP_KEYS if key in top and bench is not top},
        **{key: _words(top[key]) for key in ("verdict", "limitations", "how_to_run") if key in top},
        "idea": top["idea"] if isinstance(top.get("idea"), str) else report.name,
        "metrics": {key: _words(item) if key in _SENTENCES else item for key, item in metrics.items()},
        "bench_report": {
            "bench_version": 1,
            "track": find(str, "track") or "unknown",
            "model": find(str, "model"),
            "metric_direction": _direction(find(str, "metric_direction")),
            "n_seeds": find(int, "n_seeds"),
            "baseline": {"name": "baseline", **baseline, "full": _scores(arms["baseline"])},
            "idea": {
                "best_cfg": idea_config or next(final, None) or find(dict, "idea_cfg"),
                "sweep": idea_sweep,
                **idea_scores,
            },
            "comparison": {key: item for key, item in comparison.items() if item is not None},
            "mechanism_signature": {
                # "Not confirmed" does not say refuted.
                "status": "undeclared" if confirmed is None else "confirmed" if confirmed else "inconclusive",
                "confirmed": bool(confirmed),
                "stated": signature,
            },
        },
    }


def nearest(value: Any, kind: type, *keys: str) -> Any:
    """Return the least deeply nested value of this type under one of these keys."""
    queue = deque([value])
    while queue:
        if isinstance(item := queue.popleft(), dict):
            for key in keys:
                if isinstance(item.get(key), kind):
                    return item[key]
            queue.extend(item.values())
    return None


def _words(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return " ".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _direction(stated: str | None) -> str | None:
    lower, higher = (
        bool(re.search(words, stated or "", re.I)) for words in (r"lower|\bmin", r"higher|\bmax")
    )
    return None if lower == higher else DIRECTIONS[lower]


def _scores(holder: dict[str, Any]) -> dict[str, Any]:
    """Return `mean`, `std`, `n` and `per_seed`, from the object itself or from one inside it."""
    places = [place for place in (holder.get("full"), holder, *holder.values()) if isinstance(place, dict)]
    place = next((place for key in ("per_seed", "mean") for place in places if key in place), {})
    return {key: place[key] for key in ("mean", "std", "n", "per_seed") if place.get(key) is not None}


def _sweep(entries: Any) -> list[dict[str, Any]]:
    tried = [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
    return [{"cfg": entry["cfg"], **_scores(entry)} for entry in tried if isinstance(entry.get("cfg"), dict)]


def edges_of(arm: ArmReport) -> list[str]:
    """Return the knobs whose best value, unless zero, is the least or greatest of three or more."""
    edges = []
    for knob, best in (arm.best_cfg or {}).items():
        values = {tried.cfg[knob] for tried in arm.sweep if is_number(tried.cfg.get(knob))}
        if len(values) < 3 or not is_number(best) or best == 0:
            continue
        certainty = best == 1 == max(values) and min(values) >= 0 and knob not in ("lr", "weight_decay", "wd")
        if not min(values) < best < max(values) and not certainty:
            edges.append(knob)
    return edges
