"""Feeds one Ray Tune experiment while it runs, through Tune's searcher, scheduler and callback interfaces."""

import logging
import os
import shutil
from pathlib import Path
from typing import Any, NoReturn, Protocol

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from raybench.execution.ray.callbacks import UserCallbacks
from raybench.execution.ray.task import TaskOutput
from raybench.execution.ray.trial import OUTPUT, TuningTrial
from raybench.jobs import Progress, RunResult, Trained

log = logging.getLogger(__name__)

CRASHES_FORGIVEN = 5


class TrialSource(Protocol):
    """What the experiment asks of the dispatcher. Every method is called on Tune's thread."""

    def next_trial(self, trial_id: str) -> dict[str, Any] | str | None:
        """Return a new trial's config, None if there is none yet, or `Searcher.FINISHED`."""

    def is_wanted(self, trial_id: str) -> bool:
        """Return whether a trial that has not started should go on waiting for a device."""

    def is_standby(self, trial_id: str) -> bool: ...

    def trial_reported(self, trial_id: str, output: TaskOutput) -> None: ...

    def trial_ended(self, trial_id: str, error: str | None) -> None: ...

    def experiment_ended(self, error: str | None) -> None: ...

    def user_callbacks(self) -> UserCallbacks | None: ...


class _Hook:
    """The base of the objects that Tune is given. Tune pickles them for a resume that is never asked for."""

    source: TrialSource

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Searcher(_Hook, Searcher):
    """Suggests what the protocol has chosen."""

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        return self.source.next_trial(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class _Scheduler(_Hook, FIFOScheduler):
    """Prefers no waiting trial, so that a freed actor goes to the trial that was suggested to succeed it.

    Tune's default gives it to the oldest, and cancels the actor that was starting for it on another GPU.
    """

    def choose_trial_to_run(self, tune_controller: Any) -> None:
        for trial in list(tune_controller.get_live_trials()):
            if trial.status == Trial.PENDING and not self.source.is_wanted(trial.trial_id):
                tune_controller.stop_trial(trial)


class _Observer(_Hook, tune.Callback):
    """Tells the dispatcher, and then the user's callbacks, what each trial does."""

    def __init__(self) -> None:
        self._trained: set[str] = set()

    def on_step_begin(self, iteration: int, trials: list[Trial], **_: Any) -> None:
        if user := self.source.user_callbacks():
            user.step("on_step_begin", iteration)

    def on_step_end(self, iteration: int, trials: list[Trial], **_: Any) -> None:
        if user := self.source.user_callbacks():
            user.step("on_step_end", iteration)

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        if (user := self.source.user_callbacks()) and not self.source.is_standby(trial.trial_id):
            user.start(iteration, trial)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **_: Any
    ) -> None:
        if (output := result.pop(OUTPUT, None)) is None:
            return
        self.source.trial_reported(trial.trial_id, output)
        if isinstance(output.result, Trained):
            self._trained.add(trial.trial_id)
        has_news = any(isinstance(event, Progress | RunResult) for event in output.events)
        if (user := self.source.user_callbacks()) and has_news:
            user.tell("on_trial_result", iteration, trial, result=result)

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        self._ended(iteration, trial, None)

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        self._ended(iteration, trial, str(trial.get_error()))

    def _ended(self, iteration: int, trial: Trial, error: str | None) -> None:
        self.source.trial_ended(trial.trial_id, error)
        if user := self.source.user_callbacks():
            user.end(iteration, trial, failed=trial.trial_id not in self._trained)
        self._trained.discard(trial.trial_id)
        # Some versions of Tune keep the result as it arrived, with every run's curves.
        trial.last_result.pop(OUTPUT, None)
        if os.path.islink(trial.local_path):
            os.unlink(trial.local_path)
        shutil.rmtree(trial.local_path, ignore_errors=True)


def run_experiments(source: TrialSource, bundle: dict[str, float], folder: Path) -> NoReturn:
    """Run one experiment after another, each until the source says that it is finished or Tune fails."""
    crashes = 0
    while True:
        error = None
        try:
            _tuner(source, bundle, folder).fit()
        except Exception as crash:
            # Tune ends the whole experiment when a large result is lost with its node.
            crashes += 1
            error = repr(crash.__cause__ or crash)
            log.warning("Tune's experiment failed: %s", error)
            if crashes > CRASHES_FORGIVEN:
                raise
        source.experiment_ended(error)
        shutil.rmtree(folder, ignore_errors=True)


def _tuner(source: TrialSource, bundle: dict[str, float], folder: Path) -> tune.Tuner:
    searcher, scheduler, observer = _Searcher(), _Scheduler(), _Observer()
    searcher.source = scheduler.source = observer.source = source
    trainable = tune.with_resources(TuningTrial, tune.PlacementGroupFactory([bundle]))
    # Ray's dashboard shows the actors under this name.
    trainable.__qualname__ = trainable.__name__ = "TuningTrial"
    return tune.Tuner(
        trainable,
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=scheduler,
            reuse_actors=True,
            num_samples=-1,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="raybench",
            storage_path=str(folder),
            callbacks=[observer],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    )
