"""Implements sweeps, the gate and the schemas, from the user's arguments to the result."""
