"""Builds the part of a document that is particular to scripts."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from raybench.analysis.document import ScriptReport
from raybench.protocol.comparison import Comparison
from raybench.scripts.description import ScriptArm, ScriptTask


def script_report(comparison: Comparison, runs: Sequence[Mapping[str, Any]]) -> ScriptReport | None:
    """Describe a comparison of scripts from both arms' confirmation runs. Any other comparison gets None."""
    arm = comparison.idea.parts[0]
    if not isinstance(arm, ScriptArm):
        return None
    task = ScriptTask.of(comparison.track.code)
    hooked = all(run["reseeded"] is not None for run in runs)
    return ScriptReport(
        command=shlex.join(task.words),
        diff=arm.diff,
        protected_changed=list(arm.protected),
        seeding="placeholder" if task.takes_seed else "reseeded" if hooked else "none",
        reseeded=sorted({call for run in runs for call in run["reseeded"] or ()}),
    )
