"""What the driver knows of one comparison while its sweep runs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from raybench.engine.demand import FailedRun
from raybench.engine.verdicts import Unjudged
from raybench.errors import Fault
from raybench.inputs.comparisons import PlannedComparison
from raybench.jobs import Check
from raybench.plugins.space import canonical
from raybench.protocol.comparison import Comparison
from raybench.protocol.needs import Need, Scores
from raybench.protocol.outcome import ArmKey
from raybench.protocol.seeds import SEEDS_TO_DIFFER, repeats_one_score, seed_has_no_effect


@dataclass
class ComparisonState:
    """One comparison on its way from its checks, through the protocol's requests, to its outcome."""

    index: int
    planned: PlannedComparison
    checks: dict[ArmKey, tuple[str, Check]]
    """The id and the job of each arm's check."""
    comparison: Comparison | None = None
    """This is set once every check has passed, which settles the kernel."""
    replication: int | None = None
    needs: list[Need] = field(default_factory=list)
    """The protocol's open request."""
    probed: bool = False
    """Whether the measurements for its signature have been ordered."""
    _trains: set[ArmKey] = field(default_factory=set)
    _seed_matters: set[ArmKey] = field(default_factory=set)
    _repeats: defaultdict[ArmKey, set[tuple[str, str, int]]] = field(default_factory=lambda: defaultdict(set))
    """The runs that scored as the first of their request did. A later look asks for them again."""

    def blame(
        self, role: ArmKey, stage: str, kind: str, message: str, detail: str, fault: Fault | None = None
    ) -> Unjudged:
        """Return a reason to give up, which names the baseline if the fault is there."""
        where = "" if role == "idea" else f"In {self.planned.baseline.name} on {self.planned.track.name}: "
        if isinstance(role, int):
            where = f"Without {self.planned.plan.parts[role].name}, which --ablate leaves out: "
        return Unjudged(stage, kind, where + message, detail, fault)

    def fatal_failure(self, failures: Sequence[FailedRun | None]) -> Unjudged | None:
        """Return a reason to give up, given the failure, if any, of each need of the open request.

        A config that fails only loses the tuning, unless its arm has no other that trains.
        """
        pairs = list(zip(self.needs, failures, strict=True))
        hopeful = self._trains | {need.role for need, failure in pairs if not failure}
        for need, failed in pairs:
            if failed and (
                need.phase == "confirm" or failed.failure.kind == "input" or need.role not in hopeful
            ):
                cause = failed.failure
                return self.blame(
                    need.role, need.phase, cause.kind, failed.message, cause.detail, cause.fault
                )
        return None

    def review(self, answers: Sequence[Scores]) -> Unjudged | None:
        """Take note of the answers to the open request, and refuse a trainer that ignores its seed."""
        answered = [(need, s.metrics) for need, s in zip(self.needs, answers, strict=True) if not s.error]
        self._trains.update(need.role for need, _ in answered)
        if not self.planned.idea.trainer or self.planned.track.sampling == "fixed":
            return None
        self._seed_matters.update(need.role for need, scores in answered if len(set(scores) - {None}) > 1)
        for (role, phase, config, seeds), scores in answered:
            if role not in self._seed_matters and repeats_one_score(scores):
                self._repeats[role].update((phase, canonical(config), seed) for seed in seeds[1:])
                if len(self._repeats[role]) >= SEEDS_TO_DIFFER - 1:
                    error = seed_has_no_effect(
                        getattr(self.planned, str(role)).name, scores[0], script=self.planned.idea.is_script
                    )
                    return self.blame(role, "check", "input", error.cause, error.fix)
        return None
