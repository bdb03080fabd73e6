"""Presents verdicts to people: in the terminal, as an HTML page, and as tables and figures."""
