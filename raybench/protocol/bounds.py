"""An upper bound on the runs that a comparison can ask for, which a dry run reports."""

from raybench.protocol.cross_check import most_tunings
from raybench.protocol.design import Design
from raybench.protocol.looks import cross_checks_of
from raybench.protocol.outcome import ROLES
from raybench.protocol.plan import Plan
from raybench.protocol.race import FINALISTS, most_race_runs
from raybench.protocol.tuning import most_configs, opening_configs, rates_in


def most_runs(plan: Plan, design: Design, replication: int | None = None) -> int:
    """Return the most runs of one comparison, besides the baseline's search of its own grid."""
    sizes = [look.seeds for look in design.looks(plan.fixed_test_set, replication)]
    configs = most_configs(plan.idea, design)
    if design.rules.evens_tuning:
        idea, own = (opening_configs(space, design, design.budget) for space in (plan.idea, plan.baseline))
        new_rates = len(rates_in(idea) - rates_in(own)) + design.rules.extensions * (1 + len(plan.baseline))
        configs += max(configs - len(own), new_rates)
    runs = configs * design.tune_seeds + len(ROLES) * sizes[-1]
    if not design.cross_checks:
        return runs
    # Either arm can be the loser at some look, and a race can have other finalists at each.
    runs += FINALISTS * sum(sizes)
    for space in (plan.baseline, plan.idea):
        runs += most_race_runs(space, plan, design.tune_seeds, sizes[-1])
        if matches := len(cross_checks_of(plan)) - 1:
            runs += most_tunings(plan) * design.tune_seeds + matches * sizes[-1]
    return runs
