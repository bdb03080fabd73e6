"""How much raybench takes on. Each limit is far above real use, and is there to catch a slip at once."""

from dataclasses import dataclass

from raybench.errors import InputError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    fix: str

    def check(self, amount: int, what: str) -> None:
        if amount > self.most:
            cause = f"{what} has {amount:,} {self.unit}, and the limit is {self.most:,}."
            raise InputError(cause, self.fix, code="over_limit")


COMPARISONS = Limit(10_000, "comparisons", "Split the ideas over several sweeps.")
AXIS_VALUES = Limit(10_000, "values", "Use rb.Range, rb.LogRange or rb.IntRange, which are sampled.")
CONFIGS = Limit(10_000, "configs", "Shrink the grid, or sample it with --budget N.")
SEEDS = Limit(10_000, "seeds", "Ask for fewer.")
TUNING_SEEDS = Limit(1_000, "seeds", "Ask for fewer.")
RANKS = Limit(64, "ranks", "Give one for each GPU of a node.")
TAGS = Limit(100, "tags", "Keep those that queries group by.")
RUNGS = Limit(32, "rungs", "Space the values further apart.")
TABLE_COLUMNS = Limit(20_000, "columns", "Keep only what is needed.")
TABLE_CELLS = Limit(100_000_000, "cells", "Keep only what is needed.")
SCORE_ROWS = Limit(1_000_000, "rows", "Give one final score for each arm and seed.")
TABLE_INPUTS = Limit(100_000_000, "inputs in all its rows", "Drop columns, or write a track over a Dataset.")
CLASSES = Limit(1_000, "classes", "Check --target, or merge the rare classes.")
SOURCE_BYTES = Limit(10_000_000, "bytes", "Move the data out of the source, and list it in `files`.")
_SMALLER_TREE = (
    "Add data and outputs to .gitignore and run `git rm --cached` on them: ignored files stay readable."
)
TREE_FILES = Limit(50_000, "files", _SMALLER_TREE)
TREE_BYTES = Limit(250_000_000, "bytes", _SMALLER_TREE)
