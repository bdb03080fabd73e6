"""Runs a sweep: it asks the protocol for runs, takes them from the lake or has them trained."""
