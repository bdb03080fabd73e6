"""Takes `raybench check` through the parts of a run that its first steps do not reach."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from raybench.errors import FIX
from raybench.jobs import RunSpec
from raybench.plugins.predictions import Prediction
from raybench.plugins.run import Run
from raybench.plugins.space import Config
from raybench.plugins.streamed import StreamedSplit
from raybench.plugins.track_knobs import keeps_own_steps, task_knobs
from raybench.protocol.design import FIRST_TUNING_SEED
from raybench.training.examples import example_scores
from raybench.training.factory import RunFactory, SeedData, declared_knobs
from raybench.training.failures import failure
from raybench.training.meter import Meter
from raybench.training.probing import measure
from raybench.training.reference import train
from raybench.training.scoring import evaluate, predicting

MOST_BATCHES = 32
"""Held-out data of more evaluation batches than this is scored only in part."""
SHORT_RUN_STEPS = 20


def score(run: Run, seed_data: SeedData, meter: Meter) -> None:
    """Score a run as a confirmation run is scored, and drop the scores."""
    batch, splits = run._evaluation_batch, (seed_data.val, seed_data.test)
    if sum(map(len, splits)) <= MOST_BATCHES * batch.size:
        meter.result("", evaluate(run, seed_data, score_test=True), 0.0)
        return
    with predicting(run) as model, run._track_state.as_it_was():
        for split in splits:
            start = split.for_run()
            start._size = min(len(split), 2 * batch.size + len(split) % batch.size)
            example_scores(seed_data.track, model, start, batch)


def end_an_epoch(factory: RunFactory, config: Config) -> None:
    """Train on an epoch's last two batches, of which the second may be short, and on the next one's first."""
    run = factory.start(config, FIRST_TUNING_SEED)
    if isinstance(run.train, StreamedSplit):
        return
    batches = math.ceil(len(run.train) / run.hp.batch_size)
    if batches > run.steps:
        return
    run._skip = max(0, batches - 2)

    @contextmanager
    def three_steps(run: Run) -> Iterator[None]:
        yield
        if run.step >= 2:
            run.stop()

    train(run, factory.seed_data(FIRST_TUNING_SEED), around_step=three_steps)


def late_problems(
    factory: RunFactory, config: Config, predictions: list[Prediction], *, is_long: bool
) -> Iterator[str]:
    """Yield a warning for what fails in a whole run with its probes, shortened if it `is_long`.

    These are not errors, since an idea may rightly count on more steps than it gets here.
    """
    short = {**config, "steps": SHORT_RUN_STEPS} if is_long else config
    if is_long and not _can_be_shortened(factory):
        return
    where = f"In a run cut to {SHORT_RUN_STEPS} steps" if is_long else "In a run"
    try:
        if predictions:
            for found in measure(factory, RunSpec("", short, FIRST_TUNING_SEED), predictions, config):
                if found.status == "error":
                    said = found.message.strip().rpartition("\n")[2]
                    yield f"{where}, the probe of {found.prediction!r} failed: {said}"
        elif is_long:
            train(factory.start(short, FIRST_TUNING_SEED), factory.seed_data(FIRST_TUNING_SEED))
    except Exception as error:
        failed = failure(error)
        place = f" ({failed.fault.file}, line {failed.fault.line})" if failed.fault.file else ""
        fix = failed.detail.partition(FIX)[2]
        yield f"{where} it failed: {failed.message.rstrip('.')}{place}. {fix}".strip()


def _can_be_shortened(factory: RunFactory) -> bool:
    """Return whether a knob `steps` would set the budget, and nothing else."""
    taken = {*declared_knobs(factory.idea), *task_knobs(factory.track)}
    return "steps" not in taken and not keeps_own_steps(factory.track)


def broadcasts(run: Run, seed_data: SeedData) -> Iterator[str]:
    """Yield a warning if the criterion or the metric sets each output against every target."""
    track, shapes = seed_data.track, {}
    # Whatever cannot be computed here has been found where it matters.
    with suppress(Exception), predicting(run) as model, torch.no_grad():
        for size in (2, 3):
            batch = seed_data.val[:size]
            output = track.forward(model, batch.x)
            for hook in ("criterion", "metric"):
                shapes[hook, size] = getattr(track, hook)(output, batch.y).shape[:2]
    for hook in ("criterion", "metric"):
        if all(shapes.get((hook, size)) == (size, size) for size in (2, 3)):
            yield (
                f"The track's {hook} gives n × n values for n examples, as when outputs of shape (n, 1) meet "
                "targets of shape (n,). Unless that is meant, give both one shape."
            )
            return
