"""What helps to write and debug an idea: `list`, `new`, `check` and `replay`."""
