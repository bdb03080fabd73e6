"""Drives a sweep."""
