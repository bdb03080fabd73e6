"""All the comparisons of a sweep, decided in rounds under one error budget.

The caller takes a campaign's requests and answers them in any order. The outcomes depend only on the
scores.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from raybench.protocol.design import ALPHA, SHARED_BANK, Bank, Design
from raybench.protocol.looks import Confirmation, Looked
from raybench.protocol.needs import Asking, Need, OutOfBudget, Scores
from raybench.protocol.outcome import Outcome, Tuning, Verdict
from raybench.protocol.plan import Plan
from raybench.protocol.tuning import tune
from raybench.protocol.tuning_race import explore, tune_by_racing
from raybench.stats.multiple import holm


class Request(NamedTuple):
    """The runs that one comparison needs before it can go on."""

    comparison: int
    needs: list[Need]


@dataclass
class _Entry:
    """The state of one comparison."""

    steps: Asking[None] | None = None
    replication: int | None = None
    fixed_test_set: bool = False
    bank: Bank = SHARED_BANK
    tuned: tuple[Tuning, Tuning] | None = None
    confirmation: Confirmation | None = None
    looks: list[Looked] = field(default_factory=list)
    waiting: bool = False
    """Whether it waits for the round of its last look to close, since that round may reject it."""
    stopped: bool = False
    failed: bool = False
    out_of_budget: bool = False

    def p_sequential(self, looks: int | None = None) -> float:
        seen = [] if self.failed else self.looks[:looks]
        return min([1.0, *(looked.look.p_weighted for looked in seen)])


class Campaign:
    """The comparisons of one sweep, each tuned and then confirmed.

    A round closes when every open comparison has made its next look. Holm's method then rejects those that
    are significant, and the others go on.
    """

    def __init__(self, design: Design, comparisons: int) -> None:
        """Fix the number of comparisons. The caller must then `begin` or `fail` each one."""
        self.design = design
        self._entries = [_Entry() for _ in range(comparisons)]
        self._requests: dict[int, list[Need]] = {}
        self._rounds = 0
        self._last_round = max(len(design.looks(fixed_test_set)) for fixed_test_set in (False, True))
        self._late = set(range(comparisons))
        """The comparisons whose look for the present round has not been made yet."""

    @property
    def finished(self) -> bool:
        return self._rounds == self._last_round

    def is_open(self, comparison: int) -> bool:
        """Return whether the comparison may still ask for runs."""
        return not self._entries[comparison].stopped

    def has_looked(self, comparison: int) -> bool:
        """Return whether it has made a look. Until then it may begin again without affecting any other."""
        return bool(self._entries[comparison].looks)

    def tuned(self, comparison: int) -> tuple[Tuning, Tuning] | None:
        """Return the tuning of the baseline and of the idea, once both are complete."""
        return self._entries[comparison].tuned

    def looks_made(self, comparison: int) -> int:
        return len(self._entries[comparison].looks)

    def rest_of_look(self, comparison: int) -> list[Need]:
        """Return the look of which its open request is one run. That is empty unless arms train in turn."""
        entry = self._entries[comparison]
        return entry.confirmation.in_turn if entry.confirmation and not entry.stopped else []

    def begin(
        self, comparison: int, plan: Plan, replication: int | None = None, bank: Bank = SHARED_BANK
    ) -> None:
        """Start tuning a comparison. `replication` is its number j in the lake, if it is a replication."""
        entry = self._entries[comparison]
        entry.replication, entry.fixed_test_set, entry.bank = replication, plan.fixed_test_set, bank
        entry.steps, entry.confirmation = self._steps(entry, plan), None
        self._resume(comparison, None)

    def requests(self) -> Iterator[Request]:
        """Yield each request once, including those that arise from answers given in the meantime."""
        while self._requests:
            yield Request(*self._requests.popitem())

    def answer(self, comparison: int, scores: list[Scores]) -> None:
        """Give a comparison the scores of its last request, in the order of its needs."""
        self._resume(comparison, scores)
        self._close_rounds()

    def fail(self, comparison: int) -> None:
        """Mark a comparison as not judged. It keeps its share of the budget, with a p-value of 1."""
        entry = self._entries[comparison]
        entry.failed = entry.stopped = True
        entry.waiting = False
        self._requests.pop(comparison, None)
        self._late.discard(comparison)
        self._close_rounds()

    def cut(self, comparison: int) -> None:
        """Refuse a comparison's open request. Its looks so far stand, and without any it is not judged."""
        entry = self._entries[comparison]
        assert entry.steps is not None
        self._requests.pop(comparison, None)
        with suppress(OutOfBudget, StopIteration):
            entry.steps.throw(OutOfBudget())
        entry.stopped, entry.failed = True, not entry.looks
        entry.out_of_budget = True
        self._late.discard(comparison)
        self._close_rounds()

    def outcomes(self) -> list[Outcome | None]:
        """Return the outcome of each comparison, or None for one that failed."""
        assert self.finished
        adjusted = self._adjusted(None)
        rejected = self._rejects(adjusted)
        return [
            None if entry.failed else self._outcome(entry, float(p), bool(reject), int(rejected.sum()))
            for entry, p, reject in zip(self._entries, adjusted, rejected, strict=True)
        ]

    def _steps(self, entry: _Entry, plan: Plan) -> Asking[None]:
        design = self.design
        if design.races_seeds:
            baseline, idea = yield from tune_by_racing(plan, design)
        else:
            # A stack's whole grid is the product of its parts' grids, and would cost more than its ablation.
            baseline, idea = yield from tune(plan, design, entry.replication, explore if plan.parts else None)
        entry.tuned = baseline.result(), idea.result()
        level = ALPHA / self._multiplicity(entry, 0)
        confirmation = Confirmation(plan, design, baseline, idea, level, entry.replication, entry.bank)
        entry.confirmation = confirmation
        for stage in confirmation.stages:
            entry.looks.append((yield from confirmation.look(stage)))
            if entry.looks[-1].stop:
                return
            # Above 0.05 no round can reject it, so its next look may train while others catch up.
            if entry.p_sequential() <= ALPHA:
                yield []

    def _resume(self, comparison: int, scores: list[Scores] | None) -> None:
        entry = self._entries[comparison]
        assert entry.steps is not None
        try:
            needs = next(entry.steps) if scores is None else entry.steps.send(scores)
        except StopIteration:
            entry.stopped = True
        else:
            entry.waiting = not needs
            if needs:
                self._requests[comparison] = needs
        if entry.stopped or len(entry.looks) > self._rounds:
            self._late.discard(comparison)

    def _close_rounds(self) -> None:
        while not self._late and not self.finished:
            self._rounds += 1
            rejected = self._rejects(self._adjusted(self._rounds))
            for comparison, entry in enumerate(self._entries):
                if entry.waiting and len(entry.looks) == self._rounds:
                    entry.waiting = False
                    entry.stopped = bool(rejected[comparison])
                    if not entry.stopped:
                        self._resume(comparison, None)
                if not entry.stopped and len(entry.looks) <= self._rounds:
                    self._late.add(comparison)

    def _adjusted(self, looks: int | None) -> np.ndarray:
        p = np.array([entry.p_sequential(looks) for entry in self._entries])
        if self.design.replicate or not self.design.rules.corrects:
            return np.minimum(p * [self._multiplicity(entry, 0) for entry in self._entries], 1.0)
        return holm(p)

    def _rejects(self, adjusted: np.ndarray) -> np.ndarray:
        return adjusted <= ALPHA if self.design.rules.exact_test else adjusted < ALPHA

    def _multiplicity(self, entry: _Entry, rejections: int) -> int:
        return self.design.rules.alpha_shares(len(self._entries) - rejections, entry.replication)

    def _outcome(self, entry: _Entry, p_adjusted: float, rejected: bool, rejections: int) -> Outcome:
        assert entry.tuned is not None
        shown = last = entry.looks[-1]
        verdict: Verdict = "inconclusive"
        stop = last.stop or ("budget" if entry.out_of_budget else "last look")
        if last.stop == "no effect":
            verdict = "no effect"
        elif rejected:
            shown = min(entry.looks, key=lambda looked: looked.look.p_weighted)
            verdict, stop = shown.claim, "rejected"
            # Holm can reject an earlier look in a later round. What the seeds since have shown still counts.
            if last.claim != shown.claim:
                shown, verdict = last, "inconclusive"
        multiplicity = self._multiplicity(entry, rejections)
        looks = tuple(looked.look for looked in entry.looks)
        overturned_by = {
            look.cross_check.kind
            for look in looks
            if look.cross_check
            and not look.cut_short
            and not rejected
            and look.p_direct <= look.weight * ALPHA / multiplicity < look.p
        }
        sides = 2 if self.design.claim == "no-worse" else 1
        return Outcome(
            *entry.tuned,
            tuning_seeds=self.design.tuning_seeds(entry.replication),
            looks=looks,
            shown=shown.look,
            p_sequential=entry.p_sequential(),
            p_adjusted=p_adjusted,
            alpha_adjusted=sides * (shown.look.weight or 1.0) * ALPHA / multiplicity,
            verdict=verdict,
            stop=stop,
            step_size_only=bool(overturned_by - {"best shot"}),
            tuning_luck="best shot" in overturned_by,
            comparisons=len(self._entries),
            replication=entry.replication,
            fixed_test_set=entry.fixed_test_set,
            bank_ideas=entry.bank.ideas if self.design.shares_bank else None,
        )
