"""Verdicts for people: the terminal, HTML and tables."""
