"""Decides when a run is saved, and resumes it at the batch where it stood."""

import json
import os
import random
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar
from zipfile import ZipFile

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.utils.hooks import RemovableHandle

from raybench.jobs import CheckpointNews, CheckpointPlan
from raybench.plugins.data import Batch, Split
from raybench.plugins.intervention import overrides
from raybench.plugins.run import Knobs, Run
from raybench.training import work
from raybench.training.checkpoints import archive, objects
from raybench.training.checkpoints.objects import Unsavable
from raybench.training.checkpoints.position import DataPosition, Mark
from raybench.training.checkpoints.start import Start
from raybench.training.context import RunContext
from raybench.training.factory import Optimizers, RunFactory
from raybench.training.failures import summary
from raybench.version import __version__

T = TypeVar("T")

LARGEST_SHARE = 0.02
"""Unless the user chose the interval, it grows so that saving takes no more than this share of a run."""
SHORT_SHARE = 0.01
"""A run that should end within this share of the interval is not watched, which saves it milliseconds."""
NOW, EPOCH = "now", "epoch"
"""The folders of a checkpoint. The second holds the start of the epoch, for an idea's own `batches`."""

_slowest_step: dict[str | None, float] = {}
"""The most seconds that a run of each arm has taken for a step in this process."""


class _CannotResume(BaseException):
    """Ends an attempt whose checkpoint did not load. The loop takes no such exception for the idea's."""


class NoCheckpoints:
    """Times a run that is not saved."""

    def start_clock(self) -> None:
        self._started = time.perf_counter()

    def seconds(self) -> float:
        """Return the time of the run so far, over all its attempts, without that of saving and loading."""
        return time.perf_counter() - self._started

    def begin(self, run: Run, *, counted: bool) -> None:
        """Take note of a run that has just started. `counted` says whether its arithmetic is counted."""

    def resume(self, *loop: object) -> None:
        """Load the checkpoint, if there is one. The attributes of `loop` are saved with the run."""

    def batches(self, run: Run) -> Iterable[Batch]:
        """Return the rest of this epoch's batches. A checkpoint is taken before the next is fetched."""
        return run.idea.batches(run)


class Checkpointer(NoCheckpoints):
    """Keeps the latest checkpoint of one run, in the file that is named after it in the plan's folder."""

    def __init__(self, plan: CheckpointPlan, factory: RunFactory, context: RunContext) -> None:
        self._plan, self._factory, self._context = plan, factory, context
        self._file = Path(plan.folder, context.run_id)
        self._identity = {"run_id": context.run_id, "raybench": __version__, "python": sys.version[:4]}
        self._told: set[str] = set()

    def around(self, train: Callable[..., T]) -> T:
        """Call `train` with this as its `checkpoints`, and once more if the checkpoint cannot be loaded."""
        try:
            result = train(checkpoints=self)
        except _CannotResume as error:
            self._tell("problem", f"starts a run again, since its checkpoint cannot be loaded: {error}")
            self._file.unlink(missing_ok=True)
            result = train(checkpoints=self)
        if overrides(self._factory.idea, "fit") and self.seconds() > self._plan.seconds:
            self._tell("problem", "has no checkpoints, since `fit` takes the place of the loop")
        pace, arm = self.seconds() / max(1, self._run.steps), self._factory.identity
        _slowest_step[arm] = max(pace, _slowest_step.get(arm, 0.0))
        del self._run, self._start, self._loop, self._position
        return result

    def begin(self, run: Run, *, counted: bool) -> None:
        self._run, self._counted, self._due = run, counted, self._plan.seconds
        self._start: Start | Unsavable | None = None
        self._loop: tuple[object, ...] = ()
        self._replay: dict[str, Any] | None = None
        """The header of a checkpoint to which the idea's own batches have yet to be brought."""
        self._saved_epoch: int | None = 0
        """The epoch whose start is in the file. That of the first is the start of the run."""
        self._epoch_began, self._last_epoch = 0.0, 0.0
        self._position: DataPosition | None = None
        self._mark: Mark | Unsavable | None = None
        """The place in an epoch that is being saved, or that has been loaded and is yet to be reached."""
        expected = _slowest_step.get(self._factory.identity, np.inf) * run.steps
        is_short = expected < SHORT_SHARE * self._plan.seconds and not self._file.exists()
        if is_short or overrides(type(run.idea), "fit"):
            return
        modules = self._factory.shared.modules if self._factory.shared else []
        own = {"model": run.model, "optimizer": run.optimizer, "self": run.idea, "run": run}
        data = {"track": run.track, "train": run.train, "val": run._val}
        data |= {f"__module{position}": module for position, module in enumerate(modules)}
        with self._off_the_clock():
            try:
                self._start = Start(own, data, (Run, Knobs, Split, Optimizers, *work.STATE_CLASSES))
            except Unsavable as problem:
                self._start = problem
            if not overrides(type(run.idea), "batches"):
                self._position = DataPosition(run)

    def resume(self, *loop: object) -> None:
        self._loop = loop
        if not (isinstance(self._start, Start) and self._file.exists()):
            return
        with self._opened() as file:
            header = json.loads(file.comment)
            for key, ours in self._identity.items():
                if header[key] != ours:
                    raise ValueError(f"its {key} is {header[key]}, and not {ours}")
        if self._counted and not header["counted"]:
            raise RuntimeError("This run could not be counted before it was saved.")
        self._saved_epoch = header["epoch"]
        if header["iterator"]:
            self._replay = header
            self._load(EPOCH)
        else:
            self._load(NOW)
            self._tell("resumed")

    def batches(self, run: Run) -> Iterable[Batch]:
        if self._start is None:
            return run.idea.batches(run)
        return self._usual_batches(self._position) if self._position else self._own_batches(run)

    def _usual_batches(self, position: DataPosition) -> Iterator[Batch]:
        try:
            with self._off_the_clock():
                batches = (
                    position.go_to(self._mark) if isinstance(self._mark, Mark) else position.begin_epoch()
                )
        except Exception as error:
            raise _CannotResume(summary(error)) from error
        self._mark = None
        for batch in batches:
            is_due = self.seconds() >= self._due
            self._mark = position.mark(batch) if is_due or not position.compares else None
            yield batch
            if self._mark and self.seconds() >= self._due:
                self._save()
            self._mark = None

    def _own_batches(self, run: Run) -> Iterator[Batch]:
        """A generator cannot be saved. So the start of its epoch is, from which it can be run again."""
        self._last_epoch, self._epoch_began = self.seconds() - self._epoch_began, self.seconds()
        if run.epoch != self._saved_epoch and self.seconds() + 1.5 * self._last_epoch >= self._due:
            self._save()
        iterator = self._replayed(run) if self._replay else iter(run.idea.batches(run))
        for batch in iterator:
            yield batch
            if self.seconds() >= self._due and run.epoch == self._saved_epoch:
                self._save(iterator)

    def _replayed(self, run: Run) -> Iterator[Batch]:
        """Run the idea's `batches` up to the checkpoint, or else go back to the start of the epoch."""
        assert self._replay and isinstance(self._start, Start)
        header, self._replay = self._replay, None
        began, before = self.seconds(), self._extra()
        iterator = iter(run.idea.batches(run))
        for _ in range(header["position"]):
            next(iterator, None)
        if archive.describe_iterator(self._start, iterator)[0] == header["iterator"]:
            self._load(NOW)
        else:
            self._tell(
                "problem", "repeats part of an epoch, since its `batches` depends on the steps between"
            )
            self._load(EPOCH, before)
            iterator = iter(run.idea.batches(run))
        self._epoch_began = min(began, self.seconds())  # Loading may have set the clock back.
        self._tell("resumed")
        return iterator

    def _extra(self) -> dict[str, Any]:
        """Return the state that cannot be reached from the run."""
        device = self._run.device
        return {
            "loop": [dict(vars(part)) for part in self._loop],
            "seconds": self.seconds(),
            "python": random.getstate(),
            "numpy": np.random.get_state(),
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
            "mark": self._mark,
            "next_hook": RemovableHandle.next_id,
        }

    def _load(self, folder: str, extra_at_start: dict[str, Any] | None = None) -> None:
        assert isinstance(self._start, Start)
        with self._opened() as file, work.uncounted():
            extra = archive.load(self._start, file, folder) or extra_at_start
        if extra is None:
            return
        for part, attributes in zip(self._loop, extra["loop"], strict=True):
            vars(part).update(attributes)
        random.setstate(extra["python"])
        np.random.set_state(extra["numpy"])
        torch.set_rng_state(extra["torch"])
        if extra["cuda"] is not None:
            torch.cuda.set_rng_state(extra["cuda"], self._run.device)
        RemovableHandle.next_id = max(RemovableHandle.next_id, extra["next_hook"])
        self._mark = extra["mark"]
        self._started = time.perf_counter() - extra["seconds"]
        self._due = extra["seconds"] + self._plan.seconds

    @contextmanager
    def _opened(self) -> Iterator[ZipFile]:
        try:
            with ZipFile(self._file) as file:
                yield file
        except Exception as error:
            raise _CannotResume(summary(error)) from error

    def _save(self, iterator: Iterator[Batch] | None = None) -> None:
        """Replace the file, whole or not at all. A run that cannot be saved says so, and goes on."""
        began, extra, draft = time.perf_counter(), self._extra(), self._file.with_suffix(f".{os.getpid()}")
        with self._off_the_clock():
            try:
                self._write(draft, extra, iterator)
                draft.replace(self._file)
                self._saved_epoch = self._run.epoch
                self._tell("saved")
            except Unsavable as problem:
                where = "inside an epoch" if iterator else "and would start again if it were stopped"
                self._tell("problem", f"cannot be saved {where}: {problem}")
            except Exception as error:
                self._tell("problem", f"could not be saved in {self._file.parent}: {summary(error)}")
            finally:
                draft.unlink(missing_ok=True)
        least = (time.perf_counter() - began) / LARGEST_SHARE if self._plan.may_stretch else 0.0
        self._due = self.seconds() + max(self._plan.seconds, least)

    def _write(self, draft: Path, extra: dict[str, Any], iterator: Iterator[Batch] | None) -> None:
        run, start = self._run, self._start
        if not isinstance(start, Start):
            raise Unsavable(str(start))
        if isinstance(self._mark, Unsavable):
            raise self._mark
        if self._context.has_files:
            raise Unsavable("it keeps files in run.folder")
        described, held = archive.describe_iterator(start, iterator) if iterator else (None, {})
        draft.parent.mkdir(exist_ok=True)
        with ZipFile(draft, "w") as file:
            copied = archive.save(start, extra, file, NOW)
            batch = archive.describe_iterator(start, run.batch)[1] if held else {}
            if any(_has_state(held[key]) for key in (held.keys() & copied.keys()) - batch.keys()):
                raise Unsavable("its `batches` holds, in a local variable, an object that its steps share")
            if iterator and run.epoch:
                self._copy_epoch_start(file)
            place = {"step": run.step, "epoch": run.epoch, "position": run.position, "iterator": described}
            file.comment = json.dumps({**self._identity, **place, "counted": self._counted}).encode()

    def _copy_epoch_start(self, new: ZipFile) -> None:
        with ZipFile(self._file) as old:
            prefix = f"{EPOCH if json.loads(old.comment)['iterator'] else NOW}/"
            for name in (name for name in old.namelist() if name.startswith(prefix)):
                target = f"{EPOCH}/{name.removeprefix(prefix)}"
                with old.open(name) as source, new.open(target, "w", force_zip64=True) as copy:
                    shutil.copyfileobj(source, copy, objects.PIECE_BYTES)

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        began = time.perf_counter()
        with work.uncounted():
            yield
        self._started += time.perf_counter() - began

    def _tell(self, kind: Literal["saved", "resumed", "problem"], message: str = "") -> None:
        if message not in self._told:
            self._told |= {message} - {""}
            self._context.send(CheckpointNews(self._context.run_id, kind, self._run.step, message))


def _has_state(item: Any) -> bool:
    return isinstance(item, (*objects.CONTAINERS, Tensor, UntypedStorage, np.ndarray)) or not (
        objects.is_immutable(item) or (callable(item) and not isinstance(item, torch.nn.Module))
    )
