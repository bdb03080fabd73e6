"""What is found out about an arm before it trains: whether it is sound and fits its track."""

import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import zip_longest
from typing import Any

import torch

from raybench.errors import InputError, Unfit
from raybench.jobs import Check, Checked
from raybench.plugins.data import Split, tensors_in
from raybench.plugins.intervention import Intervention, overrides
from raybench.plugins.run import Run
from raybench.plugins.space import Config, canonical
from raybench.plugins.streamed import StreamedSplit
from raybench.plugins.streams import seed_globals
from raybench.protocol.design import FIRST_TUNING_SEED
from raybench.training.cuda_state import synchronize
from raybench.training.factory import RunFactory
from raybench.training.failures import own_traceback, reraise_machine_fault
from raybench.training.ranks import Group
from raybench.training.reference import train

TRIAL_STEPS = 3
SCHEDULE_POINTS = (0.01, 0.25, 0.5, 0.75, 0.99)
COMPARED_EXAMPLES = 64


def check_arm(
    job: Check, factory: RunFactory, parts: Sequence[type[Intervention]], heartbeat: Callable[[], None]
) -> tuple[Checked, Sequence[Config]]:
    """Run the self-checks and a few steps. Also return the job's configs, less those seen to raise."""
    for part in parts:
        seed_globals(0, factory.device)
        try:
            part().self_check()
        except Exception as error:
            reraise_machine_fault(error)
            return Checked("self_check_failed", own_traceback(error)), ()
    configs = [*job.configs, *(config for config in job.spare_configs if config not in job.configs)]
    try:
        position, seconds, hides = _first_that_trains(factory, configs, heartbeat)
    except Unfit as unfit:
        return Checked("unfit", str(unfit)), ()
    factory.rewind(factory.seed_data(FIRST_TUNING_SEED))
    fixed = job.track.sampling == "fixed" or _has_fixed_test_set(factory)
    checked = Checked("ok", seconds=seconds, fixed_test_set=fixed, hides_schedule=hides)
    return checked, job.configs[position:] or [configs[position]]


def _first_that_trains(
    factory: RunFactory, configs: Sequence[Config], heartbeat: Callable[[], None]
) -> tuple[int, float, bool]:
    """Return its position and what `_try_a_run` found. If every config raises, raise the first error."""
    heartbeat()
    _check_stream(factory)
    errors = []
    for position, config in enumerate(configs):
        heartbeat()
        try:
            return position, *_try_a_run(factory, config)
        except (InputError, ImportError):
            raise
        except Exception as error:
            # The frames hold the model, whose memory the next config may need.
            traceback.clear_frames(error.__traceback__)
            errors.append(error)
    others = f" The {len(configs) - 1} other configs that were tried failed too." * (len(configs) > 1)
    errors[0].add_note(f"This was with {canonical(configs[0])} on seed {FIRST_TUNING_SEED}.{others}")
    raise errors[0]


def _check_stream(factory: RunFactory) -> None:
    """Refuse a stream that starts differently each time, since the arms would train on different data."""
    starts: list[Any] = []
    while len(starts) < 2 and isinstance((data := factory.seed_data(FIRST_TUNING_SEED)).train, StreamedSplit):
        stream: Any = data.train.for_run()
        stream.workers = 0
        starts.append(tensors_in(next(stream.in_order(0, data.track.batch_size), ())))
        factory.rewind(data)
    if starts and not all(
        one.shape == other.shape and torch.allclose(one, other, 0, 0, equal_nan=True)
        for one, other in zip_longest(*starts, fillvalue=torch.zeros(0))
    ):
        raise InputError(
            "The training stream gave two different first batches for one seed, so nothing is paired.",
            "Start it anew in `__iter__`, and seed its generators with the `seed` that `data` is given.",
        )


def _try_a_run(factory: RunFactory, config: Config) -> tuple[float, bool]:
    """Take a few steps. Return the time of a whole run, and whether the idea hides the track's schedule.

    A `fit` cannot be tried in part.
    """
    run = factory.start(config, FIRST_TUNING_SEED)
    if overrides(factory.idea, "fit"):
        if Group.rank:
            raise Unfit("Its `fit` replaces the loop, which is what spreads a run over several ranks.")
        return 0.0, False
    times = []

    @contextmanager
    def timed(run: Run) -> Iterator[None]:
        synchronize(run.device)
        started = time.perf_counter()
        yield
        synchronize(run.device)
        times.append(time.perf_counter() - started)
        if len(times) == TRIAL_STEPS:
            run.stop()

    train(run, factory.seed_data(FIRST_TUNING_SEED), around_step=timed)
    if not times:
        raise InputError("The `batches` hook gave no batch, so nothing was trained.", "Yield at least one.")
    seconds = min(times) * run.steps
    if len({float(run.track.lr_scale(progress)) for progress in (0.0, *SCHEDULE_POINTS)}) == 1:
        return seconds, False
    if overrides(factory.idea, "lr_scale"):
        return seconds, _ignores_the_tracks_schedule(run)
    if any("initial_lr" in group for group in run.optimizer.param_groups):
        raise InputError(
            "It uses a scheduler of torch's on a track that has a schedule of its own, so both would act.",
            "Write the schedule in `lr_scale(self, run, progress)`, or return 1.0 from that hook to replace "
            "the track's schedule with the scheduler.",
        )
    return seconds, False


def _ignores_the_tracks_schedule(run: Run) -> bool:
    """Return whether the idea's `lr_scale` never asks for the track's, early or late in the run."""
    asked, schedule = [], run.track.lr_scale

    def noting(progress: float) -> float:
        asked.append(progress)
        return schedule(progress)

    vars(run.track)["lr_scale"] = noting
    for progress in SCHEDULE_POINTS:
        run.step, run.epoch = int(progress * run.steps), int(progress * run.hp.epochs)
        # The hook may rely on something that the skipped steps would have left.
        with suppress(Exception):
            run.idea.lr_scale(run, progress)
    return not asked


def _has_fixed_test_set(factory: RunFactory) -> bool:
    first, second = (_fingerprint(factory.seed_data(FIRST_TUNING_SEED + offset).test) for offset in (0, 1))
    same_shapes = [part.shape for part in first] == [part.shape for part in second]
    return same_shapes and all(torch.allclose(*pair, atol=1e-4) for pair in zip(first, second, strict=True))


def _fingerprint(split: Split) -> list[torch.Tensor]:
    """The split's values, sorted and scaled, since a seed may reorder or restandardise the same examples."""
    examples = split.tensors or split[:COMPARED_EXAMPLES][:2]
    columns = [tensor.double().nan_to_num().sort(0).values for tensor in tensors_in(examples)]
    return [((column - column[0]) / (column[-1] - column[0])).nan_to_num() for column in columns]
