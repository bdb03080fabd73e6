"""Users' tables, as people really save them: CSV, TSV, Parquet and JSON.

`load_table` gives a `Table`, which reads only the columns asked for and can say on which line a cell is.
"""

from raybench.tables.loading import load_table
from raybench.tables.table import Table, folded

__all__ = ["Table", "folded", "load_table"]
