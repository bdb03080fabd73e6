"""What a finding is: its code, its severity, and how `--allow` lowers that."""

from collections.abc import Iterable

from raybench.analysis.document import Document
from raybench.errors import InputError, suggest

SEVERITIES = ("blocking", "warning", "note")
CODES = {
    "arms_mixed": "blocking",
    "figure_mismatch": "blocking",
    "self_check_failed": "blocking",
    "reads_validation": "blocking",
    "unequal_budget": "blocking",
    "step_size_only": "warning",
    "diverged": "warning",
    "idea_inactive": "warning",
    "dead_knob": "warning",
    "unequal_model": "warning",
    "own_training_loop": "warning",
    "patches_torch": "warning",
    "outside_data": "warning",
    "weak_baseline": "warning",
    "baseline_at_grid_edge": "warning",
    "idea_at_grid_edge": "warning",
    "tuned_on_final_seeds": "warning",
    "retested": "warning",
    "verdict_mismatch": "warning",
    "signature_repeats_metric": "warning",
    "not_specific": "warning",
    "underpowered": "note",
}
"""Each finding's usual severity, in the order in which findings are listed."""

Finding = dict[str, str]


def finding(code: str, message: str, severity: str | None = None) -> Finding:
    return {"code": code, "severity": severity or CODES[code], "message": message}


def ranked(findings: Iterable[Finding], allow: Iterable[str] = ()) -> list[Finding]:
    """The most severe first, after lowering the allowed ones from blocking to warnings."""
    allowed, order = set(allow), list(CODES)
    lowered = [
        {**found, "severity": "warning"}
        if found["code"] in allowed and found["severity"] == "blocking"
        else found
        for found in findings
    ]
    return sorted(
        lowered, key=lambda found: (SEVERITIES.index(found["severity"]), order.index(found["code"]))
    )


def known_codes(allow: Iterable[str] | str) -> frozenset[str]:
    """The codes given to `--allow`, checked."""
    codes = frozenset([allow] if isinstance(allow, str) else allow)
    for code in sorted(codes - CODES.keys()):
        raise InputError(f"There is no finding called {code!r} to allow.", suggest(code, CODES))
    return codes


def unchecked(document: Document) -> list[dict[str, str]]:
    """The checks for which the facts are missing, so that no finding is not taken for a clean bill."""
    report = document["bench_report"]
    ratios, gaps = report["cost_ratio"], {}
    if ratios["steps"] is None or ratios["examples"] is None:
        gaps["unequal_budget"] = "the steps and examples of both arms are not known"
    if ratios["parameters"] is None:
        gaps["unequal_model"] = "the parameters of both arms are not known"
    if report["idea"]["read_validation"] is None:
        gaps["reads_validation"] = "nothing recorded what the idea read"
    if report["yardsticks"]["constant"] is None:
        gaps["weak_baseline"] = "no trivial model was scored"
    claimed = document["practical_verdict"] in ("helps", "harms")
    if claimed and not any(look["cross_check"] for look in report["comparison"]["looks"]):
        gaps["step_size_only"] = "the arms were not run at one step size"
    elif claimed and None in (report["baseline"]["update_norm"], report["idea"]["update_norm"]):
        gaps["step_size_only"] = "step sizes were not measured, so only learning rates were matched"
    return [{"code": code, "reason": reason} for code, reason in gaps.items()]
