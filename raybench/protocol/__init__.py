"""The protocol decides which runs to train next, and turns their scores into verdicts.

Its steps are generators that yield the runs they need and are sent the scores, so it does no I/O and imports
neither torch nor Ray. Start at `campaign`, which takes each comparison through `tuning` and `looks`.
"""
