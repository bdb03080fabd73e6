"""What is found out about an arm before it trains: whether it is sound and fits its track."""

import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from raybench.errors import InputError, Unfit
from raybench.jobs import Check, Checked
from raybench.plugins.data import Split, tensors_in
from raybench.plugins.intervention import Intervention, overrides
from raybench.plugins.run import Run
from raybench.plugins.space import Config, canonical
from raybench.protocol.design import FIRST_TUNING_SEED
from raybench.training.factory import RunFactory, seed_globals
from raybench.training.failures import MACHINE_FAULTS, own_traceback
from raybench.training.reference import train

TRIAL_STEPS = 3
COMPARED_EXAMPLES = 64


def check_arm(
    job: Check, factory: RunFactory, parts: Sequence[type[Intervention]], heartbeat: Callable[[], None]
) -> tuple[Checked, Sequence[Config]]:
    """Run the self-checks and a few steps. Also return the job's configs, less those seen to raise."""
    for part in parts:
        seed_globals(0, factory.device)
        try:
            part().self_check()
        except MACHINE_FAULTS:
            raise
        except Exception as error:
            return Checked("self_check_failed", own_traceback(error)), ()
    configs = [*job.configs, *(config for config in job.spare_configs if config not in job.configs)]
    try:
        position, seconds = _first_that_trains(factory, configs, heartbeat)
    except Unfit as unfit:
        return Checked("unfit", str(unfit)), ()
    fixed = job.track.sampling == "fixed" or _has_fixed_test_set(factory)
    return Checked("ok", seconds=seconds, fixed_test_set=fixed), job.configs[position:] or [configs[position]]


def _first_that_trains(
    factory: RunFactory, configs: Sequence[Config], heartbeat: Callable[[], None]
) -> tuple[int, float]:
    """Return its position and the time of its run. If every config raises, raise the first one's error."""
    heartbeat()
    factory.seed_data(FIRST_TUNING_SEED)
    errors = []
    for position, config in enumerate(configs):
        heartbeat()
        try:
            return position, _time_a_run(factory, config)
        except (InputError, ImportError):
            raise
        except Exception as error:
            # The frames hold the model, whose memory the next config may need.
            traceback.clear_frames(error.__traceback__)
            errors.append(error)
    others = f" The {len(configs) - 1} other configs that were tried failed too." * (len(configs) > 1)
    errors[0].add_note(f"This was with {canonical(configs[0])} on seed {FIRST_TUNING_SEED}.{others}")
    raise errors[0]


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
