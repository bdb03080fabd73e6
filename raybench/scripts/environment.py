"""Builds the environment of a script's run, and reads what its Python hooks have noted."""

import json
import os
import socket
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raybench.processes import THREAD_VARIABLES, users_environment
from raybench.scripts.command import filled, search_path
from raybench.scripts.description import ScriptTask
from raybench.scripts.process import FOLDER_VARIABLE

HOOKS = Path(__file__).with_name("hooks")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment_of(task: ScriptTask, values: Mapping[str, Any], run_id: str, notes: Path) -> dict[str, str]:
    """Return the user's own environment, with the run's resources and the hooks."""
    environment = users_environment()
    environment |= {
        "PATH": search_path(environment),
        "PWD": os.path.normpath(os.path.join(values["root"], task.folder)),
        "PYTHONUNBUFFERED": "1",
        "MASTER_PORT": str(values["port"]),
        "PET_MASTER_PORT": str(values["port"]),  # torchrun reads its flags from PET_ variables.
        "RAYBENCH_RUN_ID": run_id,
        FOLDER_VARIABLE: values["dir"],
    }
    if task.threads:
        environment |= dict.fromkeys(THREAD_VARIABLES, str(task.threads))
    if values["gpus"] > 1:
        environment["PET_NPROC_PER_NODE"] = str(values["gpus"])
    if any(Path(task.root, folder, ".venv").is_dir() for folder in (".", task.folder)):
        # uv would otherwise install the copy into the user's own environment.
        environment["UV_NO_SYNC"] = "1"
    environment |= {name: filled(value, values) for name, value in task.env.items()}
    settings = {
        "checkout": task.root,
        "copy": values["root"],
        "seed": None if task.takes_seed else values["seed"],
        "kept_seeds": task.kept_seeds,
        "notes": str(notes),
    }
    python_path = os.pathsep.join(filter(None, [str(HOOKS), environment.get("PYTHONPATH")]))
    return environment | {"PYTHONPATH": python_path, "RAYBENCH_HOOKS": json.dumps(settings)}


def read_notes(notes: Path) -> dict[str, list[str]] | None:
    """Return the hooks' notes by their kind, or None if no Python loaded the hooks."""
    if not notes.exists():
        return None
    found = defaultdict(list)
    for line in dict.fromkeys(notes.read_text().split("\n")[:-1]):
        kind, text = json.loads(line)
        found[kind].append(text)
    return found
