"""What is found out about an arm before it trains: whether it is sound, fits its track, and earns lanes."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from raybench import lanes
from raybench.errors import InputError, Unfit
from raybench.jobs import REFERENCE, Check, Checked
from raybench.plugins.data import Split, tensors_in
from raybench.plugins.description import Plugin
from raybench.plugins.intervention import Intervention, overrides
from raybench.plugins.run import Run
from raybench.plugins.source import is_local
from raybench.plugins.space import Config
from raybench.protocol.design import FIRST_TUNING_SEED
from raybench.training.factory import RunFactory, seed_globals
from raybench.training.failures import MACHINE_FAULTS, own_traceback
from raybench.training.reference import train

TRIAL_STEPS = 3
COMPARED_EXAMPLES = 64


def check(
    job: Check, factory: RunFactory, parts: Sequence[type[Intervention]], tick: Callable[[], None]
) -> Checked:
    for part in parts:
        seed_globals(0, factory.device)
        try:
            part().self_check()
        except MACHINE_FAULTS:
            raise
        except Exception as error:
            return Checked("self_check_failed", own_traceback(error))
    tick()
    try:
        seconds = _time_a_run(factory, job.configs[0])
    except Unfit as unfit:
        return Checked("unfit", str(unfit))
    fixed = job.track.sampling == "fixed" or _has_fixed_test_set(factory)
    if job.engine == "reference":
        return Checked("ok", seconds=seconds, fixed_test_set=fixed)
    tick()
    earned = lanes.qualify(factory, job.configs, tick)
    return Checked("ok", earned.reason, (*earned.kernels, REFERENCE), earned.lanes, seconds, fixed)


def _time_a_run(factory: RunFactory, config: Config) -> float:
    """Take a few steps, and scale up the time of the quickest. A `fit` cannot be tried in part."""
    run = factory.start(config, FIRST_TUNING_SEED)
    if overrides(factory.idea, "fit"):
        return 0.0
    times = []

    @contextmanager
    def timed(run: Run) -> Iterator[None]:
        started = time.perf_counter()
        yield
        times.append(time.perf_counter() - started)
        if len(times) == TRIAL_STEPS:
            run.stop()

    train(run, factory.seed_data(FIRST_TUNING_SEED), around_step=timed)
    if not times:
        raise InputError("The `batches` hook gave no batch, so nothing was trained.", "Yield at least one.")
    scheduled = any("initial_lr" in group for group in run.optimizer.param_groups)
    if scheduled and not overrides(factory.idea, "lr_scale"):
        raise InputError(
            "It uses a scheduler of torch's, whose rates the loop would overwrite before each step.",
            "Return the schedule's factor from `lr_scale(self, run, progress)` instead.",
        )
    return min(times) * run.steps


def _has_fixed_test_set(factory: RunFactory) -> bool:
    first, second = (_fingerprint(factory.seed_data(FIRST_TUNING_SEED + offset).test) for offset in (0, 1))
    same_shapes = [part.shape for part in first] == [part.shape for part in second]
    return same_shapes and all(torch.allclose(*pair, atol=1e-4) for pair in zip(first, second, strict=True))


def _fingerprint(split: Split) -> list[torch.Tensor]:
    """The split's values, sorted and scaled, since a seed may reorder or restandardise the same examples."""
    examples = split.tensors or split[:COMPARED_EXAMPLES][:2]
    columns = [tensor.double().nan_to_num().sort(0).values for tensor in tensors_in(examples)]
    return [((column - column[0]) / (column[-1] - column[0])).nan_to_num() for column in columns]


@contextmanager
def only_declared_files(plugins: Sequence[Plugin]) -> Iterator[None]:
    """Refuse a plug-in that reads a file beside it without listing it: editing it would retrain nothing."""
    opened: set[str] = set()
    watching = True

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        if watching and event == "open":
            path, _, flags = arguments
            if isinstance(path, str | os.PathLike) and not flags & os.O_WRONLY:
                opened.add(os.path.abspath(path))

    sys.addaudithook(watch)
    # A file written since then is the plug-in's own output. File systems' clocks are coarse.
    started = time.time() - 0.05
    try:
        yield
    finally:
        watching = False
    declared = {Path(p.code.folder, file).resolve() for p in plugins for file in p.code.files}
    declared |= {Path(s.path) for p in plugins for s in (p.code.main, *p.code.modules.values())}
    for path in sorted({Path(name).resolve() for name in opened} - declared):
        for plugin in plugins:
            if _is_data_beside(path, Path(plugin.code.folder).resolve()) and path.stat().st_mtime < started:
                name = path.relative_to(Path(plugin.code.folder).resolve()).as_posix()
                raise InputError(
                    f"{name} is read but not listed in `files`, so a change to it would go unnoticed.",
                    f'Add files = ["{name}"], or its folder, to the class that reads it.',
                )


def _is_data_beside(path: Path, folder: Path) -> bool:
    if not (path.is_relative_to(folder) and path.is_file() and is_local(path)):
        return False
    return not any(part.startswith((".", "__pycache__")) for part in path.relative_to(folder).parts)
