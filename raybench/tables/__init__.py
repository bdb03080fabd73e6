"""Reads users' tables as people really save them, as text, JSON, spreadsheets or columnar files."""

from raybench.tables.loading import load_table
from raybench.tables.table import Table, folded

__all__ = ["Table", "folded", "load_table"]
