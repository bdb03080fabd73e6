"""A campaign whose rungs are tuned in order, and which makes further measurements once it is decided."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

from raybench.protocol.ablation import Ablation, ablation_runs
from raybench.protocol.campaign import Campaign, Request
from raybench.protocol.design import SHARED_BANK, Bank, Design
from raybench.protocol.ladder import Judged, LadderSearch, starting_from, trend_looks
from raybench.protocol.needs import Asking, Scores
from raybench.protocol.outcome import ROLES, WINS, Outcome
from raybench.protocol.plan import Plan
from raybench.protocol.speedup import SpeedupSearch, speedup_runs


class FollowUp(Protocol):
    """A measurement that is made after the verdicts. It keeps what it has found in itself."""

    asking_for: int
    """The comparison to which the needs that it yielded last belong."""
    cut_short: str | None
    """Why it could not train all that it wanted to."""

    def steps(self) -> Asking[None]: ...


class FollowedCampaign(Campaign):
    """A campaign that goes on to the follow-ups that its plans ask for.

    They start when the last round has closed, so they cannot change a verdict or take its runs out of a
    budget. From then on, to `fail` a comparison only cuts its follow-up short.
    """

    def __init__(self, design: Design, comparisons: int) -> None:
        super().__init__(design, comparisons)
        self._plans: dict[int, Plan] = {}
        self._held: dict[int, tuple[int | None, Bank]] = {}
        """The rungs that wait for the tuning of the one below, each with its replication and its bank."""
        self._followed: list[Outcome | None] | None = None
        self._queued: defaultdict[int, list[FollowUp]] = defaultdict(list)
        """The follow-ups that start when the one in front of them ends, by their ladder's first rung."""
        self._asking: dict[int, tuple[int, FollowUp, Asking[None]]] = {}

    def begin(
        self, comparison: int, plan: Plan, replication: int | None = None, bank: Bank = SHARED_BANK
    ) -> None:
        self._plans[comparison] = plan
        if plan.rung and plan.rung.first != comparison:
            self._held[comparison] = replication, bank
        else:
            super().begin(comparison, plan, replication, bank)

    def requests(self) -> Iterator[Request]:
        while True:
            self._release_rungs()
            if self.finished and self._followed is None:
                self._follow()
            if not (request := next(super().requests(), None)):
                return
            yield request

    def answer(self, comparison: int, scores: list[Scores]) -> None:
        if comparison in self._asking:
            self._continue(*self._asking.pop(comparison), scores)
        else:
            super().answer(comparison, scores)

    def fail(self, comparison: int) -> None:
        if self._followed is None:
            self._held.pop(comparison, None)
            super().fail(comparison)
        else:
            self._cut_follow_up(comparison, "a run could not be trained")

    def cut(self, comparison: int) -> None:
        if self._followed is None:
            super().cut(comparison)
        else:
            self._cut_follow_up(comparison, "the budget ran out")

    def outcomes(self) -> list[Outcome | None]:
        return self._followed or super().outcomes()

    def _release_rungs(self) -> None:
        """Begin each rung whose nearest working rung below is tuned, or which has none."""
        for comparison in sorted(self._held):
            plan = self._plans[comparison]
            assert plan.rung
            below = [
                position
                for position in range(plan.rung.first, comparison)
                if self._entries[position].tuned or not self._entries[position].stopped
            ]
            if below:
                if below[-1] in self._held or not (tuned := self._entries[below[-1]].tuned):
                    continue
                plan = starting_from(plan, *tuned)
            super().begin(comparison, plan, *self._held.pop(comparison))

    def _follow(self) -> None:
        outcomes = self._followed = super().outcomes()
        ladders: dict[int, LadderSearch] = {}
        for comparison, outcome in enumerate(outcomes):
            if outcome is None:
                continue
            plan = self._plans[comparison]
            queue = self._queued[plan.rung.first if plan.rung else comparison]
            ladder = speedup = ablation = None
            if plan.rung:
                if not queue:
                    queue.append(ladders.setdefault(plan.rung.first, LadderSearch([], self.design)))
                ladder = ladders[plan.rung.first]
                ladder.rungs.append(Judged(comparison, plan.rung, plan, outcome))
            if plan.parts:
                ablation = Ablation(plan, self.design, outcome, comparison)
                queue += [ablation, *ablation.parts]
            if plan.length and (outcome.verdict in WINS or not self.design.wins_only):
                speedup = SpeedupSearch(plan, self.design, plan.length, outcome, comparison)
                queue.append(speedup)
            outcomes[comparison] = replace(outcome, ladder=ladder, speedup=speedup, ablation=ablation)
        for first in self._queued:
            self._start_next(first)

    def _start_next(self, first: int) -> None:
        if self._queued[first]:
            search = self._queued[first].pop(0)
            self._continue(first, search, search.steps(), None)

    def _continue(
        self, first: int, search: FollowUp, steps: Asking[None], scores: list[Scores] | None
    ) -> None:
        try:
            needs = next(steps) if scores is None else steps.send(scores)
        except StopIteration:
            self._start_next(first)
        else:
            self._asking[search.asking_for] = first, search, steps
            self._requests[search.asking_for] = needs

    def _cut_follow_up(self, comparison: int, reason: str) -> None:
        if comparison in self._asking:
            first, search, _ = self._asking.pop(comparison)
            self._requests.pop(comparison, None)
            search.cut_short = reason
            self._start_next(first)


def follow_up_runs(plan: Plan, design: Design) -> int:
    """Return the most runs that a comparison's follow-ups add to those of its verdict."""
    beyond_the_verdict = max(0, trend_looks(design)[-1] - design.looks()[0].seeds) if plan.rung else 0
    speedup = speedup_runs(plan, design, plan.length) if plan.length else 0
    return len(ROLES) * beyond_the_verdict + speedup + ablation_runs(plan, design)[1]
