"""One tuned arm's test scores, and the idea's lead over the baseline with all of its errors."""

import math
from dataclasses import dataclass, replace

import numpy as np

from raybench.plugins.space import canonical
from raybench.protocol.needs import Asking, Need, Scores
from raybench.protocol.outcome import ROLES, Outcome, Tuning
from raybench.protocol.plan import Plan
from raybench.stats.blocks import TEST_BLOCKS
from raybench.stats.means import NoisyMean, tuning_error


@dataclass(frozen=True)
class ArmSample:
    """The scores of an arm's chosen config on some seeds, with the tuning that chose it."""

    tuning: Tuning
    scores: Scores

    @property
    def finite(self) -> list[float]:
        return [score for score in self.scores.metrics if score is not None]

    def mean(self, plan: Plan, worst: float) -> NoisyMean:
        """Return the mean score, in which a run that diverged counts as `worst`."""
        per_seed = np.array([worst if score is None else score for score in self.scores.metrics])
        if not plan.fixed_test_set:
            return NoisyMean(per_seed)
        blocks = np.array([row for row in self.scores.test_blocks if row], dtype=float)
        return NoisyMean(per_seed, blocks.mean(axis=0) if blocks.size else np.full(TEST_BLOCKS, np.nan))

    def tuning_error(self, sd: float, set_error: float = 0.0) -> float:
        """Return what the choice of config may have cost, given the noise of a difference between runs."""
        scored = dict(zip(map(canonical, self.tuning.configs), self.tuning.scores, strict=False))
        chosen = scored.pop(canonical(self.tuning.best), ())
        return tuning_error(chosen, list(scored.values()), sd, set_error)


def both_arms(outcome: Outcome, seeds: range) -> Asking[list[ArmSample]]:
    """Score the baseline and the idea at the configs that their verdict is about."""
    tunings = outcome.baseline, outcome.idea
    needs = [Need(role, "confirm", tuning.best, seeds) for role, tuning in zip(ROLES, tunings, strict=True)]
    return list(map(ArmSample, tunings, (yield needs)))


def lead_of(idea: ArmSample, baseline: ArmSample, plan: Plan) -> tuple[NoisyMean, NoisyMean]:
    """Return the idea's lead, which is positive if it is better, and the baseline's mean score.

    A run that diverged is never dropped. It counts as the worst score that either arm got.
    """
    worst = (max if plan.lower_is_better else min)([*idea.finite, *baseline.finite])
    rival = baseline.mean(plan, worst)
    lead = (idea.mean(plan, worst) - rival) * (-1.0 if plan.lower_is_better else 1.0)
    error = math.hypot(*(arm.tuning_error(lead.sd, lead.set_error) for arm in (idea, baseline)))
    return replace(lead, tuning=np.array([error])), rival
