"""Thins a run's curves, and builds the result of a trainer's or a script's run. It needs no torch."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from raybench.jobs import RunResult

CURVE_POINTS = 200
"""A longer logged series is thinned to this many points for the lake."""


def reported_result(
    run_id: str,
    name: str,
    *,
    val: float,
    test: float | None,
    seconds: float,
    curves: Mapping[str, list[tuple[int, float]]],
    test_blocks: list[float] | None = None,
    reseeded: list[str] | None = None,
    declared: Collection[str] = (),
    further: Mapping[str, float] | None = None,
) -> RunResult:
    """Return a result in which only the scores, the curves and the time are known. NaN means divergence.

    The last value of each curve but the `declared` metrics' is a further metric, as are those in `further`.
    """
    last = {name: float(points[-1][1]) for name, points in curves.items()}
    metrics = {k: v for k, v in {**last, **(further or {})}.items() if k not in ("val_metric", *declared)}
    ok = math.isfinite(val) and math.isfinite(test or 0.0)
    return RunResult(
        run_id=run_id,
        status="ok" if ok else "diverged",
        val_metric=val if ok else None,
        test_metric=test if ok else None,
        test_blocks=test_blocks if ok else None,
        steps=None,
        examples=None,
        backward_passes=None,
        parameters=None,
        model=name,
        model_shape="",
        update_norm=None,
        weight_norm=None,
        read_validation=None,
        seconds=seconds,
        curves={curve: thinned(points) for curve, points in curves.items()},
        reseeded=reseeded,
        metrics=metrics if ok and metrics else None,
    )


def thinned(points: list[tuple[int, Any]]) -> tuple[list[int], list[float]]:
    """Return the steps and values of at most `CURVE_POINTS` evenly spaced points, ending with the last."""
    kept = points[:: -math.ceil(len(points) / CURVE_POINTS)][::-1]
    return [step for step, _ in kept], [float(value) for _, value in kept]
