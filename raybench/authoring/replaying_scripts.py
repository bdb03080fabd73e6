"""Runs one of a lake's runs of a script again, from the files that the lake kept."""

import hashlib
import sys
from dataclasses import replace
from pathlib import Path

from raybench.errors import InputError, RaybenchError, RunFailed
from raybench.inputs.generated import save_generated
from raybench.jobs import RunEvent, RunOutput, RunResult, RunSpec
from raybench.lake import Lake
from raybench.plugins.description import Code
from raybench.scripts.description import ARCHIVES, ScriptTask
from raybench.training.context import JobContext


def task_code(stored: Code) -> Code:
    """Return a script's task as the lake has it, reading its data from the checkout that it ran in."""
    return replace(stored, folder=ScriptTask.of(stored).root)


def rerun_script(
    lake: Lake, task: Code, arm: Code, name: str, spec: RunSpec, *, score_test: bool
) -> RunResult:
    """Run the command in a temporary copy of the arm. What it prints goes to standard error."""
    from raybench.training.script import ScriptRun

    if missing := arm.files.keys() - set(lake.file_names(ARCHIVES)):
        raise InputError(
            f"The lake lacks {ARCHIVES}/{min(missing)}.", "Copy that folder along with its tables."
        )
    archives = {file: lake.read_file(f"{ARCHIVES}/{Path(file).name}") for file in arm.files}
    for file in (file for file in archives if hashlib.sha256(archives[file]).hexdigest() != arm.files[file]):
        raise InputError(
            f"{ARCHIVES}/{file} is not the archive that the sweep stored.", "Copy it from the original lake."
        )
    folder = save_generated(archives)

    def show(event: RunEvent) -> None:
        if isinstance(event, RunOutput):
            sys.stderr.write(event.text)

    try:
        with JobContext(send=show).run("") as context:
            run = ScriptRun(task, replace(arm, folder=str(folder)), replace(spec, run_id=""), context)
            return run.to_the_end(name, score_test=score_test)
    except RunFailed as failed:
        raise RaybenchError(f"The run stopped: {failed.message}.", "Its output is above.") from None
