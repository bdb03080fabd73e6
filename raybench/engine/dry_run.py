"""Works out what a sweep would train from the lake alone."""

import sys
from collections import Counter, defaultdict
from dataclasses import asdict, replace
from itertools import count
from typing import Any

from raybench.engine.banks import banks_of
from raybench.engine.checks import check_job, comparison_of
from raybench.engine.demand import specs_of
from raybench.engine.replication import last_number, replication_id, reserved
from raybench.engine.store import Known, Store, scores_of
from raybench.inputs.comparisons import Planned, PlannedComparison, warnings_about
from raybench.inputs.options import Options
from raybench.jobs import Checked
from raybench.lake import Lake
from raybench.protocol.bounds import most_runs, most_shared_runs
from raybench.protocol.campaign import Campaign
from raybench.protocol.comparison import Comparison, Platform
from raybench.protocol.design import Design
from raybench.protocol.follow_ups import FollowedCampaign, follow_up_runs
from raybench.protocol.outcome import ROLES, Role
from raybench.protocol.tuning import opening_configs


def dry_run(planned: Planned, options: Options, lake: Lake, platform: Platform) -> dict[str, Any]:
    """Return the arms, the grids and the least and most runs to train, as `--dry-run --json` prints them."""
    store = Store(lake, "", planned)
    design = options.design()
    campaign = FollowedCampaign(design, len(planned))
    pairings = {index: entry for index, entry in enumerate(planned) if isinstance(entry, PlannedComparison)}
    numbers = reserved(store.lake)
    banks = banks_of(planned, design, lake)
    unused = count(max(numbers.values(), default=0) + 1)
    comparisons, plans = {}, {index: pairing.plan for index, pairing in pairings.items()}
    replications: dict[int, int] = {}
    for index in range(len(planned)):
        if index not in pairings or not (
            comparison := _comparison(pairings[index], options, store, platform)
        ):
            campaign.fail(index)
            continue
        comparisons[index], pairing = comparison, pairings[index]
        if design.replicate:
            replications[index] = numbers.get(replication_id(pairing, design)) or next(unused)
        plans[index] = replace(pairing.plan, fixed_test_set=comparison.track.sampling == "fixed")
        campaign.begin(index, plans[index], replications.get(index), banks[index])

    looks = {
        index: [look.seeds for look in design.looks(plan.fixed_test_set, replications.get(index))]
        for index, plan in plans.items()
    }
    cached, missing = _walk(campaign, comparisons, store)
    unfinished = {index for index, _ in missing}
    own_cached = Counter(index for (index, role), ids in cached.items() if role == "idea" for _ in ids)
    least = len(set().union(*missing.values()))
    most = sum(
        max(0, most_runs(plans[index], design, replications.get(index), banks[index]) - own_cached[index])
        for index in unfinished
    )
    most += sum(follow_up_runs(plans[index], design) for index in unfinished)
    # A replication tunes on seeds of its own, so it shares no run of the baseline.
    shared = {(pairings[i].track.name, replications.get(i)): plans[i] for i in unfinished}
    most += sum(most_shared_runs(plan, design) for plan in shared.values())
    return {
        "lake": store.lake.location,
        "looks": next(iter(looks.values()), [look.seeds for look in design.looks()]),
        "tuning_seeds": design.tune_seeds,
        "comparisons": [
            {
                "track": pairing.track.name,
                **{role: _arm(pairing, role, design) for role in ROLES},
                "inherited": list(pairing.plan.inherited),
                "looks": looks[index],
                "decided": index in comparisons and index not in unfinished,
            }
            for index, pairing in pairings.items()
        ],
        "runs": {"cached": len(set().union(*cached.values())), "least": least, "most": max(least, most)},
        "warnings": [
            *warnings_about(planned, design, last_number(store.lake, planned, design)),
            *(
                f"{entry.idea.name} cannot be imported: {entry.idea.failure.message}"
                for entry in planned
                if not isinstance(entry, PlannedComparison)
            ),
        ],
    }


def _comparison(
    pairing: PlannedComparison, options: Options, store: Store, platform: Platform
) -> Comparison | None:
    """Return the comparison, taking an idea that is not checked yet to qualify as its baseline does."""
    baseline, idea = (store.checks.get(check_job(pairing, role, platform, options)[0]) for role in ROLES)
    baseline = baseline or Checked("ok")
    idea = idea or baseline
    if baseline.status != "ok" or idea.status != "ok":
        return None
    return comparison_of(pairing, baseline, idea, platform, options.design())


Runs = defaultdict[tuple[int, Role], set[str]]


def _walk(campaign: Campaign, comparisons: dict[int, Comparison], store: Store) -> tuple[Runs, Runs]:
    """Follow the protocol by its shortest way: no missing config wins, and a missing look is the last."""
    cached: Runs = defaultdict(set)
    missing: Runs = defaultdict(set)
    for index, needs in campaign.requests():
        comparison = comparisons[index]
        worst = sys.float_info.max / 1e6 * (1 if comparison.track.lower_is_better else -1)
        scores, complete = [], True
        for need in needs:
            run_ids = [spec.run_id for spec in specs_of(comparison, need)]
            for run_id in run_ids:
                (cached if run_id in store.runs else missing)[index, need.role].add(run_id)
                complete &= run_id in store.runs
            known = (store.runs.get(run_id, Known(worst, None, None, None)) for run_id in run_ids)
            scores.append(scores_of(list(known)))
        if complete or needs[0].phase == "tune":
            campaign.answer(index, scores)
        else:
            campaign.fail(index)
    return cached, missing


def _arm(pairing: PlannedComparison, role: Role, design: Design) -> dict[str, Any]:
    space = getattr(pairing.plan, role)
    return {
        "name": getattr(pairing, role).name,
        "grid": {
            knob: list(axis.values) if axis.values else _range(asdict(axis)) for knob, axis in space.items()
        },
        "configs": len(opening_configs(space, design, design.budget)),
    }


def _range(axis: dict[str, Any]) -> dict[str, Any]:
    return {key: axis[key] for key in ("scale", "low", "high")}
