"""Judges results that were made elsewhere: `compare` takes a table, and `audit` and `import` take reports."""
