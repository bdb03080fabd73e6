"""Builds the check that each arm needs, and the comparison that its arms' passed checks allow."""

import math
from dataclasses import replace
from typing import Any

from raybench import ids
from raybench.inputs.comparisons import PlannedComparison
from raybench.inputs.options import Options
from raybench.jobs import Check, Checked, Engine
from raybench.plugins.space import Axis, Config, on_one_scale
from raybench.protocol.comparison import Comparison, Platform
from raybench.protocol.design import Design
from raybench.protocol.grids import first_configs, natural_size
from raybench.protocol.outcome import ROLES, ArmKey
from raybench.protocol.plan import Plan, Space

NUMBERS_CHECKED, CHOICES_CHECKED = 3, 8
SPARE_CONFIGS = 16
RUNS_FOR_LANES = 40
"""A smaller comparison gains little from lanes, and loses much if one of its arms is then refused them."""


def arms_of(pairing: PlannedComparison) -> list[ArmKey]:
    """Return the key of each arm that a comparison trains."""
    return [*ROLES, *range(len(pairing.plan.parts))]


def engine_of(pairing: PlannedComparison, options: Options) -> Engine:
    """Return whether a comparison's arms try to qualify for lanes.

    The kernel is part of each run's id, so this looks only at the comparison's own plan: not at the lake, at
    a clock or at the other ideas.
    """
    if options.engine == "reference":
        return "reference"
    if options.engine == "lanes" or pairing.idea.trainer:
        return "auto"
    return "auto" if planned_runs(pairing.plan, options.design()) >= RUNS_FOR_LANES else "reference"


def planned_runs(plan: Plan, design: Design) -> int:
    """Return about how many runs a comparison's verdict takes, if it goes on to its last look.

    Follow-ups are left out, so that asking for one later finds the verdict's runs in the lake.
    """
    grids = (min(natural_size(space), design.budget or math.inf) for space in (plan.baseline, plan.idea))
    return int(sum(grids)) * design.opening_seeds + sum(design.looks()[-1].sizes)


def check_job(
    pairing: PlannedComparison, role: ArmKey, platform: Platform, options: Options
) -> tuple[str, Check]:
    """Return the id under which the lake keeps the result of an arm's check, and the job that makes it."""
    plan = pairing.plan
    if isinstance(role, int):
        arm, space = plan.rests[role], plan.parts[role].rest_plan.idea_knobs
    else:
        arm, space = (pairing.idea, plan.idea_knobs) if role == "idea" else (pairing.baseline, plan.baseline)
    spare = () if arm.trainer else tuple(first_configs(space, SPARE_CONFIGS))
    job = Check(
        pairing.track,
        platform.device,
        arm,
        _varied_configs(space),
        engine_of(pairing, options),
        spare,
        platform.has_compiler,
    )
    check_id = ids.check_id(
        track=job.track.id,
        arm_checks=arm.checks_id,
        configs=job.configs,
        engine=job.engine,
        platform=platform,
    )
    return check_id, job


def refusal(checked: Checked) -> tuple[str, str, str]:
    """Return the kind, the message and the detail of a check that an arm did not pass."""
    if checked.status == "unfit":
        return "unfit", checked.message, "Choose another track with --track."
    return checked.status, checked.message.strip().rpartition("\n")[2], checked.message


def shared_kernel(baseline: Checked, idea: Checked, *rests: Checked) -> str:
    return next(kernel for kernel in idea.kernels if all(kernel in arm.kernels for arm in (baseline, *rests)))


def comparison_of(
    pairing: PlannedComparison,
    baseline: Checked,
    idea: Checked,
    platform: Platform,
    design: Design,
    *rests: Checked,
) -> Comparison:
    track = replace(pairing.track, sampling="fixed") if baseline.fixed_test_set else pairing.track
    return Comparison(
        track,
        pairing.baseline,
        pairing.idea,
        platform,
        shared_kernel(baseline, idea, *rests),
        design.rules.tunes_on_test,
        pairing.plan.rests,
    )


def _varied_configs(space: Space) -> tuple[Config, ...]:
    values = {knob: _values(knob, axis) for knob, axis in space.items()}
    count = max(map(len, values.values()), default=1)
    return tuple({knob: listed[i % len(listed)] for knob, listed in values.items()} for i in range(count))


def _values(knob: str, axis: Axis) -> list[Any]:
    values = list(axis.values) or [config[knob] for config in first_configs({knob: axis}, NUMBERS_CHECKED)]
    if not on_one_scale(values):
        return values[:CHOICES_CHECKED]
    values.sort()
    if knob == "lr":  # a run that diverges shows nothing about its code
        return values[: (len(values) + 1) // 2][-NUMBERS_CHECKED:]
    return list(dict.fromkeys([values[len(values) // 2], values[0], values[-1]]))
