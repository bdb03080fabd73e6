"""The contract for a trainer: a function that trains and scores a model by itself, in any framework."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, SupportsFloat, get_args

from raybench.errors import InputError
from raybench.plugins.description import Sampling

Function = Callable[..., Any]


class TrainerRun:
    """What a trainer with a third argument is given: the run's id, its folder, and a way to report.

    >>> run.report(step=100, val_loss=0.41, accuracy=0.87)
    """

    def __init__(self, context: Any) -> None:
        self._context = context
        self.id: str = context.run_id
        """The run's id in the lake. It is empty under `raybench check`."""
        self.curves: dict[str, list[tuple[int, float]]] = {}
        """The steps and values reported so far, by name."""

    @property
    def folder(self) -> Path:
        """The run's own folder. A run that is killed finds it as it was when it is tried again."""
        return self._context.folder

    def report(self, step: int, **metrics: SupportsFloat) -> None:
        """Record metrics at a step. They show in `raybench status` at once, and land in the lake's curves."""
        values = {name: float(value) for name, value in metrics.items()}
        for name, value in values.items():
            self.curves.setdefault(name, []).append((int(step), value))
        self._context.report(int(step), None, values)


def takes_run(function: Function) -> bool:
    """Return whether a trainer has a third required argument."""
    parameters = inspect.signature(function).parameters.values()
    positional = (p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return sum(parameter.default is parameter.empty for parameter in positional) == 3


@dataclass(frozen=True, eq=False)
class Trainer:
    """What `rb.trainer` makes of a function. It can still be called."""

    function: Function
    module: str
    """In which it was declared."""
    metric: str
    lower_is_better: bool
    space: Mapping[str, Any]
    sampling: Sampling | None
    files: Sequence[str]
    name: str | None
    track: str | None
    device: Literal["cpu"] | None = None
    tags: Mapping[str, Any] | None = None

    def __call__(self, config: dict[str, Any], seed: int, *run: TrainerRun) -> Any:
        return self.function(config, seed, *run)


def trainer(
    function: None = None,
    /,
    *,
    metric: str | None = None,
    lower_is_better: bool | None = None,
    space: Mapping[str, Any] | None = None,
    sampling: Sampling | None = None,
    files: Sequence[str] = (),
    name: str | None = None,
    track: str | None = None,
    device: Literal["cpu"] | None = None,
    tags: Mapping[str, Any] | None = None,
) -> Callable[[Function], Trainer]:
    """Declare a function from a config and a seed to a validation score and a test score.

    The test score may be a function, which is then not called while tuning. A score may be an array with a
    value for each example, which `sampling="fixed"` needs. `track` names the task in reports.
    One validation score alone is enough. A third required argument is given an `rb.TrainerRun`.
    `device="cpu"` says that it has no use for a GPU, so that a sweep of such trainers runs on all the cores.
    `tags` label its verdicts.

    >>> @rb.trainer(metric="RMSE", lower_is_better=True, space={"alpha": [0.1, 1.0, 10.0]})
    ... def ridge(config, seed):
    ...     ...
    ...     return validation_score, test_score
    """
    if function is not None or not isinstance(metric, str) or not isinstance(lower_is_better, bool):
        raise InputError(
            "rb.trainer needs the metric's name and its direction.",
            'Write @rb.trainer(metric="accuracy", lower_is_better=False).',
        )
    if sampling is not None and sampling not in get_args(Sampling):
        raise InputError(
            f"A trainer's sampling is {sampling!r}.", f"Choose from: {', '.join(get_args(Sampling))}."
        )
    if device not in (None, "cpu"):
        raise InputError(
            f"A trainer's `device` is {device!r}.", 'Write device="cpu", or leave it out to get a GPU.'
        )
    if isinstance(files, str):
        raise InputError("A trainer's `files` is not a list.", f"Write files=[{files!r}].")
    for key, text in (("name", name), ("track", track)):
        if text is not None and not (isinstance(text, str) and text.strip() and text.isprintable()):
            raise InputError(f"A trainer's `{key}` is {text!r}.", "Give it one line of text.")
    module, knobs = sys._getframe(1).f_globals.get("__name__", ""), {} if space is None else space
    return lambda train: Trainer(
        train, module, metric, lower_is_better, knobs, sampling, files, name, track, device, tags
    )
