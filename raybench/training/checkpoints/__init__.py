"""Saves a run of the reference loop between two steps, and resumes it exactly in another process.

A resumed run is first started as usual, which rebuilds its model, optimizers, hooks and closures. A
checkpoint holds what has changed since that start, and is written back into the same objects.
"""
