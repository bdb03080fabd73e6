"""The detectors of findings, which a sweep, `audit` and `compare` all run on their documents.

A detector is named after its finding's code. It returns None if there is nothing to report, a message for a
finding of the usual severity, or a `Finding` of another severity. `docs/findings.md` describes each.
"""

from raybench.analysis.detectors import fairness, lean, mechanism, reliability, tuning
from raybench.analysis.detectors.registry import detect_findings

__all__ = ["detect_findings", "fairness", "lean", "mechanism", "reliability", "tuning"]
