"""The codes and severities of findings, their order, and the effect of `--allow` on them."""

from collections.abc import Iterable

from raybench.analysis.document import Document, Finding, UncheckedFinding
from raybench.errors import InputError, suggest

SEVERITIES = ("blocking", "warning", "note")
CODES = {
    "arms_mixed": "blocking",
    "figure_mismatch": "blocking",
    "self_check_failed": "blocking",
    "reads_validation": "blocking",
    "reads_other_rows": "blocking",
    "extra_data": "blocking",
    "unequal_budget": "blocking",
    "changes_protected": "blocking",
    "seeds_not_set": "warning",
    "step_size_only": "warning",
    "tuning_luck": "warning",
    "configs_only": "warning",
    "unequal_noise": "warning",
    "outlying_run": "warning",
    "budget_spent": "warning",
    "tuning_reduced": "warning",
    "diverged": "warning",
    "configs_lost": "warning",
    "idea_inactive": "warning",
    "dead_knob": "warning",
    "unequal_model": "warning",
    "hides_schedule": "warning",
    "own_training_loop": "warning",
    "patches_torch": "warning",
    "outside_data": "warning",
    "weak_baseline": "warning",
    "baseline_at_grid_edge": "warning",
    "idea_at_grid_edge": "warning",
    "tuned_on_final_seeds": "warning",
    "retested": "warning",
    "same_test_set": "warning",
    "verdict_mismatch": "warning",
    "prediction_withdrawn": "warning",
    "signature_cannot_fail": "warning",
    "signature_reads_own_log": "warning",
    "signature_repeats_metric": "warning",
    "not_specific": "warning",
    "underpowered": "note",
}
"""Each finding's usual severity, in the order in which findings are listed.

To add a finding, add its code here and a function of that name in `detectors`.
"""


def finding(code: str, message: str, severity: str | None = None) -> Finding:
    """Make a finding, with its code's usual severity unless another is given."""
    return Finding(code=code, severity=severity or CODES[code], message=message)


def ranked(findings: Iterable[Finding], allow: Iterable[str] = ()) -> list[Finding]:
    """Lower the allowed findings from blocking to warnings, and sort the most severe first."""
    allowed, order = set(allow), list(CODES)
    lowered = [
        finding(found.code, found.message, "warning")
        if found.code in allowed and found.severity == "blocking"
        else found
        for found in findings
    ]
    return sorted(lowered, key=lambda found: (SEVERITIES.index(found.severity), order.index(found.code)))


def known_codes(allow: Iterable[str] | str) -> frozenset[str]:
    """Return the codes given to `--allow`, or raise `InputError` if one does not exist."""
    codes = frozenset([allow] if isinstance(allow, str) else allow)
    for code in sorted(codes - CODES.keys()):
        raise InputError(f"There is no finding called {code!r} to allow.", suggest(code, CODES))
    return codes


def unchecked(document: Document) -> list[UncheckedFinding]:
    """List the findings whose facts are missing, so that their absence is not taken for a pass."""
    report = document.bench_report
    ratios, gaps = report.cost_ratio, {}
    if ratios.steps is None or ratios.examples is None:
        gaps["unequal_budget"] = "the steps and examples of both arms are not known"
    if ratios.parameters is None:
        gaps["unequal_model"] = "the parameters of both arms are not known"
    if report.idea.read_validation is None:
        gaps["reads_validation"] = "nothing recorded what the idea read"
    if report.idea.reads_other_rows is None:
        gaps["reads_other_rows"] = "the idea's predictions were not compared row by row"
    if report.yardsticks.constant is None:
        gaps["weak_baseline"] = "no trivial model was scored"
    claimed = document.practical_verdict in ("helps", "harms")
    kinds = {look.cross_check.kind for look in report.comparison.looks if look.cross_check}
    measured = None not in (report.baseline.update_norm, report.idea.update_norm)
    if claimed and (not kinds or (kinds == {"best shot"} and not measured)):
        gaps["step_size_only"] = "the arms were not run at one step size"
    elif claimed and not measured:
        gaps["step_size_only"] = "step sizes were not measured, so only learning rates were matched"
    return [UncheckedFinding(code=code, reason=reason) for code, reason in gaps.items()]
