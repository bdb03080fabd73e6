"""One comparison's confirmation: its looks at the test split, and what each one alone says."""

import math
from dataclasses import dataclass, replace

from raybench import limits
from raybench.plugins.space import Config
from raybench.protocol.cross_check import at_winners_step, at_winners_weights
from raybench.protocol.design import ALPHA, SHARED_BANK, Bank, Design, confirmation_seeds
from raybench.protocol.needs import Asking, Need, OutOfBudget, Scores
from raybench.protocol.outcome import ROLES, CrossCheck, CrossCheckKind, Look, Role, Stop, Verdict
from raybench.protocol.plan import Plan
from raybench.protocol.race import Race
from raybench.protocol.rules import PlannedLook
from raybench.protocol.tuning import Search
from raybench.stats.pairs import Pairs
from raybench.stats.power import smallest_p
from raybench.stats.unpaired import Samples

EQUIVALENCE_ALPHA = 0.10
SURVIVING_SHARE = 0.25
"""The share of a difference that must be left in the cross-check. The p-value ignores effect size, so a tiny
leftover from an imperfect match can be significant."""
SEEDS_SHARE_OF_ERROR = 1 / 3
"""On a fixed test set, seeds suffice once their standard error is this share of the set's own. Any number of
further seeds would then narrow the interval by about 5%."""
GROSS_HARM = -8.0
"""An unpaired idea whose t statistic is below this goes on, since another look would show that it harms."""
RUNS_TO_REPEAT = 4
"""Fewer unpaired runs than this can score exactly as the baseline's by chance, where scores are coarse."""


@dataclass(frozen=True)
class Looked:
    """A look, and what it says about its comparison before any correction for the others."""

    look: Look
    claim: Verdict
    """The verdict if this look is the one that rejects."""
    stop: Stop | None
    """Why the comparison ends here even if it is not rejected."""


class Confirmation:
    """Tests the two tuned arms of a comparison on seeds that tuning never saw."""

    def __init__(
        self,
        plan: Plan,
        design: Design,
        baseline: Search,
        idea: Search,
        level: float,
        replication: int | None,
        bank: Bank = SHARED_BANK,
    ) -> None:
        """`level` is the strictest level to which the sequential p-value can be held."""
        self.plan = plan
        self.design = design
        self.searches: dict[Role, Search] = {"baseline": baseline, "idea": idea}
        self._level = level
        self._replication = replication
        self._bank = bank
        self._trained = 0
        """The number of seeds on which the arms have trained in turn."""
        self.in_turn: list[Need] = []
        """The whole look, while its runs are asked for one at a time."""
        self.stages = design.looks(plan.fixed_test_set, replication, bank)
        self._at_step: dict[Role, Config] = {}
        self._at_weights: dict[Role, Config] = {}
        self._races = {role: Race(search, plan) for role, search in self.searches.items()}

    def look(self, stage: PlannedLook) -> Asking[Looked]:
        """Make one of the planned looks, and cross-check it if it is significant."""
        needs = [
            Need(role, "confirm", self.searches[role].best.config, self._seeds(size))
            for role, size in zip(ROLES, stage.sizes, strict=True)
        ]
        if self.design.timed:
            yield from self._train_in_turn(needs)
        scores = dict(zip(ROLES, (yield needs), strict=True))
        pairs = self._pairs(scores)
        margin = self.design.margin.absolute(pairs.baseline_mean) if self.design.margin else 0.0
        last = stage == self.stages[-1] or (isinstance(pairs, Pairs) and _seeds_suffice(pairs))
        # The last look takes the weight of those that will not be made.
        later = self.stages[self.stages.index(stage) :]
        weight = math.fsum(planned.weight for planned in later) if last else stage.weight
        own_seeds = None if self.design.rules.paired else needs[0].seeds
        look = Look(needs[1].seeds, weight, self._p_value(pairs, margin, weight), baseline_seeds=own_seeds)
        if look.p_weighted <= ALPHA and self.design.cross_checks:
            try:
                look = yield from self._cross_checked(look, scores, margin)
            except OutOfBudget:
                return Looked(replace(look, cut_short=True), claim_of(pairs, self.design.claim), "budget")
        stop = self._stop(look, pairs, margin, stage, last)
        if stop == "no effect" and isinstance(pairs, Samples) and pairs.repeats_baseline:
            # The baseline's further runs would show a change that is only their own luck.
            look = Look(look.seeds, weight, 1.0, baseline_seeds=look.seeds)
        return Looked(look, claim_of(pairs, self.design.claim), stop)

    def _seeds(self, count: int) -> range:
        return confirmation_seeds(count, self._replication, self._bank)

    def _train_in_turn(self, needs: list[Need]) -> Asking[None]:
        """Ask for one run at a time, in the order ABBA, which cancels a drift in the machine's speed."""
        self.in_turn = needs
        for position in range(self._trained, len(needs[0].seeds)):
            for need in needs[:: -1 if position % 2 else 1]:
                yield [need._replace(seeds=need.seeds[position : position + 1])]
        self._trained, self.in_turn = len(needs[0].seeds), []

    def _cross_checked(self, look: Look, scores: dict[Role, Scores], margin: float) -> Asking[Look]:
        """Return the look with its harshest cross-check. Each is made only if the claim survived the last."""
        gain, no_worse = self._pairs(scores).gain, self.design.claim == "no-worse"
        role: Role = "baseline" if gain > 0 or no_worse else "idea"
        slack = self._slack(self._pairs(scores), look.weight, margin)
        for kind in cross_checks_of(self.plan):
            configs = yield from self._other_configs(kind, role, len(look.seeds), slack)
            needs = [Need(role, "confirm", config, look.seeds_of(role)) for config in configs]
            for config, rerun in zip(configs, (yield needs) if needs else [], strict=True):
                again = self._pairs({**scores, role: rerun})
                agrees = no_worse or again.gain / gain > SURVIVING_SHARE
                p_value = self._p_value(again, margin, look.weight) if agrees else 1.0
                if look.cross_check is None or p_value > look.cross_check.p_value:
                    look = replace(look, cross_check=CrossCheck(role, config, p_value, kind))
            if look.p_weighted > ALPHA:
                break
        return look

    def _slack(self, pairs: Pairs | Samples, weight: float, margin: float) -> float:
        """Return how much of the winner's lead could go, and leave the look significant at any level.

        The level is the strictest that any sweep could ask for, so that other ideas have no say in it.
        """
        if not pairs.in_units:
            return 0.0
        level = weight * min(self._level, ALPHA / limits.COMPARISONS.most)
        if self.design.rules.paired:
            level = max(level, smallest_p(pairs.n))
        if self.design.claim == "no-worse":
            return pairs.gain + margin - pairs.t_reach(level)
        return min(abs(pairs.gain) - pairs.t_reach(level), (1 - SURVIVING_SHARE) * abs(pairs.gain))

    def _other_configs(
        self, kind: CrossCheckKind, role: Role, seeds: int, slack: float
    ) -> Asking[list[Config]]:
        """Return the losing arm's configs for one kind of cross-check, leaving out any that failed."""
        if kind == "best shot":
            return (yield from self._races[role].finalists(seeds, slack))
        loser, winner = self.searches[role], self.searches["idea" if role == "baseline" else "baseline"]
        if role not in self._at_step:
            self._at_step[role] = yield from at_winners_step(loser, winner, self.plan)
        config = self._at_step[role]
        if kind == "weights":
            if "weight_decay" not in config:
                return []
            if role not in self._at_weights:
                self._at_weights[role] = yield from at_winners_weights(loser, winner, config)
            config = self._at_weights[role]
        [tried] = yield from loser.score([config])
        return [] if tried.error else [config]

    def _pairs(self, scores: dict[Role, Scores]) -> Pairs | Samples:
        baseline, idea = scores["baseline"], scores["idea"]
        blocks = (baseline.test_blocks, idea.test_blocks) if self.plan.fixed_test_set else (None, None)
        return self.design.rules.test(baseline.metrics, idea.metrics, self.plan.lower_is_better, *blocks)

    def _p_value(self, pairs: Pairs | Samples, margin: float, weight: float) -> float:
        if not self.design.rules.exact_test:
            assert isinstance(pairs, Pairs)
            return pairs.p_value_v1()
        return p_value_of(pairs, self.design.claim, margin, weight * self._level)

    def _stop(
        self, look: Look, pairs: Pairs | Samples, margin: float, stage: PlannedLook, last: bool
    ) -> Stop | None:
        design = self.design
        equivalence = design.claim == "better" and design.rules.finds_no_effect
        if equivalence and shows_no_effect(pairs, margin, look.weight, last=last):
            return "no effect"
        if last:
            return "last look"
        tolerated = margin if design.claim == "no-worse" else 0.0
        if design.wins_only and pairs.gain < -tolerated:
            return "unfavourable"
        # A large p-value is just what more seeds may turn into "no effect".
        if equivalence and abs(pairs.mean) < margin and not pairs.signs_only:
            return None
        if isinstance(pairs, Pairs):
            return "futile" if look.p > stage.futile_above else None
        t = pairs.t(tolerated)
        is_unknown = pairs.repeats_baseline or math.isinf(pairs.sd)
        if (is_unknown and not pairs.idea_failures) or (
            t < GROSS_HARM and pairs.in_units and design.claim == "better"
        ):
            return None
        cannot_win = pairs.idea_failures == pairs.n or (pairs.idea_failures and not pairs.baseline_failures)
        return "futile" if cannot_win or t < stage.futile_below else None


def p_value_of(pairs: Pairs | Samples, claim: str | None, margin: float, threshold: float = ALPHA) -> float:
    """Return the p-value of a claim, sampled finely enough for `threshold` if it must be sampled."""
    if claim == "no-worse":
        return pairs.p_no_worse(margin, threshold) if pairs.in_units or pairs.signs_only else 1.0
    return pairs.p_value(threshold)


def claim_of(pairs: Pairs | Samples, claim: str | None) -> Verdict:
    """Return the verdict that a significant test gives. An idea that diverges more often cannot win."""
    if claim != "no-worse" and pairs.gain < 0:
        # Among a few unpaired runs, the baseline's diverged ones may have been counted too kindly.
        return "inconclusive" if isinstance(pairs, Samples) and pairs.excess_failures < 0 else "harms"
    if pairs.excess_failures > 0:
        return "inconclusive"
    return "no worse" if claim == "no-worse" else "helps"


def shows_no_effect(pairs: Pairs | Samples, margin: float, weight: float, *, last: bool = True) -> bool:
    """Return whether the arms scored alike on every seed, or the interval lies inside the margin."""
    if isinstance(pairs, Pairs):
        alike = pairs.all_zero
    else:
        is_whole = last and pairs.n == pairs.baseline.size > 1
        alike = pairs.repeats_baseline and (is_whole or pairs.n >= RUNS_TO_REPEAT)
    return alike or (0 < margin < math.inf and pairs.within(margin, EQUIVALENCE_ALPHA * weight))


def cross_checks_of(plan: Plan) -> list[CrossCheckKind]:
    """Return the cross-checks that a claim must survive, in the order in which they are made."""
    applies: dict[CrossCheckKind, bool] = {
        "step size": plan.descends,
        "weights": plan.descends and plan.may_decay,
        "best shot": True,
    }
    return [kind for kind in applies if applies[kind]]


def _seeds_suffice(pairs: Pairs) -> bool:
    """Return whether a fixed test set's luck dwarfs that of the seeds.

    This reads spreads and never the mean, so it sizes the one test without peeking at its result.
    """
    error = pairs.test_set_error
    return error is not None and pairs.sd / math.sqrt(pairs.n) <= SEEDS_SHARE_OF_ERROR * error
