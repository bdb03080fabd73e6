"""Implements `rb.sweep` and `raybench sweep`, from the user's arguments to the result."""
