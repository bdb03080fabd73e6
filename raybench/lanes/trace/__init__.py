"""The tracer records one whole run of the user's unchanged code as a list of tensor operations.

`tracing.trace` is the entry point, and `recording.Recording` is the result.
"""
