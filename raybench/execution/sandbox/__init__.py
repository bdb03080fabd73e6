"""Isolates users' code: a fork server imports torch once, and runs each job in a child of its own arm."""
