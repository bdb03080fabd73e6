"""The detectors of final scores that are weaker evidence than their p-value suggests."""

from raybench.analysis import coincidences
from raybench.analysis.detectors.registry import detector
from raybench.analysis.document import Document
from raybench.analysis.sentences import counted, divergences, lacks_blocks, listing, number
from raybench.protocol.outcome import ROLES, WINS


@detector
def arms_mixed(document: Document) -> str | None:
    value = coincidences.borrowed_value(document)
    return (
        value
        and f"The baseline's {value} is also the idea's. Run both arms again, and keep their results apart."
    )


@detector
def seeds_not_set(document: Document) -> str | None:
    script = document.bench_report.script
    if not script or script.seeding != "none":
        return None
    return (
        "The command has no {seed}, and raybench could not reach its generators. If any has a fixed seed, "
        "its luck repeats in every run and can pass for a gain. Put {seed} in the command or in --env."
    )


@detector
def diverged(document: Document) -> str | None:
    comparison = document.bench_report.comparison
    counts = [f"the {role} on {count}" for role in ROLES if (count := getattr(comparison.failures, role))]
    if not counts:
        return None
    if comparison.unpaired:
        return (
            f"Runs diverged: {divergences(comparison)}, and each counts as the worst score seen. "
            "Try lower learning rates, or find the instability."
        )
    return (
        f"Runs diverged: {listing(counts)} of {comparison.n_pairs} seeds, "
        "and a diverged arm loses its pair. Try lower learning rates, or find the instability."
    )


@detector
def weak_baseline(document: Document) -> str | None:
    report = document.bench_report
    mean, yardsticks = report.baseline.full.mean, report.yardsticks
    for score, model in (
        (yardsticks.constant, "a constant predictor"),
        (yardsticks.linear, "a linear model"),
    ):
        if (
            mean is not None
            and score is not None
            and (mean >= score if report.lower_is_better else mean <= score)
        ):
            return (
                f"The tuned baseline ({number(mean)}) is no better than {model} ({number(score)}). "
                "Fix the track's scaling, model or length of training before you trust a gain over it."
            )
    return None


@detector
def retested(document: Document) -> str | None:
    comparison = document.bench_report.comparison
    if document.practical_verdict not in WINS or comparison.replicated or not comparison.earlier_tests:
        return None
    fresh = "new test data" if document.bench_report.sampling == "fixed" else "unused seeds with --replicate"
    return (
        f"These seeds were already used for {counted(comparison.earlier_tests, 'earlier comparison')}, "
        f"so this win may be the lucky one. Confirm it on {fresh}."
    )


@detector
def same_test_set(document: Document) -> str | None:
    report = document.bench_report
    if (
        document.practical_verdict not in WINS
        or not report.comparison.replication
        or report.sampling != "fixed"
    ):
        return None
    return (
        "The win holds on new seeds, but they meet the same test examples, whose luck may have made it. "
        "So it is not replicated. Confirm it on new test data, or split the data anew for each seed."
    )


@detector
def underpowered(document: Document) -> str | None:
    comparison = document.bench_report.comparison
    delta, mde80, n = comparison.delta_mean, comparison.mde80, comparison.runs("idea")
    if delta is None or document.practical_verdict in ("no effect", "no worse"):
        return None
    if lacks_blocks(comparison):
        return None
    if comparison.unpaired and (mde80 is None or comparison.stop == "futile"):
        return None
    if mde80 is None:
        return f"No result on {counted(n, 'seed')} can reach p = 0.05. Use at least 6."
    if abs(delta) >= mde80:
        return None
    runs = "these runs" if comparison.unpaired else f"{n} seeds"
    risk = "may be missed" if document.practical_verdict == "inconclusive" else "tends to be overstated"
    return (
        f"The change of {number(abs(delta), digits=3)} is below the {number(mde80, digits=3)} that "
        f"{runs} find 80% of the time, and one so small {risk}. Use more seeds."
    )
