"""Says what raybench could not see in a script, and what it changed there."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raybench.analysis.document import BenchReport

_UNSEEN = (
    "raybench does not see inside a script. Nor does it notice a change to data that --file does not name, "
    "to variables that --env does not set, or to code outside the repository and its packages' versions."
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
        fix = "If one splits the data, exempt it with --keep-seed FILE:LINE."
        yield "reseeded", f"These seeds were varied: {calls}. {fix}"
    yield "unseen", _UNSEEN
