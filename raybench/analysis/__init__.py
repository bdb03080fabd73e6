"""Turns the protocol's decisions and the lake's runs into verdict documents.

`document` defines what a document holds, and `verdicts` builds one for each comparison. It takes its numbers
from `statistics` and `signature`, its findings from `detectors`, and its words from `sentences`.
"""
