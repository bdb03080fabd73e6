"""Append-only Parquet tables: the results, the cache and the checkpoint."""

from raybench.lake.lake import Lake

__all__ = ["Lake"]
