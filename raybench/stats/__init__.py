"""The statistics of paired scores, as pure functions of arrays that know nothing of runs or lakes."""
