"""Turns the runs of an ablation into each part's contribution, and says whether the contributions add up."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from raybench.analysis.document import CrossCheckReport
from raybench.analysis.document.ablation import AblationReport, ChangeReport, PartReport
from raybench.analysis.fields import json_value
from raybench.analysis.sentences import error_line, listing, number
from raybench.protocol.ablation import Ablation, PartSearch
from raybench.protocol.design import ALPHA
from raybench.protocol.looks import EQUIVALENCE_ALPHA, shows_no_effect
from raybench.protocol.needs import Scores
from raybench.protocol.outcome import ROLES, Role
from raybench.protocol.samples import ArmSample
from raybench.stats.means import weighted_sum
from raybench.stats.pairs import Pairs
from raybench.stats.unpaired import Samples

IDLE_SHARE, ADDING_SHARE = 0.10, 0.25
"""Unless `--margin` is given, these shares of the effects that are shown are the margins of a part that has
no effect, and of the interaction of parts that add up."""

_CLAUSES = {
    "helps": ("helps", "help"),
    "harms": ("harms", "harm"),
    "no effect": ("has no effect", "have no effect"),
    "inconclusive": ("is not shown to matter", "are not shown to matter"),
}


def ablation_report(ablation: Ablation, margin: float | None = None) -> AblationReport:
    """Return the report of an ablation. `margin` is the user's, in the metric's units."""
    report = AblationReport(seeds=list(ablation.seeds), parts=[_part(ablation, p) for p in ablation.parts])
    # Only what lies beyond an interval's near end counts, so that noise cannot widen a margin.
    shown = sum(_least_size(part.ci_adjusted) for part in report.parts)
    if ablation.scores:
        total = _test(ablation, ablation.scores)
        report.total = _change(total)
        report.baseline_mean = json_value(total.baseline_mean)
        report.baseline_per_seed, report.stack_per_seed = json_value([total.baseline, total.idea])
        shown = max(shown, _least_size(report.total.ci95))
    report.margin, report.interaction_margin = margin or IDLE_SHARE * shown, margin or ADDING_SHARE * shown
    for part, search in zip(report.parts, ablation.parts, strict=True):
        weight = 1 / len(report.parts)
        if search.looked and part.verdict == "inconclusive":
            alike = shows_no_effect(_test(ablation, search.scores()), report.margin, weight)
            part.verdict, part.reason = ("no effect", None) if alike else (part.verdict, part.reason)
    unknown = _add_interaction(report, ablation)
    report.summary = " ".join([*_part_sentences(report), _sum_sentence(report, unknown)])
    if not ablation.design.cross_checks and len(ablation.stack.idea.configs) > 1:
        report.summary += " These figures are about the configs chosen, which were not cross-checked."
    return report


def _test(ablation: Ablation, scores: Mapping[Role, Scores]) -> Pairs | Samples:
    plan, arms = ablation.plan, [scores[role] for role in ROLES]
    blocks = [arm.test_blocks for arm in arms if plan.fixed_test_set]
    return ablation.design.rules.test(arms[0].metrics, arms[1].metrics, plan.lower_is_better, *blocks)


def _change(test: Pairs | Samples) -> ChangeReport:
    return (
        ChangeReport(delta_mean=test.mean, ci95=[*test.interval(ALPHA)]) if test.in_units else ChangeReport()
    )


def _part(ablation: Ablation, search: PartSearch) -> PartReport:
    tuning, name, rest = search.tuning, search.part.name, search.part.rest.name
    if not (search.looked and tuning):
        return PartReport(
            name=name, without=rest, verdict="not judged", reason=error_line(search.cut_short).rstrip(".")
        )
    look, level, test = search.looked.look, ablation.level, _test(ablation, search.scores())
    tests = [test, _test(ablation, search.scores(cross_checked=True))] if look.cross_check else [test]
    ends = [each.interval(level) if each.in_units else (-math.inf, math.inf) for each in tests]
    low, high = min(low for low, _ in ends), max(high for _, high in ends)
    verdict, reason = search.looked.claim if look.p <= level else "inconclusive", None
    if verdict == "inconclusive":
        low, high = min(low, 0.0), max(high, 0.0)
        if look.p_direct <= level:
            reason = (
                "the better arm diverges more often"
                if look.p <= level
                else "its change does not survive a cross-check of the tuning"
            )
    check = look.cross_check
    return PartReport(
        name=name,
        without=rest,
        **_change(test).as_json(),
        verdict=verdict,
        reason=reason,
        ci_adjusted=[low, high],
        p_adjusted=min(1.0, look.p * len(ablation.parts)),
        best_cfg=dict(tuning.best),
        configs=len(tuning.configs),
        per_seed=test.baseline.tolist(),
        cross_check=CrossCheckReport(
            loser=check.loser, cfg=dict(check.config), p_value=check.p_value, kind=check.kind
        )
        if check
        else None,
    )


def _least_size(ends: Sequence[float | None]) -> float:
    return max(0.0, ends[0] or 0.0, -(ends[1] or 0.0))


def _add_interaction(report: AblationReport, ablation: Ablation) -> str | None:
    """Fill in the interaction and `adds_up`, or return why there is none.

    The parts add up only if the interaction is shown to be small. They interact only if it is shown not to be
    zero, even allowing for the luck with which each arm's config was chosen.
    """
    if not ablation.scores or not all(search.looked for search in ablation.parts):
        return "not every arm could be measured"
    arms = [ArmSample(getattr(ablation.stack, role), ablation.scores[role]) for role in ROLES]
    arms += [
        ArmSample(search.tuning, search.scores()["baseline"]) for search in ablation.parts if search.tuning
    ]
    if any(len(arm.finite) < len(ablation.seeds) for arm in arms):
        return "a run diverged"
    means = [arm.mean(ablation.plan, math.nan) for arm in arms]
    # (stack - baseline) - sum(stack - rest), in which the luck that a seed gives to all arms cancels.
    weights = np.array([-1, 1 - len(ablation.parts), *[1] * len(ablation.parts)])
    interaction = weighted_sum(means, weights)
    report.interaction = ChangeReport(delta_mean=interaction.value, ci95=[*interaction.interval(ALPHA)])
    sd = float(np.mean([(mean - means[1]).sd for mean in means if mean is not means[1]]))
    luck = weights * [arm.tuning_error(sd) for arm in arms]
    if max(map(abs, interaction.interval(EQUIVALENCE_ALPHA))) <= (report.interaction_margin or 0.0):
        report.adds_up = "yes"
    elif replace(interaction, tuning=luck).sign(ALPHA):
        report.adds_up = "no"
    return None


def _part_sentences(report: AblationReport) -> list[str]:
    clauses = [
        f"{listing(names)} {verbs[len(names) > 1]}"
        + (f" beyond ±{number(report.margin, digits=2)}" if verdict == "no effect" and report.margin else "")
        for verdict, verbs in _CLAUSES.items()
        if (names := [part.name for part in report.parts if part.verdict == verdict])
    ]
    reasons = [
        f"The part {part.name} is {part.verdict}: {part.reason}." for part in report.parts if part.reason
    ]
    return [f"In this stack, {'; '.join(clauses)}."] * bool(clauses) + reasons


def _sum_sentence(report: AblationReport, unknown: str | None) -> str:
    margin = number(report.interaction_margin, digits=2)
    if report.adds_up == "yes":
        return f"The parts add up to the whole stack's change, to within ±{margin}."
    if report.adds_up == "no":
        miss = number(abs(report.interaction.delta_mean or 0.0), digits=3)
        return f"The parts' sum misses the stack's change by {miss}, so what one does depends on the others."
    why = unknown or "these seeds neither show an interaction nor rule one out, and more --seeds might"
    return f"Whether the parts add up is not known: {why}."
