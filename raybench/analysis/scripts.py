"""Builds the part of a document that is particular to scripts, and says what could not be seen in them."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raybench.analysis.document import BenchReport, ScriptReport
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


def script_caveats(report: BenchReport) -> Iterator[tuple[str, str]]:
    """Yield a label and a sentence for each caveat of a script's or a trainer's verdict."""
    scores = report.idea.per_seed
    if any(scores) and scores == report.idea.val_per_seed and report.idea.cost.steps is None:
        shared = ", so tuning and confirmation share a split, but not seeds" * bool(report.tuning_seeds)
        yield "split", f"There is no separate test score{shared}."
    if report.script is None:
        return
    if calls := "; ".join(report.script.reseeded):
        yield (
            "reseeded",
            f"These seeds were varied: {calls}. If one splits the data, exempt it with --keep-seed "
            "FILE:LINE.",
        )
    yield (
        "unseen",
        (
            "raybench does not see inside a script. Nor does it notice a change to data that --file does "
            "not name, "
            "to variables that --env does not set, or to code outside the repository and its packages' "
            "versions."
        ),
    )
