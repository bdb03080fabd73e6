"""Measures what each part of a stack contributes, by leaving it out and tuning the rest anew.

Each part gets a comparison of its own, whose baseline is the stack without it. All have one look at the same
seeds, and the number of those is fixed beforehand, so that no estimate is inflated by an early stop.
"""

from dataclasses import dataclass, field, replace

from raybench.plugins.space import Config, canonical
from raybench.protocol.bounds import most_runs
from raybench.protocol.design import ALPHA, Design, confirmation_seeds
from raybench.protocol.looks import Confirmation, Looked
from raybench.protocol.needs import Asking, Need, Scores
from raybench.protocol.outcome import ROLES, ArmKey, Outcome, Role, Tuning
from raybench.protocol.plan import Part, Plan
from raybench.protocol.tuning import Search
from raybench.protocol.tuning_race import explore, new_search, tune_arm


def ablation_design(design: Design) -> Design:
    """Return the design of a part's comparison: one two-sided look, as large as a verdict's last but one."""
    seeds = design.seeds or design.rules.looks[-2].seeds
    return replace(design, seeds=seeds, claim="better", wins_only=False, margin=None)


@dataclass
class PartSearch:
    """Tunes the stack without one part, and tests the whole stack against it as a verdict would."""

    whole: "Ablation"
    position: int
    asking_for: int
    cut_short: str | None = None
    tuning: Tuning | None = None
    looked: Looked | None = None
    _confirmed: dict[tuple[ArmKey, str], Scores] = field(default_factory=dict)

    @property
    def part(self) -> Part:
        return self.whole.plan.parts[self.position]

    def scores(self, *, cross_checked: bool = False) -> dict[Role, Scores]:
        """Return both arms' test scores, at their own configs or as the harshest cross-check has them."""
        assert self.tuning and self.looked
        configs: dict[Role, Config] = {"baseline": self.tuning.best, "idea": self.whole.stack.idea.best}
        if cross_checked and (check := self.looked.look.cross_check):
            configs[check.loser] = check.config
        return {role: self._confirmed[role, canonical(config)] for role, config in configs.items()}

    def steps(self) -> Asking[None]:
        """Pass on the needs of `_test`, and end at a test run that fails. That is not a divergence."""
        steps, answers = self._test(), None
        while not self.cut_short:
            try:
                needs = next(steps) if answers is None else steps.send(answers)
            except StopIteration:
                return
            answers = yield [
                need._replace(role=self.position) if need.role == "baseline" else need for need in needs
            ]
            for need, scores in zip(needs, answers, strict=True):
                if need.phase == "confirm":
                    self._confirmed[need.role, canonical(need.config)] = scores
                    self.cut_short = self.cut_short or scores.error

    def _test(self) -> Asking[None]:
        design, replication, chosen = self.whole.design, self.whole.stack.replication, self.whole.stack.idea
        plan = _plan_of(self.part, self.whole.plan)
        rest = yield from self._tune_the_rest(plan)
        self.tuning, self.cut_short = rest.result(), rest.best.error
        if self.cut_short:
            return
        # Only a cross-check needs the stack's tuning scores, and the lake has them.
        seeds = design.tuning_seeds(replication)[: None if design.cross_checks else 0]
        stack = Search("idea", plan.idea, plan, design, seeds)
        yield from stack.enter([chosen.best, *(chosen.configs if design.cross_checks else ())])
        confirmation = Confirmation(plan, design, rest, stack, self.whole.level, replication)
        self.looked = yield from confirmation.look(confirmation.stages[0])

    def _tune_the_rest(self, plan: Plan) -> Asking[Search]:
        """Search outward from the stack's best config, since the rest may want another rate, for one."""
        design, stack, own = self.whole.design, self.whole.stack, self.part.rest_plan
        search = Search("baseline", own.idea, plan, design, design.tuning_seeds(stack.replication))
        if design.races_seeds:
            search = new_search("baseline", own.idea, plan, design)
        search.fixed = {knob: stack.baseline.best[knob] for knob in own.inherited}
        guess = stack.idea.best
        for knob in own.idea.keys() & guess.keys():
            search.widen(knob, [guess[knob]])
        yield from tune_arm(search, guess) if design.races_seeds else explore(search, guess)
        return search


@dataclass
class Ablation:
    """A stack's parts, and the runs of the stack and of its baseline on the seeds that the parts have."""

    plan: Plan
    design: Design
    stack: Outcome
    asking_for: int
    parts: list[PartSearch] = field(init=False)
    cut_short: str | None = None
    scores: dict[Role, Scores] | None = None

    def __post_init__(self) -> None:
        self.design = ablation_design(self.design)
        self.parts = [PartSearch(self, position, self.asking_for) for position in range(len(self.plan.parts))]

    @property
    def level(self) -> float:
        """The level of each part's test. The parts share one error budget equally."""
        return ALPHA / len(self.parts)

    @property
    def seeds(self) -> range:
        return confirmation_seeds(self.design.seeds or 0, self.stack.replication)

    def steps(self) -> Asking[None]:
        answers = yield [Need(role, "confirm", getattr(self.stack, role).best, self.seeds) for role in ROLES]
        self.cut_short = next((scores.error for scores in answers if scores.error), None)
        self.scores = None if self.cut_short else dict(zip(ROLES, answers, strict=True))


def _plan_of(part: Part, stack: Plan) -> Plan:
    """Return the plan of the comparison whose baseline lacks the part, and whose idea is the whole stack."""
    rest, whole = part.rest_plan.idea_knobs, stack.idea_knobs
    return Plan(
        rest,
        whole,
        # A cross-check gives the loser the winner's value of each of these.
        inherited=tuple(knob for knob in rest if knob in whole and knob != "lr"),
        lower_is_better=stack.lower_is_better,
        fixed_test_set=stack.fixed_test_set,
        descends=stack.descends and part.rest_plan.descends,
        may_decay=part.may_decay,
    )


def ablation_runs(plan: Plan, design: Design) -> tuple[int, int]:
    """Return the least and the most runs that a stack's ablation adds to those of its first look."""
    if not plan.parts:
        return 0, 0
    own, first = ablation_design(design), design.looks(plan.fixed_test_set)[0]
    seeds = own.seeds or 0
    least = most = sum(max(0, seeds - runs) for runs in first.sizes)
    for part in plan.parts:
        space = part.rest_plan.idea
        # The search tries the stack's config, and at least one neighbour on each knob that has a choice.
        choices = sum(len(axis.values) != 1 for axis in space.values())
        tuning_seeds = min(own.tune_seeds, bool(choices)) if own.races_seeds else own.tune_seeds
        least += seeds + min(1 + choices, own.budget or 1 + choices) * tuning_seeds
        # This bound counts the search of a plan's idea, which here is the rest.
        most += (
            most_runs(replace(_plan_of(part, plan), baseline=space, idea=space, inherited=()), own) - seeds
        )
    return least, most
