"""Provides the places in which jobs run: on Ray, or on this machine alone, always in a sandbox."""
