"""Registers the detectors, and runs them on a document."""

from collections.abc import Callable

from raybench.analysis.document import BaselineReport, Document, Finding, IdeaReport
from raybench.analysis.findings import CODES, finding

Detector = Callable[[Document], str | Finding | None]
_DETECTORS: dict[str, Detector] = {}


def detect_findings(document: Document) -> list[Finding]:
    """Run every detector on a judged document, and return the findings that they raise."""
    results = ((code, _DETECTORS[code](document)) for code in sorted(_DETECTORS, key=list(CODES).index))
    return [finding(code, found) if isinstance(found, str) else found for code, found in results if found]


def detector(function: Detector) -> Detector:
    """Register a function as the detector of the finding whose code is its name."""
    _DETECTORS[function.__name__] = function
    return function


def both_arms(document: Document) -> tuple[BaselineReport, IdeaReport]:
    """Return the baseline's arm and the idea's."""
    return document.bench_report.baseline, document.bench_report.idea
