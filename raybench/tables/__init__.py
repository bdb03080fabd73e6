"""Reads users' tables as people really save them, in CSV, TSV, Parquet or JSON."""

from raybench.tables.loading import load_table
from raybench.tables.table import Table, folded

__all__ = ["Table", "folded", "load_table"]
