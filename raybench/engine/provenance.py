"""What a sweep records about itself: the command, the machine, and the source of every plug-in."""

import json
import platform
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from raybench.engine.store import Store
from raybench.execution import machine
from raybench.inputs.comparisons import Planned, PlannedComparison
from raybench.lake.seals import seal_of
from raybench.plugins.description import Plugin
from raybench.protocol.design import Design
from raybench.scripts.description import ARCHIVES
from raybench.version import __version__

PACKAGES = ("torch", "ray", "numpy", "scipy", "polars", "pyarrow")


def record_sweep(store: Store, planned: Planned, design: Design, command: str, device: str) -> None:
    pairings = [entry for entry in planned if isinstance(entry, PlannedComparison)]
    versions = {"python": platform.python_version(), "raybench": __version__}
    hardware = {"system": platform.system(), "machine": platform.machine(), "cores": machine.cores()}
    row = {
        "command": command,
        "options": json.dumps(asdict(design)),
        "ideas": list(dict.fromkeys(entry.idea.name for entry in planned)),
        "tracks": list(dict.fromkeys(pairing.track.name for pairing in pairings)),
        "git_commit": _git_commit(),
        "versions": json.dumps(versions | {package: _version(package) for package in PACKAGES}),
        "hardware": json.dumps({**hardware, "device": device}),
    }
    store.append("sweeps", [row])
    owners: dict[str, Sequence[Plugin]] = {pairing.track.id: [pairing.track] for pairing in pairings}
    owners |= {arm.id: arm.parts for pairing in pairings for arm in pairing.arms}
    codes = [arm.parts[0].code for p in pairings for arm in p.arms if arm.is_script]
    archives = {name: Path(code.folder, name) for code in codes for name in code.files}
    for name in archives.keys() - set(store.lake.file_names(ARCHIVES) if archives else ()):
        store.lake.put_file(f"{ARCHIVES}/{name}", archives[name].read_bytes())
    stored = set(store.lake.scan("sources").select("owner_id").collect()["owner_id"])
    new = {owner: parts for owner, parts in owners.items() if owner not in stored}
    store.append("sources", (row for owner, parts in new.items() for row in _source_rows(owner, parts)))


def _source_rows(owner_id: str, parts: Sequence[Plugin]) -> Iterator[dict[str, Any]]:
    for position, plugin in enumerate(parts):
        code = plugin.code
        shared = {"owner_id": owner_id, "part": position, "name": plugin.name, "class_name": code.class_name}
        for module, source in {"": code.main, **code.modules}.items():
            row = {**shared, "module": module, **vars(source), "files": json.dumps(code.files)}
            yield {**row, "seal": seal_of(row)}


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _git_commit() -> str | None:
    # `git describe --dirty` would refresh the user's index.
    commands = (
        ["rev-parse", "--verify", "--quiet", "HEAD"],
        ["status", "--porcelain", "--untracked-files=no"],
    )
    try:
        commit, changes = (
            subprocess.run(
                ["git", "--no-optional-locks", *words], capture_output=True, timeout=5
            ).stdout.strip()
            for words in commands
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return commit.decode() + "-dirty" * bool(changes) if commit else None
