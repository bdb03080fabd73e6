"""Works out from the lake alone which runs a sweep has, and which it needs next."""

import sys
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import count

from raybench.engine.banks import banks_of
from raybench.engine.checks import arms_of, check_job, comparison_of
from raybench.engine.replication import replication_id, reserved
from raybench.engine.run_times import RunTimes
from raybench.engine.store import Known, Store, scores_of
from raybench.inputs.comparisons import Planned, PlannedComparison
from raybench.inputs.options import Options
from raybench.jobs import Checked
from raybench.protocol.comparison import Comparison, Phase, Platform
from raybench.protocol.design import Design
from raybench.protocol.follow_ups import FollowedCampaign
from raybench.protocol.outcome import ArmKey, Tuning
from raybench.protocol.plan import Plan
from raybench.protocol.rules import PlannedLook

Runs = defaultdict[tuple[int, ArmKey, Phase], set[str]]
"""Run ids, by the position of their comparison, their arm and their phase."""


@dataclass
class Walk:
    """The protocol's shortest way through a sweep: no missing config wins, and a missing look is the last."""

    cached: Runs = field(default_factory=lambda: defaultdict(set))
    missing: Runs = field(default_factory=lambda: defaultdict(set))
    tuned: dict[int, tuple[Tuning, Tuning]] = field(default_factory=dict)


class Forecast:
    """The comparisons of a sweep that can be judged, with all that decides the ids of their runs."""

    def __init__(self, planned: Planned, options: Options, store: Store, platform: Platform) -> None:
        self.design = options.design()
        self.store = store
        self.size = len(planned)
        self.banks = banks_of(planned, self.design, store.lake)
        self.times = RunTimes(self.design, options.gpus_per_trial or 1.0)
        """Each walk adds the cached runs that it meets."""
        self.comparisons: dict[int, Comparison] = {}
        self.plans: dict[int, Plan] = {}
        self.replications: dict[int, int] = {}
        numbers = reserved(store.lake)
        unused = count(max(numbers.values(), default=0) + 1)
        for index, pairing in enumerate(planned):
            if not isinstance(pairing, PlannedComparison):
                continue
            self.plans[index] = pairing.plan
            if comparison := _comparison(pairing, options, store, platform):
                self.comparisons[index] = comparison
                self.plans[index] = replace(pairing.plan, fixed_test_set=comparison.track.sampling == "fixed")
                if self.design.replicate:
                    self.replications[index] = numbers.get(replication_id(pairing, self.design)) or next(
                        unused
                    )

    def looks(self, index: int) -> tuple[PlannedLook, ...]:
        return self.design.looks(
            self.plans[index].fixed_test_set, self.replications.get(index), self.banks[index]
        )

    def walk(self, design: Design) -> Walk:
        """Follow the protocol as far as the lake can answer. `design` may tune less than the sweep's."""
        campaign, walk, store = FollowedCampaign(design, self.size), Walk(), self.store
        for index in range(self.size):
            if index in self.comparisons:
                campaign.begin(index, self.plans[index], self.replications.get(index), self.banks[index])
            else:
                campaign.fail(index)
        for index, needs in campaign.requests():
            comparison = self.comparisons[index]
            worst = sys.float_info.max / 1e6 * (1 if comparison.track.lower_is_better else -1)
            scores, complete = [], True
            for need in campaign.rest_of_look(index):
                if lacking := set(comparison.run_ids(*need)) - store.runs.keys():
                    walk.missing[index, need.role, need.phase] |= lacking
            for need in needs:
                run_ids = comparison.run_ids(*need)
                for run_id in run_ids:
                    runs = walk.cached if run_id in store.runs else walk.missing
                    runs[index, need.role, need.phase].add(run_id)
                    complete &= run_id in store.runs
                    if run_id in store.seconds and not campaign.finished:
                        arm = comparison.arm(need.role)
                        self.times.add(comparison.track.id, arm.id, need.phase, run_id, store.seconds[run_id])
                known = (store.runs.get(run_id, Known(worst, None, None, None)) for run_id in run_ids)
                scores.append(scores_of(list(known)))
            if tuned := campaign.tuned(index):
                walk.tuned[index] = tuned
            if complete or needs[0].phase == "tune":
                campaign.answer(index, scores)
            else:
                campaign.fail(index)
        return walk


def _comparison(
    pairing: PlannedComparison, options: Options, store: Store, platform: Platform
) -> Comparison | None:
    """Return the comparison, taking an arm that is not checked yet to qualify as its baseline does."""
    stored = [store.checks.get(check_job(pairing, role, platform, options)[0]) for role in arms_of(pairing)]
    checks = [checked or stored[0] or Checked("ok") for checked in stored]
    if any(checked.status != "ok" for checked in checks):
        return None
    baseline, idea, *rests = checks
    return comparison_of(pairing, baseline, idea, platform, options.design(), *rests)
