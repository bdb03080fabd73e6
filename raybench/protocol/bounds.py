"""Bounds on the runs that a comparison can ask for, which a dry run reports and a budget is fitted to."""

from raybench.protocol.cross_check import most_tunings
from raybench.protocol.design import SHARED_BANK, Bank, Design
from raybench.protocol.grids import natural_size, ranges_in
from raybench.protocol.looks import cross_checks_of
from raybench.protocol.plan import Plan, Space
from raybench.protocol.race import FINALISTS, most_race_runs
from raybench.protocol.tuning import most_configs, opening_configs, rates_in
from raybench.protocol.tuning_race import race_runs, tries_other_rates


def most_runs(plan: Plan, design: Design, replication: int | None = None, bank: Bank = SHARED_BANK) -> int:
    """Return the most runs of one comparison, besides the baseline's search of its own grid."""
    looks = design.looks(plan.fixed_test_set, replication, bank)
    sizes = [look.sizes[0] for look in looks]
    runs = most_tuning_runs(plan, design) + looks[-1].seeds + sizes[-1]
    if not design.cross_checks:
        return runs
    # Either arm can be the loser at some look, and a race can have other finalists at each.
    runs += FINALISTS * sum(sizes)
    for space in (plan.baseline, plan.idea):
        runs += most_race_runs(space, plan, design.tune_seeds, sizes[-1])
        if matches := len(cross_checks_of(plan)) - 1:
            runs += most_tunings(plan) * design.tune_seeds + matches * sizes[-1]
    return runs


def most_shared_runs(plan: Plan, design: Design) -> int:
    """Return the most runs of the baseline's search of its own grid, which all its ideas share."""
    if not design.races_seeds:
        return most_configs(plan.baseline, design) * design.tune_seeds
    return _raced(_most_raced(plan.baseline, design) or int(tries_other_rates(plan)), design)


def most_tuning_runs(plan: Plan, design: Design) -> int:
    """Return the most runs of tuning the idea, and of then giving the baseline as much."""
    if design.races_seeds:
        return _raced(_most_raced(plan.idea, design), design) + _most_evening_runs(plan, design)
    configs = most_configs(plan.idea, design)
    if design.rules.evens_tuning:
        idea, own = (opening_configs(space, design, design.budget) for space in (plan.idea, plan.baseline))
        growth = design.rules.extensions * (1 + len(plan.baseline))
        if design.budget:
            growth = min(growth, 2 * design.budget - len(idea) - len(own))
        new_rates = len(rates_in(idea) - rates_in(own)) + growth
        configs += max(configs - len(own), new_rates if plan.descends else 0)
    return configs * design.tune_seeds


def _most_raced(space: Space, design: Design) -> int:
    """Return the most configs that a lean search scores. It scores none if there is only one."""
    size = natural_size(space)
    grown = size + design.rules.extensions * len(space)
    return 0 if size == 1 else min(grown, design.budget or grown)


def _raced(configs: int, design: Design) -> int:
    return (configs + race_runs(configs, design.tune_seeds)) * bool(design.tune_seeds)


def _most_evening_runs(plan: Plan, design: Design) -> int:
    size, most = natural_size(plan.baseline), _most_raced(plan.baseline, design)
    whole_grid = size == design.budget and plan.idea == plan.baseline and not ranges_in(plan.idea)
    if whole_grid or not (design.tune_seeds and (most or tries_other_rates(plan))):
        return 0
    own = min(size, design.budget or size)
    configs = max(most + 1, _most_raced(plan.idea, design))
    return configs - own + race_runs(configs, design.tune_seeds)
