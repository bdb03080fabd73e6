"""Which runs each comparison is waiting for."""

from collections import defaultdict
from collections.abc import Iterable

from raybench.engine.store import Store, scores_of
from raybench.jobs import RunSpec
from raybench.protocol.comparison import Comparison
from raybench.protocol.needs import Need, Scores


def specs_of(comparison: Comparison, need: Need) -> list[RunSpec]:
    run_ids = comparison.run_ids(*need)
    return [RunSpec(run_id, need.config, seed) for run_id, seed in zip(run_ids, need.seeds, strict=True)]


class Demand:
    def __init__(self, store: Store, *, keep_weights: bool) -> None:
        self.used: set[str] = set()
        """Every run asked for, whether it was found in the lake or trained."""
        self._store = store
        self._keep_weights = keep_weights
        self._asked: dict[int, list[list[str]]] = {}
        self._missing: dict[int, set[str]] = {}
        self._waiters: defaultdict[str, set[int]] = defaultdict(set)

    def __len__(self) -> int:
        return len(self._waiters)

    def ask(self, index: int, comparison: Comparison, needs: list[Need]) -> list[tuple[Need, list[RunSpec]]]:
        """Register a request, and return the runs of each need that the lake lacks."""
        specs = [specs_of(comparison, need) for need in needs]
        self._asked[index] = [[spec.run_id for spec in runs] for runs in specs]
        self.used.update(*self._asked[index])
        lacking = [
            (need, absent)
            for need, runs in zip(needs, specs, strict=True)
            if (absent := [spec for spec in runs if not self._have(need, spec.run_id)])
        ]
        self._missing[index] = {spec.run_id for _, runs in lacking for spec in runs}
        for run_id in self._missing[index]:
            self._waiters[run_id].add(index)
        return lacking

    def wanted(self, run_id: str) -> bool:
        return run_id in self._waiters

    def waiting_for(self, run_ids: Iterable[str]) -> list[int]:
        return sorted({index for run_id in run_ids for index in self._waiters.get(run_id, ())})

    def arrived(self, run_ids: Iterable[str]) -> list[int]:
        """The comparisons whose requests these runs complete."""
        complete = []
        for run_id in run_ids:
            for index in self._waiters.pop(run_id, ()):
                self._missing[index].remove(run_id)
                if not self._missing[index]:
                    complete.append(index)
        return complete

    def scores(self, index: int) -> list[Scores]:
        """The answer to a complete request."""
        del self._missing[index]
        runs = self._store.runs
        return [scores_of([runs[run_id] for run_id in ids]) for ids in self._asked.pop(index)]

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
        return known.metric is None or self._store.has_weights(run_id)
