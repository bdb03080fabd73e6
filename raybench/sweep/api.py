"""`rb.sweep`. It is imported with the package, so all that it needs is loaded when it is called."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Literal, overload

if TYPE_CHECKING:
    from raybench.sweep.result import DryRun, SweepResult

Idea = str | os.PathLike[str]


@overload
def sweep(*ideas: Idea, dry_run: Literal[False] = False, **options: Any) -> SweepResult: ...
@overload
def sweep(*ideas: Idea, dry_run: Literal[True], **options: Any) -> DryRun: ...
def sweep(*ideas: Idea, **options: Any) -> SweepResult | DryRun:
    """Judge ideas against a tuned baseline. The keywords are the flags of `raybench sweep`.

    >>> result = rb.sweep("clip", "mine.py", seeds=8, track="vision")
    >>> result[0]["practical_verdict"]
    """
    from raybench.sweep.launch import launch

    return launch([os.fspath(idea) for idea in ideas], options, keep_ray=True)
