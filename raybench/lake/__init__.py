"""The lake is a set of append-only Parquet tables, which serve as results, cache and checkpoint."""

from raybench.lake.lake import Lake

__all__ = ["Lake"]
