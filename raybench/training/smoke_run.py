"""The start of a run, reduced to a hash: equal hashes show an idea to be repeatable, or to do nothing."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from raybench.jobs import SmokeResult, SmokeRun
from raybench.plugins.data import tensors_in
from raybench.plugins.predictions import Prediction
from raybench.plugins.run import Run
from raybench.protocol.design import FIRST_TUNING_SEED
from raybench.training import rehearsal
from raybench.training.factory import RunFactory
from raybench.training.reference import train
from raybench.training.scoring import leaving_no_trace, predicting

FEWEST_STEPS = 3


def smoke_run(
    factory: RunFactory, job: SmokeRun, predictions: list[Prediction], heartbeat: Callable[[], None]
) -> SmokeResult:
    @contextmanager
    def cut_short(run: Run) -> Iterator[None]:
        yield
        if job.share < 1 and run.step + 1 >= max(FEWEST_STEPS, job.share * run.steps):
            run.stop()

    outcomes, steps, sound = [], 0, None
    warnings: list[str] = []
    for config in job.configs:
        heartbeat()
        run = factory.start(config, FIRST_TUNING_SEED)
        seed_data = factory.seed_data(FIRST_TUNING_SEED)
        meter = train(run, seed_data, around_step=cut_short)
        if job.rehearse and sound is None and not meter.diverged():
            sound = config
            # Scoring may change the run, as a predictor that averages in place does.
            with leaving_no_trace(run):
                rehearsal.score(run, seed_data, meter)
                warnings += rehearsal.broadcasts(run, seed_data)
        steps = max(steps, run.step)
        batch = seed_data.val[: min(seed_data.track.batch_size, run._evaluation_batch.size)]
        with predicting(run) as model, run._track_state.as_it_was(), torch.no_grad():
            output = seed_data.track.forward(model, batch.x)
            values = [
                tensor.double().cpu()
                for tensor in tensors_in((output, seed_data.track.metric(output, batch.y)))
            ]
        content = b"".join(tensor.numpy().tobytes() for tensor in values)
        finite = not meter.diverged() and values[-1].isfinite().all()
        outcomes.append(hashlib.sha256(content).hexdigest() if finite else None)
    if sound is not None:
        heartbeat()
        if job.share < 1:
            rehearsal.end_an_epoch(factory, sound)
        warnings += rehearsal.late_problems(factory, sound, predictions, is_long=job.share < 1)
    return SmokeResult(tuple(outcomes), steps or None, warnings=tuple(warnings))
