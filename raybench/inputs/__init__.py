"""Turns the user's options, study files, classes and tables into planned comparisons."""
