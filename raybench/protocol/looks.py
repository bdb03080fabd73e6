"""One comparison's confirmation: its looks at the test split, and what each one alone says."""

from dataclasses import dataclass, replace

from raybench.plugins.space import Config
from raybench.protocol.cross_check import at_winners_step, at_winners_weights
from raybench.protocol.design import ALPHA, Design, confirmation_seeds
from raybench.protocol.needs import Asking, Need, Scores
from raybench.protocol.outcome import CrossCheck, Look, Role, Stop, Verdict
from raybench.protocol.plan import Plan
from raybench.protocol.tuning import Search
from raybench.stats.pairs import Pairs

FUTILE_ABOVE = {16: 0.5, 32: 0.1}
"""After this many seeds, a p-value above this ends the comparison."""
EQUIVALENCE_ALPHA = 0.10
SURVIVING_SHARE = 0.25
"""The share of a difference that must be left in the cross-check. The p-value ignores effect size, so a tiny
leftover from an imperfect match can be significant."""


@dataclass(frozen=True)
class Looked:
    """A look, and what it says about its comparison before any correction for the others."""

    look: Look
    claim: Verdict
    """The verdict if this look is the one that rejects."""
    stop: Stop | None
    """Why the comparison ends here even if it is not rejected."""


class Confirmation:
    """Tests the two tuned arms of a comparison on paired seeds that tuning never saw."""

    def __init__(
        self,
        plan: Plan,
        design: Design,
        baseline: Search,
        idea: Search,
        level: float,
        replication: int | None,
    ) -> None:
        """`level` is the strictest level to which the sequential p-value can be held."""
        self.plan = plan
        self.design = design
        self.searches: dict[Role, Search] = {"baseline": baseline, "idea": idea}
        self._level = level
        self._replication = replication
        self._at_step: dict[Role, Config] = {}
        self._at_weights: dict[Role, Config] = {}

    def look(self, size: int, weight: float) -> Asking[Looked]:
        """Make the look at the first `size` seeds, and cross-check it if it is significant."""
        seeds = confirmation_seeds(size, self._replication)
        needs = [Need(role, "confirm", search.best.config, seeds) for role, search in self.searches.items()]
        scores = dict(zip(self.searches, (yield needs), strict=True))
        pairs = self._pairs(scores)
        margin = self.design.margin.absolute(pairs.baseline_mean) if self.design.margin else 0.0
        look = Look(seeds, weight, self._p_value(pairs, margin, weight))
        if look.p_direct / weight <= ALPHA and self.plan.descends and self.design.rules.cross_checks:
            look = yield from self._cross_checked(look, scores, margin)
        return Looked(look, self._claim(pairs), self._stop(look, pairs, margin))

    def _cross_checked(self, look: Look, scores: dict[Role, Scores], margin: float) -> Asking[Look]:
        """Return the look with the harsher cross-check. The second is made only if the first is passed."""
        gain, no_worse = self._pairs(scores).gain, self.design.claim == "no-worse"
        role: Role = "baseline" if gain > 0 or no_worse else "idea"
        loser, winner = self.searches[role], self.searches["idea" if role == "baseline" else "baseline"]

        def checked(config: Config) -> Asking[CrossCheck]:
            [rerun] = yield [Need(role, "confirm", config, look.seeds)]
            again = self._pairs({**scores, role: rerun})
            agrees = no_worse or again.gain / gain > SURVIVING_SHARE
            return CrossCheck(role, config, self._p_value(again, margin, look.weight) if agrees else 1.0)

        if role not in self._at_step:
            self._at_step[role] = yield from at_winners_step(loser, winner, self.plan)
        check = yield from checked(self._at_step[role])
        if self.plan.may_decay and "weight_decay" in check.config and check.p_value / look.weight <= ALPHA:
            if role not in self._at_weights:
                self._at_weights[role] = yield from at_winners_weights(loser, winner, check.config)
            if self._at_weights[role] != check.config:
                second = yield from checked(self._at_weights[role])
                check = second if second.p_value > check.p_value else check
        return replace(look, cross_check=check)

    def _pairs(self, scores: dict[Role, Scores]) -> Pairs:
        baseline, idea = scores["baseline"], scores["idea"]
        blocks = (baseline.test_blocks, idea.test_blocks) if self.plan.fixed_test_set else (None, None)
        return Pairs(baseline.metrics, idea.metrics, self.plan.lower_is_better, *blocks)

    def _p_value(self, pairs: Pairs, margin: float, weight: float) -> float:
        if not self.design.rules.exact_test:
            return pairs.p_value_v1()
        if self.design.claim == "no-worse":
            return pairs.p_no_worse(margin, weight * self._level) if pairs.finite.any() else 1.0
        return pairs.p_value(weight * self._level)

    def _claim(self, pairs: Pairs) -> Verdict:
        if self.design.claim == "better" and pairs.gain < 0:
            return "harms"
        if pairs.idea_failures > pairs.baseline_failures:
            return "inconclusive"
        return "helps" if self.design.claim == "better" else "no worse"

    def _stop(self, look: Look, pairs: Pairs, margin: float) -> Stop | None:
        design, size = self.design, len(look.seeds)
        equivalence = design.claim == "better" and design.rules.finds_no_effect
        if equivalence and (
            pairs.all_zero or (margin > 0 and pairs.within(margin, EQUIVALENCE_ALPHA * look.weight))
        ):
            return "no effect"
        if size == design.looks[-1][0]:
            return "last look"
        if design.wins_only and pairs.gain < (-margin if design.claim == "no-worse" else 0):
            return "unfavourable"
        # A large p-value is just what more seeds may turn into "no effect".
        may_be_equivalent = equivalence and abs(pairs.mean) < margin and not pairs.signs_only
        return "futile" if look.p > FUTILE_ABOVE.get(size, 1.0) and not may_be_equivalent else None
