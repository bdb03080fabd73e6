"""Tuning packs as Ray Tune trials: one Tuner for the sweep, fed while it runs.

Stock Tune makes a placement group for each trial, drops its warm actors whenever it has no trial waiting,
polls for new trials, and keeps every finished one. The controller here puts each trial in the placement
group of its slot, keeps one warm actor there, sleeps until something happens, and forgets finished trials.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from queue import Empty, SimpleQueue
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.air.execution.resources.request import AcquiredResources
from ray.air.execution.resources.resource_manager import ResourceManager
from ray.exceptions import RayActorError, RayTaskError
from ray.tune import tune as tune_module
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.search import SearchAlgorithm
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raybench.execution.actors import Errand

Report = Callable[[str, bytes | BaseException], None]
"""Called with a trial's id and its pickled result, or the reason that its worker was lost."""


class PackTrial(tune.Trainable):
    """Trains one pack. With no errand it only warms its actor."""

    def step(self) -> dict[str, Any]:
        errand: Errand | None = self.config.pop("errand")
        return {"done": True, "result": errand.run() if errand else b""}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True


@dataclass
class _InSlot(AcquiredResources):
    group: PlacementGroup

    def _annotate_remote_entity(self, entity: Any, bundle: dict[str, float], bundle_index: int) -> Any:
        return entity.options(num_cpus=0, scheduling_strategy=PlacementGroupSchedulingStrategy(self.group, 0))


class _SlotResources(ResourceManager):
    """Grants each trial the placement group of its slot, which the dispatcher already holds."""

    def __init__(self) -> None:
        self.groups: dict[tune.PlacementGroupFactory, PlacementGroup] = {}

    def has_resources_ready(self, resource_request: Any) -> bool:
        return resource_request in self.groups

    def acquire_resources(self, resource_request: Any) -> AcquiredResources:
        return _InSlot(resource_request, self.groups[resource_request])

    def _leave_to_the_dispatcher(self, *_: Any, **__: Any) -> None:
        pass

    request_resources = cancel_resource_request = free_resources = clear = _leave_to_the_dispatcher


class _Actors(RayActorManager):
    def _actor_task_failed(self, tracked_actor_task: Any, exception: Exception) -> None:
        # A result lost with its node is neither kind, and would end the whole experiment.
        known = isinstance(exception, RayActorError | RayTaskError)
        super()._actor_task_failed(tracked_actor_task, exception if known else RayActorError())

    def futures(self) -> set[ray.ObjectRef]:
        return self._actor_state_events.get_futures() | self._actor_task_events.get_futures()


class _Reports(SearchAlgorithm):
    """Tune's search algorithm in name only: the protocol chooses the trials."""

    def add_configurations(self, experiments: Any) -> None:
        self.trainable = experiments[0].run_identifier


class _Controller(TuneController):
    def __init__(self, inbox: SimpleQueue[Callable[["_Controller"], None]], **settings: Any) -> None:
        super().__init__(**settings)
        self._inbox = inbox
        self._resources = _SlotResources()
        self._actor_manager = _Actors(self._resources)
        # Tune's own cache copies the driver's AWS keys into each trial's environment.
        self._class_cache = SimpleNamespace(get=cache(ray.remote))
        self._requests: dict[PlacementGroup, tune.PlacementGroupFactory] = {}
        self._reports: dict[Trial, Report] = {}
        self._watched: set[ray.ObjectRef] = set()

    def start_trial(self, group: PlacementGroup, config: dict[str, Any], report: Report) -> None:
        if group not in self._requests:
            # The name makes each slot's request differ, so that Tune reuses an actor only in its own slot.
            request = tune.PlacementGroupFactory(group.bundle_specs, name=group.id.hex())
            self._requests[group] = request
            self._resources.groups[request] = group
            self._actor_cache.increase_max(request)
        trial = Trial(
            self._search_alg.trainable,
            config=config,
            storage=self._storage,
            placement_group_factory=self._requests[group],
        )
        # Trials write no files, and a folder for each would pile up on every node.
        trial.relative_logdir = trial.storage.trial_dir_name = "trials"
        self._reports[trial] = report
        self.add_trial(trial)

    def leave(self, group: PlacementGroup) -> None:
        if request := self._requests.pop(group, None):
            self._actor_cache.decrease_max(request)
            self._cleanup_cached_actors()

    def is_finished(self) -> bool:
        return False

    def step(self) -> None:
        try:
            self._inbox.get(timeout=1)(self)
            while True:
                self._inbox.get_nowait()(self)
        except Empty:
            pass
        self._maybe_add_actors()
        while self._actor_manager.next(timeout=0):
            pass
        futures = self._actor_manager.futures()
        for future in futures - self._watched:
            future.future().add_done_callback(lambda _: self._inbox.put(lambda _: None))
        self._watched = futures

    def _schedule_trial_stop(self, trial: Trial, exception: Exception | None = None) -> None:
        super()._schedule_trial_stop(trial, exception)
        if report := self._reports.pop(trial, None):
            report(trial.trial_id, exception or trial.last_result["result"])
            self._trials.remove(trial)
            for kept in (self._live_trials, self._stopped_trials, self._trials_to_cache):
                kept.discard(trial)


class Trials:
    """The dispatcher's handle on the Tuner, which `fit` runs in another thread."""

    def __init__(self) -> None:
        self._inbox: SimpleQueue[Callable[[_Controller], None]] = SimpleQueue()

    def fit(self) -> None:
        tune_module.TuneController = partial(_Controller, self._inbox)
        tune.Tuner(
            PackTrial,
            tune_config=tune.TuneConfig(search_alg=_Reports(), reuse_actors=True, num_samples=-1),
            run_config=tune.RunConfig(
                name="raybench",
                storage_path=str(Path.cwd() / "tune"),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()

    def start(self, group: PlacementGroup, errand: Errand | None, report: Report) -> None:
        self._inbox.put(lambda controller: controller.start_trial(group, {"errand": errand}, report))

    def leave(self, group: PlacementGroup) -> None:
        """Give up the warm actor of a slot that is going away."""
        self._inbox.put(lambda controller: controller.leave(group))
