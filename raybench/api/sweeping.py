"""Defines `rb.sweep`. It is imported with the package, so all that it needs is loaded when it is called."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, Unpack, overload

if TYPE_CHECKING:
    from raybench.api.result import DryRun, SweepResult
    from raybench.lake import Lake
    from raybench.plugins.intervention import Intervention
    from raybench.plugins.track import Track
    from raybench.plugins.trainer import Trainer

Idea: TypeAlias = "str | os.PathLike[str] | type[Intervention] | Trainer"
Paths: TypeAlias = "str | os.PathLike[str] | Sequence[str | os.PathLike[str]]"
TrackReference: TypeAlias = "str | os.PathLike[str] | type[Track]"


class SweepKeywords(TypedDict, total=False):
    """The keywords of `rb.sweep`, other than `dry_run` and `callbacks`. None stands for the default."""

    track: TrackReference | Sequence[TrackReference] | None
    data: Any
    target: str | None
    task: Literal["regression", "classification"] | None
    drop: str | Sequence[str] | None
    categorical: str | Sequence[str] | None
    group: str | None
    time: str | None
    decimal: Literal["point", "comma"] | None
    dates: Literal["day-first", "month-first"] | None
    script: str | None
    metric: str | None
    lower_is_better: bool | None
    test_metric: str | None
    metric_regex: str | None
    metric_file: str | None
    env: Mapping[str, Any] | str | Sequence[str] | None
    file: Paths | None
    protect: Paths | None
    keep_seed: str | Sequence[str] | None
    folder: str | os.PathLike[str] | None
    baseline: Idea | None
    against: Idea | None
    grid: Mapping[str, Any] | str | Sequence[str] | None
    budget: int | None
    tune_seeds: int | None
    tune_at: Mapping[str, Any] | str | Sequence[str] | None
    seeds: int | None
    protocol: Literal["default", "exact", "lean", "v1"] | None
    timed: bool
    max_runs: int | None
    max_hours: float | None
    wins_only: bool
    margin: str | float | None
    claim: Literal["better", "no-worse"] | None
    replicate: bool
    ablate: bool
    speedup: bool
    length: str | None
    across: Mapping[str, Sequence[float]] | str | None
    allow: str | Sequence[str] | None
    fail_unless: Literal["helps", "no-worse", "replicated"] | None
    tag: Mapping[str, Any] | str | Sequence[str] | None
    keep_going: bool
    lake: str | os.PathLike[str] | Lake | None
    keep_weights: bool
    keep_trained: bool
    engine: Literal["auto", "reference", "lanes"] | None
    cluster: bool
    address: str | None
    workers: int | None
    gpus_per_trial: float | None
    cpus_per_trial: int | None
    ranks: int | None
    timeout: float | None
    checkpoint_every: float | None
    log_to: str | Sequence[str] | None
    quiet: bool
    verbose: bool


@overload
def sweep(
    *ideas: Idea | Sequence[Idea],
    dry_run: Literal[False] = False,
    callbacks: Sequence[Any] | None = None,
    **options: Unpack[SweepKeywords],
) -> SweepResult: ...
@overload
def sweep(
    *ideas: Idea | Sequence[Idea],
    dry_run: Literal[True],
    callbacks: Sequence[Any] | None = None,
    **options: Unpack[SweepKeywords],
) -> DryRun: ...
def sweep(
    *ideas: Idea | Sequence[Idea],
    dry_run: bool | None = None,
    callbacks: Sequence[Any] | None = None,
    **options: Unpack[SweepKeywords],
) -> SweepResult | DryRun:
    """Judge ideas against a tuned baseline.

    Both arms are tuned, and then compared on paired seeds that tuning did not use. Runs that are already in
    the lake are not trained again.

    Args:
        ideas: Built-ins' names, files, folders or a study file; or classes and trainers, wherever defined.
            With `script`, they are its arms: revisions, patches, folders or settings.
        dry_run: Return what would be trained, and train nothing.
        callbacks: Instances of `ray.tune.Callback`. Each tuning run is then a trial of its own, whose config
            holds its knobs and whose results hold `val_metric`. They run in another process, and their
            attributes are copied back when training ends.
        options: The flags of `raybench sweep`, with `_` for `-`. `track`, `baseline` and `against` also take
            classes and trainers, `data` a polars or pandas frame, `grid` and `tag` a dict, and `lake` an
            `rb.Lake`.

    Returns:
        A sequence with one verdict document for each idea and track, which also has frames and plots.

    Raises:
        InputError: An argument is wrong. An idea that fails does not raise: it is `not judged`. With
            `keep_going`, so is one whose file has a mistake.

    >>> result = rb.sweep("clip", "mine.py", MyIdea, seeds=8, track="vision")
    >>> result[0]["practical_verdict"]
    """
    from raybench.api.launch import launch
    from raybench.inputs.arguments import as_words

    listed = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks] if callbacks else []
    return launch(*as_words(ideas, {**options, "dry_run": dry_run}), keep_ray=True, callbacks=listed)
