"""Shows tuning trials to the user's Tune callbacks, and hides the standby trials from them."""

import io
import os
import pickle
import shutil
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from ray.tune.experiment import Trial

from raybench.errors import RaybenchError
from raybench.execution.ray.callback_transfer import states_of
from raybench.execution.ray.messages import CallbackStates, Printed, UseCallbacks


class _Forwarded(io.TextIOBase):
    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send

    def write(self, text: str) -> int:
        self._send(Printed(text))
        return len(text)


class UserCallbacks:
    """Calls the callbacks as Tune would if the sweep's tuning trials were one experiment."""

    def __init__(self, message: UseCallbacks, send: Callable[[object], None]) -> None:
        sys.path += message.import_path
        os.chdir(message.cwd)
        self._callbacks = pickle.loads(message.pickled)
        self._folder = Path(message.folder)
        self._send = send
        self._output: Any = _Forwarded(send)
        self._trials: list[Trial] = []
        self._running: set[str] = set()
        self._call("setup", stop=None, num_samples=None, total_num_samples=None)

    def start(self, iteration: int, trial: Trial) -> None:
        # Loggers write into the trial's folder, which lies in Ray's temporary one.
        kept = self._folder / trial.trial_id
        kept.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(trial.local_path)
        os.symlink(kept, trial.local_path)
        self._trials.append(trial)
        self._running.add(trial.trial_id)
        self.tell("on_trial_start", iteration, trial)

    def tell(self, hook: str, iteration: int, trial: Trial, **arguments: Any) -> None:
        """Call a hook for a trial that has started and not yet ended."""
        if trial.trial_id in self._running:
            self._call(hook, iteration=iteration, trials=self._trials, trial=trial, **arguments)

    def end(self, iteration: int, trial: Trial, *, failed: bool) -> None:
        self.tell("on_trial_error" if failed else "on_trial_complete", iteration, trial)
        self._running.discard(trial.trial_id)

    def step(self, hook: str, iteration: int) -> None:
        self._call(hook, iteration=iteration, trials=self._trials)

    def finish(self) -> CallbackStates:
        self._call("on_experiment_end", trials=self._trials)
        return states_of(self._callbacks)

    def _call(self, hook: str, **arguments: Any) -> None:
        for callback in self._callbacks:
            try:
                with redirect_stdout(self._output), redirect_stderr(self._output):
                    getattr(callback, hook)(**arguments)
            except Exception as error:
                # Tune would swallow an exception from some hooks.
                cause = f"The callback {type(callback).__name__} raised {error!r} in {hook}."
                self._send(
                    RaybenchError(cause, "Correct it or leave it out. The sweep resumes from the lake.")
                )
