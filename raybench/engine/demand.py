"""Tracks which runs each comparison is waiting for."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from raybench.engine.store import Store, scores_of
from raybench.jobs import Failure, KeptWeights, RunSpec
from raybench.plugins.space import canonical
from raybench.protocol.comparison import Comparison
from raybench.protocol.needs import Need, Scores

Lacking = list[tuple[Need, list[RunSpec]]]
"""The needs of a request that lack runs, each with those runs."""


class FailedRun(NamedTuple):
    """A run that a sweep has given up on."""

    spec: RunSpec
    failure: Failure

    @property
    def message(self) -> str:
        """The failure's message with the run's config and seed, unless the mistake is in the input."""
        where = f"config {canonical(self.spec.config)}, seed {self.spec.seed}"
        message = self.failure.message
        return message if self.failure.kind == "input" else f"{message.rstrip('.')} ({where})"


def specs_of(comparison: Comparison, need: Need) -> list[RunSpec]:
    run_ids = comparison.run_ids(*need)
    return [RunSpec(run_id, need.config, seed) for run_id, seed in zip(run_ids, need.seeds, strict=True)]


class Demand:
    """The open request of each comparison, by its index, and the runs that it still lacks."""

    def __init__(self, store: Store, *, keep_weights: KeptWeights) -> None:
        self.cached: set[str] = set()
        """The runs that were asked for and found in the lake, which includes those trained since."""
        self.failed: dict[str, FailedRun] = {}
        self._store = store
        self._keep_weights = keep_weights
        self._asked: dict[int, list[list[str]]] = {}
        self._missing: dict[int, set[str]] = {}
        self._waiters: defaultdict[str, set[int]] = defaultdict(set)

    def __len__(self) -> int:
        return len(self._waiters)

    def ask(self, index: int, comparison: Comparison, needs: list[Need]) -> Lacking:
        """Replace a comparison's request, and return the runs to train. A need with a failed run has none."""
        self.withdraw(index)
        specs = [specs_of(comparison, need) for need in needs]
        self._asked[index] = [[spec.run_id for spec in runs] for runs in specs]
        lacking = []
        for need, runs, failure in zip(needs, specs, self.failures(index), strict=True):
            absent = {spec.run_id: spec for spec in runs if not self._have(need, spec.run_id)}
            self.cached.update(spec.run_id for spec in runs if spec.run_id not in absent)
            lacking += [(need, list(absent.values()))] if absent and not failure else []
        self._missing[index] = {spec.run_id for _, runs in lacking for spec in runs}
        for run_id in self._missing[index]:
            self._waiters[run_id].add(index)
        return lacking

    def failures(self, index: int) -> list[FailedRun | None]:
        """Return the first failure among the runs of each need of a request."""
        return [next(filter(None, map(self.failed.get, ids)), None) for ids in self._asked[index]]

    def is_waiting(self, index: int) -> bool:
        """Return whether a comparison's open request lacks runs."""
        return bool(self._missing.get(index))

    def lacks(self, need: Need, run_id: str) -> bool:
        """Return whether a run is still to be trained."""
        return not (self._have(need, run_id) or run_id in self.failed)

    def wanted(self, run_id: str) -> bool:
        return run_id in self._waiters

    def waiting_for(self, run_id: str) -> list[int]:
        return sorted(self._waiters.get(run_id, ()))

    def arrived(self, run_ids: Iterable[str]) -> list[int]:
        """Return the comparisons whose requests these runs complete."""
        complete = []
        for run_id in run_ids:
            self.cached.add(run_id)
            for index in self._waiters.pop(run_id, ()):
                self._missing[index].remove(run_id)
                if not self._missing[index]:
                    complete.append(index)
        return complete

    def scores(self, index: int) -> list[Scores]:
        """Return the answer to a complete request."""
        return [
            Scores([None] * len(ids), error=failure.failure.message)
            if failure
            else scores_of([self._store.runs[run_id] for run_id in ids])
            for ids, failure in zip(self._asked[index], self.failures(index), strict=True)
        ]

    def withdraw(self, index: int) -> None:
        self._asked.pop(index, None)
        for run_id in self._missing.pop(index, ()):
            self._waiters[run_id].remove(index)
            if not self._waiters[run_id]:
                del self._waiters[run_id]

    def _have(self, need: Need, run_id: str) -> bool:
        known = self._store.runs.get(run_id)
        if known is None or not self._keep_weights or need.phase == "tune":
            return known is not None
        return known.metric is None or self._store.has_weights(run_id, self._keep_weights)
