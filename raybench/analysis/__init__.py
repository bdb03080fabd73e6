"""From the lake's rows to comparisons, signatures, findings and verdicts."""
