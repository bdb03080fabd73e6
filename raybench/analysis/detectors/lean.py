"""The detectors of what the lean protocol assumes or leaves out, and of a budget that cut a sweep short."""

import numpy as np

from raybench.analysis.detectors.registry import detector
from raybench.analysis.document import Document
from raybench.analysis.sentences import counted, number
from raybench.protocol.outcome import ROLES, WINS, Role
from raybench.stats import assumptions

DOUBT_ALPHA = 0.01
"""An assumption is doubted when a test of it gives a p-value below this."""
_WITHOUT_IT = "The exact protocol does not assume that: give --protocol exact."


def _finite_scores(document: Document, role: Role) -> np.ndarray:
    return np.array([score for score in document.bench_report.scores(role).per_seed if score is not None])


@detector
def unequal_noise(document: Document) -> str | None:
    if not document.bench_report.comparison.unpaired:
        return None
    ratio, p_value = assumptions.unequal_spread(*(_finite_scores(document, role) for role in ROLES))
    if p_value >= DOUBT_ALPHA:
        return None
    return (
        f"The idea's scores spread {number(ratio, digits=2)} times as much as the baseline's, and the test "
        f"assumes similar noise. {_WITHOUT_IT}"
    )


@detector
def outlying_run(document: Document) -> str | None:
    for role in ROLES if document.bench_report.comparison.unpaired else ():
        score, p_value = assumptions.outlier(_finite_scores(document, role))
        if p_value < DOUBT_ALPHA:
            return (
                f"One run of the {role} scored {number(score, digits=6)}, far from its others, and the test "
                f"assumes roughly normal noise. {_WITHOUT_IT}"
            )
    return None


@detector
def configs_only(document: Document) -> str | None:
    report = document.bench_report
    comparison = report.comparison
    tuned = any(len(report.arm(role).sweep) > 1 for role in ROLES)
    raced = any(look.cross_check for look in comparison.looks)
    if not (comparison.unpaired and tuned and document.practical_verdict in (*WINS, "harms")) or raced:
        return None
    return (
        "The claim is about the two chosen configs. Another config might serve the losing arm better, "
        "which --replicate looks for."
    )


@detector
def budget_spent(document: Document) -> str | None:
    if document.bench_report.comparison.stop != "budget":
        return None
    return (
        "The budget ran out before the protocol had ended. The same command with a larger one goes on from "
        "here, and adds no risk of a false claim."
    )


@detector
def tuning_reduced(document: Document) -> str | None:
    budget = document.bench_report.budget
    if not (budget and budget.configs):
        return None
    return (
        f"To fit the budget, each arm was tuned on at most {counted(budget.configs, 'config')} and "
        f"{counted(budget.tune_seeds or 1, 'seed')}. To tune more, give a larger budget and --budget N."
    )
