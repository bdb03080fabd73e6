"""Runs jobs on Ray: tuning as Tune trials, and everything else on an actor pool."""
