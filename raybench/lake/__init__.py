"""Append-only Parquet tables: the results, the cache and the checkpoint."""
