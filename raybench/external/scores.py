"""Finds the arms and the scores in a user's table, whether it is wide or long."""

import math
import re
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from raybench.analysis.sentences import some
from raybench.errors import InputError, suggest
from raybench.external.headings import bare, column_called, kind_of, may_be_setting, of_kind, only_one
from raybench.external.replicates import Replicates, Runs, find_replicates, seed_column
from raybench.external.runs import Label, ScoredRun, label, labels, places, short_runs, unfinished
from raybench.tables import Table, folded

BASELINES = ("baseline", "base", "control", "reference")
_ARMS = re.compile(r"arm|method|idea|variant|treatment|condition|group|algorithm|model|optimizer|name")
_VALUES = ("test_metric", "value", "score", "result", "metric")
_TOTALS = re.compile(r"(mean|average|avg|median|std|stdev|sd|se|sem|sum|total|min|max)\.?:?")
_DIVERGED = ("diverged", "diverges", "divergent")


@dataclass(frozen=True)
class TableHints:
    """What the user said about the table. The rest is inferred."""

    seed: str | None = None
    baseline: str | None = None
    ideas: Sequence[str] = ()
    arm: str | None = None
    value: str | None = None
    average: bool = False
    paired: bool = True
    refuses_gaps: bool = True


@dataclass
class ArmScores:
    """Each arm's score on each replicate, with notes on how the table was read."""

    replicates: Replicates
    metric: str | None
    """The column of scores, which only a long table has."""
    notes: list[str]
    unfinished: dict[str, list[str]]
    """For each arm, what is known of its runs that did not finish."""

    @property
    def baseline(self) -> str:
        return next(iter(self.replicates.arms))


def read_scores(table: Table, named: TableHints) -> ArmScores:
    """Read a table's scores, or raise `InputError` if it can be read in more than one way."""
    seed, notes = seed_column(table, named.seed), list(table.notes)
    if named.arm or named.value or not _is_wide(table, named):
        runs, metric, stopped = _long(table, named, seed, notes)
    else:
        (runs, stopped), metric = _wide(table, named, seed, notes), None
    found = find_replicates(runs, seed, named=bool(named.seed), average=named.average, paired=named.paired)
    reasons: dict[str, list[str]] = defaultdict(list)
    for run in runs.runs:
        reasons[run.arm] += [stopped[run.row]] if run.row in stopped else []
    return ArmScores(found, metric, [*notes, *found.notes], reasons)


def _baselines_among(names: Sequence[str], given: str | None) -> list[str]:
    if given is not None:
        return [name for name in names if label(name) == label(given)]
    exact = ([name for name in names if folded(name) == word] for word in BASELINES)
    return next(filter(None, exact), None) or [
        n for n in names if "baseline" in re.split(r"[\W_]+", folded(n)) and kind_of(n) != "derived"
    ]


def _is_wide(table: Table, named: TableHints) -> bool:
    candidates = _baselines_among(table.columns, named.baseline)
    # raybench's own tables have a column that holds the baseline's name.
    if any(table.numeric_share(column) or not table.cells[column].count() for column in candidates):
        return True
    return not _arm_columns(table, named) and not any(
        kind_of(c) == "status" or bare(c) != folded(c) for c in table.columns
    )


def _score_columns(table: Table, taken: Sequence[str | None]) -> list[str]:
    lettered = "C" in table.columns  # Of arms called A, B, C and D, the last is no difference.
    scores = (c for c in table.columns if kind_of(c) is None or (lettered and c == "D"))
    return [column for column in scores if column not in taken and table.numeric_share(column)]


def _wide(table: Table, named: TableHints, seed: str | None, notes: list[str]) -> tuple[Runs, dict[int, str]]:
    ideas = [column_called(table, name) for name in named.ideas]
    candidates = _baselines_among(table.columns, None) or _score_columns(table, [seed, *ideas])
    rows = _data_rows(table, seed, notes)
    try:
        baseline = column_called(
            table, named.baseline or only_one(table, "the baseline's column", "--baseline", candidates)
        )
    except InputError:
        # That the rows are steps or trials is the greater fault, and naming a baseline would not mend it.
        unnamed = Runs(table, [ScoredRun(row, "", None) for row in rows], [""], table.columns, wide=True)
        find_replicates(unnamed, seed, named=bool(named.seed), average=named.average, paired=True)
        raise
    others = _score_columns(table, [seed, baseline])
    marked = [
        c for c in table.columns if folded(c).startswith("idea") and c != baseline and kind_of(c) is None
    ]
    likely = [] if ideas or marked else [c for c in others if not _is_setting(table, c, baseline, rows)]
    ideas = list(dict.fromkeys(map(table.column, ideas or marked or likely or others)))
    _check_ideas(table, baseline, ideas)
    arms, compared, rivals = [baseline, *ideas], {baseline, *ideas}, set(others)
    rest = [column for column in table.columns if column not in compared]
    unused = [
        c for c in rest if c != seed and kind_of(c) not in ("row name", "pairing", "status", "data set")
    ]
    if unused and not named.ideas:
        notes.append(f"Not compared: {some([repr(column) for column in unused])}. Name ideas with --idea.")
    stopped = unfinished(table, rows, [""] * len(rows))
    runs = [
        ScoredRun(row, arm, score)
        for arm in arms
        for row, score in zip(rows, _values(table, arm, rows, stopped), strict=True)
    ]
    _check_units(table, arms, runs, notes)
    # The scores of ideas that were not asked for are no settings, whatever they are called.
    rest = [
        c for c in rest if c not in rivals or (may_be_setting(c) and _is_setting(table, c, baseline, rows))
    ]
    return Runs(table, runs, arms, rest, wide=True), stopped


def _is_setting(table: Table, column: str, baseline: str, rows: list[int]) -> bool:
    """Return whether a wide table's column is constant, or holds a few round values unlike the baseline's."""
    own, scores = (
        table.numbers(name).values[rows].drop_nulls().drop_nans().unique() for name in (column, baseline)
    )
    if len(rows) < 2 or scores.is_empty() or own.is_empty():
        return False
    if len(own) == 1:
        return table.numbers(column).values[rows].is_finite().fill_null(False).all()
    apart = (own < scores.min()).all() or (own > scores.max()).all()
    round_values = [(values == values.round_sig_figs(2)).all() for values in (own, scores)]
    return apart and round_values == [True, False] and (may_be_setting(column) or len(own) <= len(rows) / 2)


def _arm_columns(table: Table, named: TableHints) -> list[str]:
    by_name = [column for column in table.columns if _ARMS.fullmatch(bare(column))]
    text = [
        column
        for column in table.columns
        if column in by_name
        or (named.baseline and kind_of(column) == "setting")
        or not table.numeric_share(column)
        if not table.cells[column].dtype.is_nested()
    ]
    found = {column: [str(cell) for cell in table.cells[column].unique().drop_nulls()] for column in text}
    varied = [column for column in text if len(found[column]) > 1]
    holding = [column for column in varied if _baselines_among(found[column], named.baseline)]
    return holding or [c for c in by_name if c in varied and 2 * len(found[c]) <= table.cells.height]


def _long(
    table: Table, named: TableHints, seed: str | None, notes: list[str]
) -> tuple[Runs, str, dict[int, str]]:
    arm = column_called(
        table, named.arm or only_one(table, "the column of arms", "--arm", _arm_columns(table, named))
    )
    candidates = _score_columns(table, [arm, seed])
    usual = [column for column in candidates if bare(column) in _VALUES]
    value = column_called(
        table,
        named.value or only_one(table, "the column of scores", "--value", usual or candidates),
    )
    # Arms may be called "max" or "mean", as kinds of pooling are. A summary is not on several seeds.
    sure_arms = _on_several_seeds(table, arm, seed) if seed and arm == table.columns[0] else set()
    rows = _data_rows(table, seed, notes, sure_arms)
    cells = table.cells[arm].to_list()
    stopped = unfinished(table, rows, [cells[row] for row in rows])
    rows = _placed_rows(table, named, rows, [arm, *filter(None, [seed])], value, stopped, notes)
    spellings: dict[Label, str] = {}
    for cell in sorted({str(cells[row]) for row in rows}):
        spellings.setdefault(label(cell), cell if isinstance(label(cell), str) else str(label(cell)))
    names = list(spellings.values())

    def arm_called(name: str) -> str:
        if label(name) not in spellings:
            raise InputError(
                f"{table.name} has no {name!r} in its column {arm!r}.", suggest(name, names[:50])
            )
        return spellings[label(name)]

    ideas = list(dict.fromkeys(map(arm_called, named.ideas)))
    rivals = _baselines_among(names, None) or [name for name in names if name not in ideas]
    baseline = arm_called(named.baseline or only_one(table, f"the baseline's {arm}", "--baseline", rivals))
    ideas = ideas or [name for name in names if name != baseline]
    _check_ideas(table, baseline, ideas)
    compared = {baseline, *ideas}
    arm_of = {row: name for row in rows if (name := spellings[label(str(cells[row]))]) in compared}
    scores = _values(table, value, list(arm_of), stopped)
    runs = [ScoredRun(row, name, score) for (row, name), score in zip(arm_of.items(), scores, strict=True)]
    _check_units(table, [value], runs, notes)
    for column in [c for c in of_kind(table, "step") if c not in (arm, value, seed)][:1]:
        short = short_runs(table, column, list(arm_of), list(arm_of.values()))
        if counted := [words for row, words in short.items() if row not in stopped]:
            notes.append(f"Counted as finished, though {some(counted)}. If it failed, empty its score.")
    rest = [
        column
        for column in table.columns
        if column not in (arm, value) and not table.cells[column].dtype.is_nested()
    ]
    found = Runs(table, runs, [baseline, *ideas], rest, wide=False)
    return _without_retried(found, seed, stopped, notes), value, stopped


def _placed_rows(
    table: Table,
    named: TableHints,
    rows: list[int],
    keys: list[str],
    value: str,
    stopped: dict[int, str],
    notes: list[str],
) -> list[int]:
    """Leave out the runs that logged no arm or no seed, if they also have no score that counts."""
    scores, cells = table.cells[value].to_list(), table.cells[keys[0]].to_list()
    unplaced = {row for row in rows if cells[row] is None}
    for column in keys[1:]:
        unplaced |= {
            row
            for row, key in zip(rows, labels(table, column, rows), strict=True)
            if key == "" and row in stopped
        }
    if scored := sorted(row for row in unplaced if scores[row] is not None and row not in stopped):
        raise InputError(
            f"{table.name} has no {keys[0]} on {places(table, scored)}.",
            "Fill it in, or choose the runs with --where.",
            line=table.line(scored[0]),
        )
    failed = some([stopped[row] for row in sorted(unplaced) if row in stopped])
    if failed and named.refuses_gaps:
        raise InputError(
            f"In {table.name}, {failed}, and its {' or '.join(keys)} is not given.",
            "Fill that in, or give --missing drop to leave it out.",
        )
    notes += [f"Left out, with no {' or '.join(keys)}: {failed}."] if failed else []
    if empty := sorted(unplaced - stopped.keys()):
        notes.append(f"Left out {places(table, empty)}, with no {keys[0]} and no score.")
    return [row for row in rows if row not in unplaced]


def _without_retried(runs: Runs, seed: str | None, stopped: dict[int, str], notes: list[str]) -> Runs:
    """Leave out each unfinished run that was run again to its end, with the same seed and settings."""
    if not (seed and stopped):
        return runs
    columns = [seed, *runs.varied("data set"), *runs.settings()]
    keys = list(zip((run.arm for run in runs.runs), *map(runs.labels, columns), strict=True))
    finished = {key for run, key in zip(runs.runs, keys, strict=True) if run.row not in stopped}
    retried = {
        run.row for run, key in zip(runs.runs, keys, strict=True) if run.row in stopped and key in finished
    }
    if not retried:
        return runs
    notes.append(
        f"Left out, since each was run again to its end: {some([stopped[row] for row in sorted(retried)])}."
    )
    return Runs(
        runs.table, [run for run in runs.runs if run.row not in retried], runs.arms, runs.others, runs.wide
    )


def _check_ideas(table: Table, baseline: str, ideas: list[str]) -> None:
    if not ideas:
        raise InputError(
            f"{table.name} has scores for {baseline!r}, but for no idea.",
            "Add them, or name them with --idea.",
        )
    if baseline in ideas:
        raise InputError(
            f"{baseline!r} is named as both the baseline and an idea.", "Name two different arms."
        )


def _check_units(table: Table, columns: list[str], runs: list[ScoredRun], notes: list[str]) -> None:
    """Refuse scores that are in different units. `93%` beside 0.91 is one unit, and beside 91 it is two."""
    symbols = {column: table.numbers(column).symbols.to_list() for column in columns}
    largest: dict[str | None, tuple[float, str, int]] = {}
    sizes = defaultdict(list)
    for row, arm, score in runs:
        if score and math.isfinite(score):
            column = arm if len(columns) > 1 else columns[0]
            symbol = symbols[column][row]
            largest[symbol] = max(largest.get(symbol, (0.0, column, row)), (abs(score), column, row))
            sizes[arm].append(abs(score))
    bare_size, percent = (largest.get(symbol, (0.0,))[0] for symbol in (None, "%"))
    if len(largest.keys() - {None}) > 1 or (percent and bare_size > min(10 * percent, max(1, 2 * percent))):
        examples = [f"{table.name_cells(column, [row])} in {column!r}" for _, column, row in largest.values()]
        raise InputError(
            f"{table.name} has scores in different units: {some(examples)}.",
            "Write them all with the same sign, or all with none.",
        )
    fractions = [arm for arm, values in sizes.items() if max(values) <= 1]
    for arm, values in sizes.items() if fractions else ():
        if max(values) <= 100 and 70 < min(values) / min(sizes[fractions[0]]) < 140:
            notes.append(
                f"{arm!r} scores about 100 times what {fractions[0]!r} does. Is only one in percent?"
            )


def _on_several_seeds(table: Table, arm: str, seed: str) -> set[str]:
    seeds: dict[str, set[str]] = defaultdict(set)
    for name, key in zip(table.cells[arm].to_list(), table.cells[seed].to_list(), strict=True):
        if key is not None:
            seeds[str(name)].add(str(key))
    return {name for name, keys in seeds.items() if len(keys) > 1}


def _data_rows(table: Table, seed: str | None, notes: list[str], sure_arms: Container[str] = ()) -> list[int]:
    """Return all rows except a spreadsheet's summary rows, which their seed or first cell gives away."""
    rows = []
    seeds, firsts = (table.cells[column].to_list() for column in (seed or table.columns[0], table.columns[0]))
    for row, (key, first) in enumerate(zip(seeds, firsts, strict=True)):
        cells = [key] if str(first) in sure_arms else [key, first]
        if total := next((c for c in cells if isinstance(c, str) and _TOTALS.fullmatch(c.lower())), None):
            notes.append(f"Left out {table.place(row)}, which is a summary ({total!r}).")
        else:
            rows.append(row)
    return rows


def _values(table: Table, column: str, rows: list[int], stopped: Container[int]) -> list[float | None]:
    numbers = table.numbers(column)
    values: list[Any] = numbers.values.to_list()
    unreadable = {row for row in set(numbers.unreadable.arg_true()).intersection(rows) if row not in stopped}
    for row in [row for row in unreadable if str(table.cells[column][row]).lower() in _DIVERGED]:
        values[row] = math.nan
        unreadable.remove(row)
    if unreadable:
        raise InputError(
            f"{table.name} has no number in column {column!r} for "
            f"{table.name_cells(column, sorted(unreadable))}.",
            "Write a number there, or nan for a run that diverged.",
            line=table.line(min(unreadable)),
        )
    # A run that logged NaN and then crashed has diverged, and is not merely missing.
    return [None if row in stopped and math.isfinite(values[row] or 0) else values[row] for row in rows]
