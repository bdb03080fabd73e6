"""The detectors of predictions that are no evidence for the idea's mechanism."""

from raybench.analysis import coincidences
from raybench.analysis.detectors.registry import detector
from raybench.analysis.document import Document
from raybench.analysis.sentences import listing


def _with_flaw(document: Document, flaw: str) -> list[str]:
    return [repr(p.name) for p in document.bench_report.mechanism_signature.predictions if p.flaw == flaw]


@detector
def prediction_withdrawn(document: Document) -> str | None:
    if not (withdrawn := document.bench_report.mechanism_signature.withdrawn):
        return None
    names = listing([repr(prediction.name) for prediction in withdrawn])
    stands = " The signature stays refuted." if any(prediction.stands for prediction in withdrawn) else ""
    return (
        f"An earlier sweep refuted {names}, since deleted or rewritten.{stands} "
        "Keep a refuted prediction under its name, and test a corrected one on new seeds with --replicate."
    )


@detector
def signature_cannot_fail(document: Document) -> str | None:
    if not (names := _with_flaw(document, "cannot_fail")):
        return None
    return (
        f"No run could have refuted {listing(names)}: the probe measures nothing of the run, its series "
        "stands still, or it matches only itself or by errors that cancel. Predict what could go otherwise."
    )


@detector
def signature_reads_own_log(document: Document) -> str | None:
    if not (names := _with_flaw(document, "own_log")):
        return None
    return (
        f"Only the idea's own log or attributes stand behind {listing(names)}, so that takes the idea at its "
        "word. Measure the model, the optimizer or the data in the probe."
    )


@detector
def signature_repeats_metric(document: Document) -> str | None:
    equal = coincidences.repeats_final_metric(document)
    names = list(dict.fromkeys([*_with_flaw(document, "repeats_metric"), *([repr(equal)] if equal else [])]))
    if not names:
        return None
    return (
        f"The signature's {listing(names)} {'is' if len(names) == 1 else 'are'} just the final metric, which "
        "shows nothing of the mechanism. Measure a quantity that the mechanism itself predicts."
    )


@detector
def not_specific(document: Document) -> str | None:
    predictions = document.bench_report.mechanism_signature.predictions
    names = [repr(p.name) for p in predictions if p.status == p.baseline_status == "confirmed"]
    if not names:
        return None
    return (
        f"The baseline satisfies {listing(names)} too, so that is no evidence for the mechanism. "
        "Tighten the prediction, or make it an rb.Contrast."
    )
