"""`rb.sweep`. It is imported with the package, so all that it needs is loaded when it is called."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

if TYPE_CHECKING:
    from raybench.api.result import DryRun, SweepResult
    from raybench.plugins.intervention import Intervention
    from raybench.plugins.trainer import Trainer

Idea: TypeAlias = "str | os.PathLike[str] | type[Intervention] | Trainer"


@overload
def sweep(*ideas: Idea, dry_run: Literal[False] = False, **options: Any) -> SweepResult: ...
@overload
def sweep(*ideas: Idea, dry_run: Literal[True], **options: Any) -> DryRun: ...
def sweep(*ideas: Idea, **options: Any) -> SweepResult | DryRun:
    """Judge ideas against a tuned baseline. The keywords are the flags of `raybench sweep`.

    An idea, `track`, `baseline` or `against` may also be a class or a trainer, wherever it was defined.
    `data` may be a polars or pandas frame, and `lake` an `rb.Lake`.

    >>> result = rb.sweep("clip", "mine.py", MyIdea, seeds=8, track="vision")
    >>> result[0]["practical_verdict"]
    """
    from raybench.api.launch import launch
    from raybench.inputs.arguments import as_words

    return launch(*as_words(ideas, options), keep_ray=True)
