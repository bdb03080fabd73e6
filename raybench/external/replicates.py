"""Decides what a replicate is in a table of results, and so which scores make a pair.

A test needs replicates that are independent. Seeds are, and so are data sets or the configs of a grid, though
they answer another question. The steps of a run, the trials of a search and repeats of one data set are not.
"""

import math
import re
import shlex
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

import polars as pl

from raybench.analysis.sentences import listing, some
from raybench.errors import InputError
from raybench.external.headings import column_called, kind_of, may_be_setting, of_kind, only_one
from raybench.external.runs import Label, ScoredRun, labels, places
from raybench.tables import Table, folded

TRENDING, FEWEST_IN_A_TREND = 0.9, 10
"""Independent scores almost never follow the order of so many rows with such a rank correlation."""


@dataclass
class Replicates:
    """Each arm's score on each replicate."""

    arms: dict[str, dict[Label, float | None]]
    """The baseline comes first. NaN is a diverged run, and None is a run with no score."""
    places: dict[Label, str]
    """The words that name each replicate in a message."""
    noun: str = "seed"
    notes: list[str] = field(default_factory=list)


@dataclass
class Runs:
    """The runs of a table, with the columns that may say how they were made."""

    table: Table
    runs: list[ScoredRun]
    arms: list[str]
    others: list[str]
    """The columns that hold neither the arms nor the scores."""
    wide: bool
    _labels: dict[str, list[Label]] = field(default_factory=dict)

    def labels(self, column: str) -> list[Label]:
        if column not in self._labels:
            self._labels[column] = labels(self.table, column, [run.row for run in self.runs])
        return self._labels[column]

    def by_arm(self, *columns: str) -> list[list[tuple[Label, ...]]]:
        """Return what each arm's runs have in these columns."""
        found: dict[str, list[tuple[Label, ...]]] = {arm: [] for arm in self.arms}
        for run, *key in zip(self.runs, *map(self.labels, columns), strict=True):
            found[run.arm].append(tuple(key))
        return list(found.values())

    def varies(self, column: str) -> bool:
        """Return whether a column differs between two runs of one arm."""
        return any(len(set(keys) - {("",)}) > 1 for keys in self.by_arm(column))

    def identifies(self, *columns: str) -> bool:
        """Return whether no two runs of one arm agree in these columns."""
        return all(len(set(keys)) == len(keys) for keys in self.by_arm(*columns))

    def is_shared(self, *columns: str) -> bool:
        """Return whether the arms have mostly the same values in these columns."""
        keys = [set(keys) for keys in self.by_arm(*columns)]
        return len(set().union(*keys)) <= 0.75 * sum(map(len, keys))

    def varied(self, *kinds: str) -> list[str]:
        return [c for kind in kinds for c in self.others if kind_of(c) == kind and self.varies(c)]

    def settings(self) -> list[str]:
        """Return the columns that look like settings, and that differ between runs of one arm."""
        unknown = [c for c in self.others if kind_of(c) is None and self.varies(c)]
        # A setting of a grid takes a few values, the same in each arm. A second metric does not.
        crossed = [c for c in unknown if may_be_setting(c) or (not self.wide and self._is_crossed(c))]
        return [*self.varied("setting"), *crossed]

    def _is_crossed(self, column: str) -> bool:
        first, *rest = map(set, self.by_arm(column))
        few = len(first) <= len(self.runs) / len(self.arms) * 0.75
        return few and all(keys == first for keys in rest)


def seed_column(table: Table, named: str | None) -> str | None:
    """Return the column that the user named for the replicates, or else the one that is called `seed`."""
    if named:
        return None if folded(named) == "row" and not table.find(named) else column_called(table, named)
    seeds = of_kind(table, "seed")
    if len(seeds) > 1:  # A tracker often logs one seed under several names, or a fixed one for the data.
        contents = {tuple(labels(table, c, range(table.cells.height))): c for c in reversed(seeds)}
        seeds = [column for cells, column in contents.items() if len(set(cells) - {""}) > 1] or seeds
    return table.column(only_one(table, "the seed column", "--seed", seeds)) if seeds else None


def find_replicates(runs: Runs, seed: str | None, *, named: bool, average: bool, paired: bool) -> Replicates:
    """Gather each arm's scores by replicate, or raise an `InputError` with the flag that would settle it.

    Args:
        runs: The runs of the arms that are compared.
        seed: The column of replicates, if it is known.
        named: Whether the user chose the replicates, in which case they are not doubted.
        average: Whether the runs of an arm that share a replicate are averaged.
        paired: Whether the test is on pairs.
    """
    if average and not (named and seed):
        raise InputError("--average needs to know what a replicate is.", "Name its column with --seed.")
    if not named:
        # A search often runs all its configs on one seed.
        seed = None if seed and not runs.varies(seed) and runs.settings() else seed
        _refuse_steps(runs, seed)
        _refuse_data_sets(runs, seed)
    columns = [seed] if seed else [] if named else _pairing_columns(runs)
    keys = _keys(runs, columns)
    kinds = {kind_of(column) for column in columns}
    configs = len(columns) > 1 or bool(columns and columns[0] in runs.settings())
    found = Replicates(
        {arm: {} for arm in runs.arms},
        {},
        "config" if configs else "data set" if "data set" in kinds else "seed",
    )
    title = columns[0] if len(columns) == 1 else "config" if columns else "position"
    for run, key in zip(runs.runs, keys, strict=True):
        if key not in found.places:
            line = runs.table.place(run.row)
            found.places[key] = (
                f"{title} {key}" if not runs.wide else f"{title} {key} ({line})" if columns else line
            )
        found.arms[run.arm][key] = run.score
    if average:
        found.notes.append(_average(runs, keys, columns[0], found))
    elif sum(map(len, found.arms.values())) < len(keys):
        _refuse_repeats(runs, keys, columns)
    if not (named or configs) and kinds <= {"row name", None}:
        found.notes += _trend(runs)
    if not named and kinds == {"pairing"}:
        found.notes += _families(keys, columns[0])
    if configs and not paired:
        raise InputError(
            f"The rows of {runs.table.name} are configs ({listing(columns)}), and not repeats of one run.",
            "Leave out --protocol lean, so that they are paired.",
        )
    if configs:
        found.notes.append(
            f"Paired by {listing([repr(column) for column in columns])}. These are configs, not seeds: the "
            "verdict is on the whole grid. To compare each arm's best config, run those on several seeds."
        )
    elif paired and not named and not runs.wide and "seed" not in kinds:
        by = repr(columns[0]) if columns else "position within each arm, as no column holds seeds"
        found.notes.append(f"Paired by {by}.")
    elif not average and (settings := runs.varied("setting")):
        found.notes.append(
            f"An arm's runs differ in {some([repr(c) for c in settings])}, and not only in their seed."
        )
    return found


def _flag(flag: str, column: str, value: Label | None = None) -> str:
    return f"{flag} {shlex.quote(column if value is None else f'{column}={value}')}"


def _last(runs: Runs, column: str) -> Label:
    return max(
        (key for key in runs.labels(column) if not isinstance(key, str)), default=runs.labels(column)[-1]
    )


def _refuse_steps(runs: Runs, seed: str | None) -> None:
    """Refuse rows that are a run's steps. The epoch at which each of several runs ended is harmless."""
    if seed and runs.varies(seed):
        return
    for column in runs.varied("step"):
        if all(map(_counts_up, runs.by_arm(column))):
            raise InputError(
                f"The rows of {runs.table.name} are the steps of a run ({column!r}), and not seeds: "
                "each follows from the one before, so together they are one result.",
                "Give the final scores of several seeds. From their whole curves, with a `seed` column, "
                f"{_flag('--where', column, _last(runs, column))} takes the last step. "
                f"If each row is a run of its own, give {_flag('--seed', column)}.",
            )


def _counts_up(keys: list[tuple[Label, ...]]) -> bool:
    """Return whether an arm's steps are evenly spaced, or mostly rise or fall from row to row."""
    steps = [step for (step,) in keys if not isinstance(step, str)]
    counts = Counter(steps)
    gaps = Counter(b - a for a, b in pairwise(sorted(counts)))
    if len(counts) > 2 and len(set(counts.values())) == 1 and max(gaps.values()) >= 0.8 * gaps.total():
        return True
    moves = Counter(b > a for a, b in pairwise(steps) if a != b)
    return len(counts) > 3 and max(moves.values()) >= 0.8 * (len(steps) - 1)


def _refuse_data_sets(runs: Runs, seed: str | None) -> None:
    columns = runs.varied("data set")
    if runs.wide and not seed and not any(map(runs.identifies, runs.varied("pairing"))):
        # With nothing else to name the rows, any label that groups them may be a data set.
        unknown = (c for c in runs.others if kind_of(c) is None and not runs.table.numeric_share(c))
        columns += [c for c in unknown if runs.varies(c) and min(Counter(runs.by_arm(c)[0]).values()) > 1]
    for column in columns:
        if not runs.identifies(column):
            first = runs.labels(column)[0]
            fixed = (
                f", and {_flag('--seed', seed)} --average one on just these"
                if seed and not runs.identifies(seed)
                else ""
            )
            raise InputError(
                f"{runs.table.name} has several runs for each of {len(set(runs.labels(column)))} values of "
                f"{column!r}. Runs on one data set are alike, so they are not so many seeds.",
                f"{_flag('--where', column, first)} judges one. {_flag('--seed', column)} --average gives a "
                f"verdict on data sets like these{fixed}."
                + ("" if seed else " If the rows are independent, give --seed row."),
            )


def _pairing_columns(runs: Runs) -> list[str]:
    """Find what pairs the runs of a table that has no seeds: an id, the settings of a grid, or nothing."""
    settings = runs.settings()
    usual = runs.varied("pairing", "data set")
    if runs.wide:
        # Each row is a pair whatever names it, but a name keeps the order the same when rows are shuffled.
        names = [c for c in usual if runs.identifies(c) and "" not in runs.labels(c)]
        return (
            names[:1]
            or settings
            or [c for c in runs.varied("row name") if runs.identifies(c) and "" not in runs.labels(c)][:1]
        )
    pairings: dict[tuple[int, ...], str] = {}
    for column in (
        *usual,
        *(c for c in runs.others if kind_of(c) in (None, "row name") and c not in settings),
    ):
        # Repeats in a column with such a name are a mistake to report, not a reason to pair by position.
        if runs.is_shared(column) and (runs.identifies(column) or (column in usual and not pairings)):
            first: dict[Label, int] = {}
            pairings.setdefault(
                tuple(first.setdefault(key, len(first)) for key in runs.labels(column)), column
            )
    if pairings:
        return [only_one(runs.table, "the seed column", "--seed", list(pairings.values()))]
    if settings and not runs.is_shared(*settings):
        raise InputError(
            f"The rows of {runs.table.name} are the trials of a search, and not seeds: they differ in "
            f"{some([repr(column) for column in settings])}, and the arms did not try the same values.",
            "Run each arm's best config on several seeds, and compare those. "
            "If the rows are independent repeats, give --seed row.",
        )
    return settings


def _keys(runs: Runs, columns: list[str]) -> list[Label]:
    if len(columns) > 1:
        cells = zip(*map(runs.labels, columns), strict=True)
        return [", ".join(f"{c}={cell}" for c, cell in zip(columns, key, strict=True)) for key in cells]
    if columns:
        keys = runs.labels(columns[0])
        if blank := [run.row for run, key in zip(runs.runs, keys, strict=True) if key == ""]:
            raise InputError(
                f"{runs.table.name} has no {columns[0]} on {places(runs.table, blank)}.",
                "Fill it in, or remove the row.",
                line=runs.table.line(blank[0]),
            )
        return keys
    counts: Counter[str] = Counter()
    positions: list[Label] = []
    for run in runs.runs:
        counts[run.arm] += 1
        positions.append(counts[run.arm])
    return positions


def _refuse_repeats(runs: Runs, keys: list[Label], columns: list[str]) -> None:
    rows = defaultdict(list)
    for run, key in zip(runs.runs, keys, strict=True):
        if not runs.wide or run.arm == runs.arms[0]:
            rows[key, "" if runs.wide else f" of {run.arm!r}"].append(run.row)
    noun = "config" if set(columns) <= set(runs.settings()) else "seed"
    repeats = [
        f"{noun} {key}{arm} ({places(runs.table, at)})" for (key, arm), at in rows.items() if len(at) > 1
    ]
    cause = f"{runs.table.name} repeats {some(repeats, 3)}."
    factors = dict.fromkeys(
        [*runs.varied("step", "data set", "seed"), *runs.settings(), *runs.varied("pairing")]
    )
    apart = [
        c
        for c in factors
        if c not in columns and len(set(runs.by_arm(*columns, c)[0])) > len(set(runs.by_arm(*columns)[0]))
    ]
    if not apart:
        raise InputError(cause, "Keep one score for each arm and seed. Or name the seeds with --seed.")
    steps = kind_of(apart[0]) == "step"
    value = _last(runs, apart[0]) if steps else runs.labels(apart[0])[0]
    mean = (
        ""
        if steps or len(columns) > 1
        else f", or take their mean with {_flag('--seed', columns[0])} --average"
    )
    raise InputError(
        f"{cause} They differ in {some([repr(column) for column in apart])}.",
        f"Keep one of each, as with {_flag('--where', apart[0], value)}{mean}.",
    )


def _average(runs: Runs, keys: list[Label], seed: str, found: Replicates) -> str:
    """Replace each score with the mean of its replicate. One that lacks a run of another arm's has none."""
    factors = [
        c for c in (*runs.varied("data set", "step"), *runs.settings()) if c != seed and runs.is_shared(c)
    ]
    scores: dict[tuple[str, Label], list[float | None]] = defaultdict(list)
    parts: dict[tuple[str, Label], Counter[tuple[Label, ...]]] = defaultdict(Counter)
    for position, (run, key) in enumerate(zip(runs.runs, keys, strict=True)):
        scores[run.arm, key].append(run.score)
        parts[run.arm, key][tuple(runs.labels(column)[position] for column in factors)] += 1
    whole: dict[Label, Counter[tuple[Label, ...]]] = defaultdict(Counter)
    for (_, key), counts in parts.items():
        whole[key] |= counts
    for (arm, key), values in scores.items():
        known = [value for value in values if value is not None]
        complete = parts[arm, key] == whole[key] and len(known) == len(values)
        found.arms[arm][key] = (
            fmean(known) if complete and math.isfinite(sum(known)) else math.nan if complete else None
        )
    return f"Each score is the mean of the runs that share a value of {seed!r}."


def _families(keys: list[Label], column: str) -> list[str]:
    """Return a note if names such as `cifar-0` and `mnist-0` show repeats within several groups."""
    names = {re.sub(r"[\W_]*\d+$", "", str(key)) for key in keys}
    if not 1 < len(names) <= len(set(keys)) / 2:
        return []
    return [
        f"The names in {column!r} fall into {len(names)} groups: {some(sorted(names))}. "
        "If those are data sets, the verdict is on just these, and not on others like them."
    ]


def _trend(runs: Runs) -> list[str]:
    """Refuse rows that nothing names, if the scores follow their order. Return a note if they are few."""
    frame = pl.DataFrame(runs.runs, {"row": pl.Int64, "arm": pl.String, "score": pl.Float64}, orient="row")
    trends = (
        frame.filter(pl.col("score").is_finite())
        .group_by("arm")
        .agg(pl.len(), trend=pl.corr("row", "score", method="spearman").abs().fill_nan(0))
    )
    if trends.is_empty() or not ((trends["trend"] >= TRENDING) & (trends["len"] > 5)).all():
        return []
    cause = "follow the order of the rows, as the steps of a run or sorted scores do"
    if (trends["len"] < FEWEST_IN_A_TREND).any():
        return [f"Paired by position, though the scores {cause}. If they are either, this verdict is void."]
    raise InputError(
        f"The scores in {runs.table.name} {cause}, and no column holds seeds.",
        "If each row is a run of its own, name their column with --seed, or give --seed row.",
    )
