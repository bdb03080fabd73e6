"""From paired scores to verdicts, for sweeps and for results made elsewhere."""
