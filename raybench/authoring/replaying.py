"""Training one of a lake's runs again, from the source that the lake kept."""

import json
import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from raybench.authoring.replaying_scripts import rerun_script, task_code
from raybench.errors import InputError
from raybench.execution import machine
from raybench.jobs import REFERENCE, RunSpec
from raybench.lake.lake import Lake, Location
from raybench.lake.seals import seal_of
from raybench.plugins.description import SCRIPT, Code, Source
from raybench.plugins.files import file_hash
from raybench.plugins.source import read_source
from raybench.plugins.space import parse_config

SCORES = ("status", "val_metric", "test_metric")
ROUNDING = 1e-3
"""How far a run that was trained in lanes may be from its replay, and still be called the same."""

Row = dict[str, Any]


def replay(
    run_id: str, *, lake: Location = None, edited: bool = False, pdb: bool = False, trust: bool = False
) -> dict[str, Any]:
    """Train one run in this process, in the reference loop, and compare it with the lake. Nothing is stored.

    The start of an id is enough. `edited` takes the source files as they are now, and `pdb` stops in the
    idea's first line and at an exception. Unless `trust` is set, code that came from elsewhere gets a
    `UserWarning` before it runs.

    >>> rb.replay("3f9a1c")["same"]
    """
    lake = Lake(lake)
    run = _find(lake, run_id)
    if not trust and (warning := foreign_code_warning(lake, run_id)):
        warnings.warn(warning, stacklevel=2)
    codes = [code for owner in (run["track_id"], run["arm_id"]) for code in stored_codes(lake, owner)]
    if not codes or (run["arm"] != "baseline" and len(codes) < 2):
        raise InputError(
            f"The lake has no source for run {run['run_id']}.", "Only a sweep's own runs can be replayed."
        )
    device = run["device"] if run["device"] != "cuda" or machine.hardware().usable_gpus else "cpu"
    spec = RunSpec(run["run_id"], parse_config(run["config"]), run["seed"])
    score_test = run["phase"] == "confirm" or run["test_metric"] is not None
    if codes[-1].class_name == SCRIPT:
        if edited or pdb:
            raise InputError(
                "--edited and --pdb do not apply to a script.", "Use `raybench check . --script ...`."
            )
        task = _nearest_data(task_code(codes[0]))
        notes = list(_changes(task, edited))
        result = rerun_script(lake, task, codes[1], run["arm"], spec, score_test=score_test)
    else:
        from raybench.authoring.debugger import run_here

        codes = list(map(_nearest_data, codes))
        notes = [note for code in codes for note in _changes(code, edited)]
        codes = list(map(_as_on_disk, codes)) if edited else codes
        result = run_here(codes, run["arm"], spec, device, score_test=score_test, debug=pdb)
    stored, replayed = {key: run[key] for key in SCORES}, {key: getattr(result, key) for key in SCORES}
    if stored != replayed and run["engine"] != REFERENCE:
        notes.append("It was trained in lanes, which round otherwise, and training can magnify that.")
    if stored != replayed and device != run["device"]:
        notes.append("It was trained on a GPU, and replayed on a CPU.")
    if stored != replayed and not notes:
        notes.append(
            "Either it is not deterministic (see `raybench check`), or the machine or a package differs, "
            "or an environment variable that it reads."
        )
    tolerance = 0.0 if (run["engine"], run["device"]) == (REFERENCE, device) else ROUNDING
    return {
        **{key: run[key] for key in ("run_id", "track", "arm", "phase", "seed", "engine")},
        "config": json.loads(run["config"]),
        "stored": stored,
        "replayed": replayed,
        "same": all(_agree(stored[key], replayed[key], tolerance) for key in SCORES),
        "curves": {
            name: {"step": steps, "value": [value if math.isfinite(value) else None for value in values]}
            for name, (steps, values) in result.curves.items()
        },
        "notes": notes,
    }


def foreign_code_warning(lake: Lake, run_id: str) -> str | None:
    """Return a warning if a run's code was neither stored by this user here, nor lies on this machine."""
    run = _find(lake, run_id)
    owners = [owner for owner in (run["track_id"], run["arm_id"]) if owner]
    rows = lake.sources.filter(pl.col("owner_id").is_in(owners)).collect().iter_rows(named=True)
    foreign = [row for row in rows if row["text"] and row["seal"] != seal_of(row) and not _is_on_disk(row)]
    if not foreign:
        return None
    names = ", ".join(sorted({repr(row["name"]) for row in foreign}))
    return (
        f"The lake at {lake.location} holds code for {names} that is not known to be yours: it came from "
        "another machine or user, or from version 0.1.0. Replaying runs it with your permissions. "
        "To read it first: raybench query sources --json"
    )


def _is_on_disk(row: Row) -> bool:
    path = Path(row["path"] or "")
    return path.is_absolute() and path.is_file() and read_source(path).text == row["text"]


def _agree(stored: Any, replayed: Any, tolerance: float) -> bool:
    both_scored = isinstance(stored, float) and isinstance(replayed, float)
    return math.isclose(stored, replayed, rel_tol=tolerance) if both_scored else stored == replayed


def _find(lake: Lake, start: str) -> Row:
    lake.check_exists()
    start = start.strip().lower()
    found = lake.scan("runs").filter(pl.col("run_id").str.starts_with(start)).head(5).collect()
    if found.height == 1:
        return found.row(0, named=True)
    if found.height > 1:
        raise InputError(
            f"Several runs start with {start!r}, such as {', '.join(found['run_id'])}.",
            "Give more of the id.",
        )
    failed = lake.failures.filter(pl.col("run_ids").list.eval(pl.element().str.starts_with(start)).list.any())
    if message := failed.select("message").head(1).collect()["message"].to_list():
        raise InputError(
            f"That run failed, so the lake has no config or seed for it: {message[0]}",
            "Debug it with `raybench check IDEA --pdb`, adding --grid KNOB=VALUE to choose the config.",
        )
    raise InputError(
        f"No run in {lake.location} starts with {start!r}.",
        'List some with: raybench query "select run_id, arm, seed, config from runs"',
    )


def stored_codes(lake: Lake, owner_id: str | None) -> Iterator[Code]:
    rows = lake.sources.filter(pl.col("owner_id").eq_missing(owner_id)).sort("part").collect()
    for part in rows.partition_by("part") if rows.height else ():
        sources = {row["module"]: Source(row["path"], row["text"]) for row in part.iter_rows(named=True)}
        main = sources.pop("")
        yield Code(
            main, part["class_name"][0], sources, str(Path(main.path).parent), json.loads(part["files"][0])
        )


def _nearest_data(code: Code) -> Code:
    """The lake may come from another machine, or the project may have moved to the current folder."""
    for folder in (Path(code.folder), Path.cwd()):
        if all((folder / name).is_file() for name in code.files):
            return replace(code, folder=str(folder))
    missing = next(name for name in code.files if not Path(code.folder, name).is_file())
    raise InputError(
        f"The run read {Path(code.folder, missing)}, which is gone: a lake keeps no data files.",
        "Put it back, or into this folder. If raybench made it, repeat the sweep with --dry-run.",
    )


def _changes(code: Code, edited: bool) -> Iterator[str]:
    for name, checksum in code.files.items():
        if file_hash(Path(code.folder, name)) != checksum:
            yield f"The data file {Path(code.folder, name)} has changed since the run."
    for source in (code.main, *code.modules.values()):
        if _current(source) != source:
            used = "today's text was used" if edited else "the lake's copy was used (--edited takes today's)"
            yield f"{source.path} has been edited, and {used}."


def _current(source: Source) -> Source:
    return read_source(Path(source.path)) if Path(source.path).is_file() else source


def _as_on_disk(code: Code) -> Code:
    modules = {name: _current(source) for name, source in code.modules.items()}
    return replace(code, main=_current(code.main), modules=modules)
