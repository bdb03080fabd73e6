"""Settles which of the baseline's runs each comparison of a sweep is tested against."""

from collections import defaultdict

import polars as pl

from raybench import ids
from raybench.inputs.comparisons import Planned, PlannedComparison
from raybench.lake import Lake
from raybench.protocol.design import SHARED_BANK, TIMED_SEEDS, Bank, Design


def banks_of(planned: Planned, design: Design, lake: Lake) -> dict[int, Bank]:
    """Return the bank of each planned comparison, by its position.

    A lean bank grows with the ideas that have been judged against it. An idea keeps the size that the bank
    had at its own first verdict, so that asking again never draws a new answer.
    """
    keys = {
        index: (entry.track.id, entry.baseline.id, entry.idea.id)
        for index, entry in enumerate(planned)
        if isinstance(entry, PlannedComparison)
    }
    if design.timed:
        numbers = {index: int(ids.comparison_id(*key), 16) for index, key in keys.items()}
        return {index: Bank(first_seed=TIMED_SEEDS[n % len(TIMED_SEEDS)]) for index, n in numbers.items()}
    if not design.shares_bank:
        return dict.fromkeys(keys, SHARED_BANK)

    columns = ("track_id", "baseline_id", "idea_id")
    size = pl.col("document").str.json_path_match("$.bench_report.comparison.bank_ideas").cast(pl.Int64)
    judged = lake.scan("verdicts").filter(
        pl.col("track_id").is_in([track for track, _, _ in keys.values()]),
        protocol=design.protocol,
        imported=False,
    )
    sizes = judged.group_by(columns).agg(size.min()).drop_nulls().collect()
    earlier = {tuple(key): ideas for *key, ideas in sizes.iter_rows()}
    users = defaultdict(set)
    for *bank, idea in (*earlier, *keys.values()):
        users[tuple(bank)].add(idea)
    return {index: Bank(earlier.get(key, len(users[key[:2]]))) for index, key in keys.items()}
