"""Finds the arms, the seeds and the scores in a user's table, whether it is wide or long."""

import decimal
import math
import re
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

from raybench.analysis.sentences import some
from raybench.errors import InputError, suggest
from raybench.tables import Table, folded

Seed = int | float | str

BASELINES = ("baseline", "base", "control", "reference")
_SEED = re.compile(
    r"((random|rng|run|train|training)[_.-]?)?seeds?([_.-]?(id|no|number|#))?|random_state|.*\.seed"
)
_PAIRINGS = re.compile(
    r"(pair|subject|fold|split|run|trial|rep|replicate|repeat|patient|id)([_.-]?(id|no|number))?"
)
_ROW_NAMES = re.compile(r"|rownames|row|index|#|n|no\.?|column_1|unnamed:_0|__index_level_0__")
_DERIVED = re.compile(r"(.*_)?(d|diff|difference|delta|gain|change)(_.*)?")
_ARMS = (
    "arm",
    "method",
    "idea",
    "variant",
    "treatment",
    "condition",
    "group",
    "algorithm",
    "model",
    "optimizer",
    "name",
)
_VALUES = ("test_metric", "value", "score", "result", "metric")
_TOTALS = re.compile(r"(mean|average|avg|median|std|stdev|sd|se|sem|sum|total|min|max)\.?:?")
_DIVERGED = ("diverged", "diverges", "divergent")


@dataclass(frozen=True)
class Columns:
    """The columns and labels that the user named. The rest are inferred."""

    seed: str | None = None
    baseline: str | None = None
    ideas: Sequence[str] = ()
    arm: str | None = None
    value: str | None = None


@dataclass
class ArmScores:
    """Each arm's score on each seed, with notes on how the table was read."""

    baseline: str
    arms: dict[str, dict[Seed, float | None]]
    """The baseline comes first. NaN is a diverged run, and None is a cell that was left empty."""
    places: dict[Seed, str]
    """The words that name each seed in a message."""
    metric: str | None = None
    """The column of scores, which only a long table has."""
    notes: list[str] = field(default_factory=list)


def read_scores(table: Table, named: Columns, *, paired: bool = True) -> ArmScores:
    """Read a table's scores, or raise `InputError` if it can be read in more than one way."""
    if named.arm or named.value or not _is_wide(table, named):
        return _long(table, named, paired)
    return _wide(table, named)


def _matching(table: Table, pattern: re.Pattern[str]) -> list[str]:
    return [column for column in table.columns if pattern.fullmatch(folded(column))]


def _baselines_among(names: Sequence[str], given: str | None) -> list[str]:
    if given is not None:
        return [name for name in names if _label(name) == _label(given)]
    exact = ([name for name in names if folded(name) == word] for word in BASELINES)
    return next(filter(None, exact), None) or [
        n for n in names if "baseline" in re.split(r"[\W_]+", folded(n))
    ]


def _is_wide(table: Table, named: Columns) -> bool:
    candidates = _baselines_among(table.columns, named.baseline)
    # raybench's own tables have a column that holds the baseline's name.
    return any(table.numeric_share(c) or not table.cells[c].count() for c in candidates) or not _arm_columns(
        table, named
    )


def _one(table: Table, what: str, flag: str, candidates: Sequence[str]) -> str:
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        columns = ", ".join(table.columns[:20])
        raise InputError(
            f"{table.name} has nothing that looks like {what}. Its columns are: {columns}.",
            f"Name it with {flag}.",
        )
    choices = [repr(candidate) for candidate in candidates[:10]]
    readings = "two readings" if len(candidates) == 2 else f"{len(candidates)} readings"
    raise InputError(
        f"{table.name} has {readings}: {what} may be {' or '.join(choices)}.", f"Say which with {flag}."
    )


def _seed_column(table: Table, named: Columns) -> str | None:
    if named.seed:
        return table.column(named.seed)
    seeds = _matching(table, _SEED)
    return table.column(_one(table, "the seed column", "--seed", seeds)) if seeds else None


def _score_columns(table: Table, taken: Sequence[str | None]) -> list[str]:
    labels = {
        *taken,
        *(c for pattern in (_SEED, _PAIRINGS, _ROW_NAMES, _DERIVED) for c in _matching(table, pattern)),
    }
    if "D" in labels and "C" in table.columns:  # arms called A, B, C, D
        labels.remove("D")
    return [column for column in table.columns if column not in labels and table.numeric_share(column)]


def _wide(table: Table, named: Columns) -> ArmScores:
    seed = _seed_column(table, named)
    if named.baseline:
        baseline = table.column(named.baseline)
    else:
        candidates = _baselines_among(table.columns, None) or _score_columns(
            table, [seed, *map(table.column, named.ideas)]
        )
        baseline = table.column(_one(table, "the baseline's column", "--baseline", candidates))
    others = _score_columns(table, [seed, baseline])
    marked = [column for column in table.columns if folded(column).startswith("idea") and column != baseline]
    ideas = list(dict.fromkeys(map(table.column, named.ideas or marked or others)))
    _check_ideas(table, baseline, ideas)
    notes = list(table.notes)
    used = {seed, baseline, *ideas, *_matching(table, _ROW_NAMES), *_matching(table, _PAIRINGS)}
    if not named.ideas and (unused := [column for column in table.columns if column not in used]):
        notes.append(f"Not compared: {some([repr(column) for column in unused])}. Name ideas with --idea.")

    rows = _data_rows(table, seed, notes)
    if seed is None:
        # Each row is a pair whatever names it, but a name keeps the order the same when rows are shuffled.
        names = [
            c for p in (_PAIRINGS, _ROW_NAMES) for c in _matching(table, p) if c not in (baseline, *ideas)
        ]
        seed = next((c for c in names if table.cells[c][rows].drop_nulls().n_unique() == len(rows)), None)
    seeds = _seeds(table, seed, rows) if seed else list(range(1, len(rows) + 1))
    _refuse_repeats(table, list(zip(seeds, [""] * len(rows), strict=True)), rows)
    arms = {
        column: dict(zip(seeds, _values(table, column, rows), strict=True)) for column in (baseline, *ideas)
    }
    places = {
        s: f"{seed} {s} ({table.place(row)})" if seed else table.place(row)
        for s, row in zip(seeds, rows, strict=True)
    }
    return ArmScores(baseline, arms, places, notes=notes)


def _arm_columns(table: Table, named: Columns) -> list[str]:
    by_name = [column for column in table.columns if folded(column) in _ARMS]
    text = [column for column in table.columns if column in by_name or not table.numeric_share(column)]
    labels = {column: [str(cell) for cell in table.cells[column].unique().drop_nulls()] for column in text}
    varied = [column for column in text if len(labels[column]) > 1]
    holding = [column for column in varied if _baselines_among(labels[column], named.baseline)]
    return holding or [c for c in by_name if c in varied and 2 * len(labels[c]) <= table.cells.height]


def _long(table: Table, named: Columns, paired: bool) -> ArmScores:
    arm = table.column(named.arm or _one(table, "the column of arms", "--arm", _arm_columns(table, named)))
    seed = _seed_column(table, named)
    candidates = _score_columns(table, [arm, seed])
    usual = [column for column in candidates if folded(column) in _VALUES]
    value = table.column(named.value or _one(table, "the column of scores", "--value", usual or candidates))
    notes = list(table.notes)
    # Arms may be called "max" or "mean", as kinds of pooling are. A summary is not on several seeds.
    sure_arms = _on_several_seeds(table, arm, seed) if seed and arm == table.columns[0] else set()
    rows = _data_rows(table, seed, notes, sure_arms)
    cells = table.cells[arm][rows].to_list()
    if unnamed := [row for row, cell in zip(rows, cells, strict=True) if cell is None]:
        raise InputError(
            f"{table.name} has no {arm} on {some([table.place(r) for r in unnamed])}.", "Fill it in."
        )
    spellings: dict[Seed, str] = {}
    for cell in sorted(set(map(str, cells))):
        spellings.setdefault(_label(cell), cell if isinstance(_label(cell), str) else str(_label(cell)))
    labels = [spellings[_label(str(cell))] for cell in cells]
    names = list(spellings.values())

    def arm_called(name: str) -> str:
        if _label(name) not in spellings:
            raise InputError(
                f"{table.name} has no {name!r} in its column {arm!r}.", suggest(name, names[:50])
            )
        return spellings[_label(name)]

    ideas = list(dict.fromkeys(map(arm_called, named.ideas)))
    rivals = _baselines_among(names, None) or [name for name in names if name not in ideas]
    baseline = arm_called(named.baseline or _one(table, f"the baseline's {arm}", "--baseline", rivals))
    ideas = ideas or [name for name in names if name != baseline]
    _check_ideas(table, baseline, ideas)
    arms: dict[str, dict[Seed, float | None]] = {name: {} for name in (baseline, *ideas)}
    rows, labels = (
        [r for r, label in zip(rows, labels, strict=True) if label in arms],
        [x for x in labels if x in arms],
    )

    seed = seed or _pairing_column(table, [arm, value], rows, labels)
    seeds = _seeds(table, seed, rows) if seed else _positions(labels)
    if paired and not named.seed and not (seed and _SEED.fullmatch(folded(seed))):
        notes.append(
            f"Paired by {repr(seed) if seed else 'position within each arm, as no column holds seeds'}."
        )
    _refuse_repeats(table, list(zip(seeds, labels, strict=True)), rows)
    for label, key, score in zip(labels, seeds, _values(table, value, rows), strict=True):
        arms[label][key] = score
    return ArmScores(baseline, arms, {key: f"{seed or 'position'} {key}" for key in seeds}, value, notes)


def _pairing_column(table: Table, taken: list[str], rows: list[int], labels: list[str]) -> str | None:
    """Find a column not called `seed` whose values come once in each arm, and in several arms."""
    pairings: dict[tuple[int, ...], str] = {}
    usual = _matching(table, _PAIRINGS)
    for column in dict.fromkeys(c for c in (*usual, *table.columns) if c not in taken):
        keys = [_label(str(cell)) for cell in table.cells[column][rows]]
        once = len(set(zip(keys, labels, strict=True))) == len(rows)
        # Repeats in a column with such a name are a mistake to report, not a reason to pair by position.
        if len(set(keys)) <= 0.75 * len(rows) and (
            once or (column in usual and len(set(keys)) > 1 and not pairings)
        ):
            first: dict[Seed, int] = {}
            pairings.setdefault(tuple(first.setdefault(key, len(first)) for key in keys), column)
    return _one(table, "the seed column", "--seed", list(pairings.values())) if pairings else None


def _positions(labels: list[str]) -> list[Seed]:
    counts: dict[str, int] = defaultdict(int)
    positions: list[Seed] = []
    for label in labels:
        counts[label] += 1
        positions.append(counts[label])
    return positions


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


def _label(cell: str) -> Seed:
    """Normalise a label, so that 7, 07, 7.0 and 7e0 are equal, and so are words in any letter case."""
    text = folded(cell)
    if re.fullmatch(r"[-+]?\d{1,40}([.,]\d{0,40})?(e[-+]?\d{1,2})?", text):
        number = decimal.Decimal(text.replace(",", "."))
        return int(number) if number == int(number) else float(number)
    return text


def _on_several_seeds(table: Table, arm: str, seed: str) -> set[str]:
    seeds: dict[str, set[str]] = defaultdict(set)
    for label, key in zip(table.cells[arm].to_list(), table.cells[seed].to_list(), strict=True):
        if key is not None:
            seeds[str(label)].add(str(key))
    return {label for label, keys in seeds.items() if len(keys) > 1}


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


def _seeds(table: Table, column: str, rows: list[int]) -> list[Seed]:
    cells = table.cells[column][rows].to_list()
    seeds = [_label("" if cell is None else str(cell)) for cell in cells]
    if blank := [
        table.place(row) for row, seed in zip(rows, seeds, strict=True) if seed in ("", "nan", "na")
    ]:
        raise InputError(f"{table.name} has no {column} on {some(blank)}.", "Fill it in, or remove the row.")
    return seeds


def _refuse_repeats(table: Table, keys: list[tuple[Seed, str]], rows: list[int]) -> None:
    places = defaultdict(list)
    for key, row in zip(keys, rows, strict=True):
        places[key].append(row)
    repeats = [
        f"seed {seed}{arm and f' of {arm!r}'} ({some([table.place(row) for row in found])})"
        for (seed, arm), found in places.items()
        if len(found) > 1
    ]
    if repeats:
        raise InputError(
            f"{table.name} repeats {some(repeats)}.",
            "Keep one score for each arm and seed: one task, one config and one epoch. "
            "Or name the seeds with --seed.",
        )


def _values(table: Table, column: str, rows: list[int]) -> list[float | None]:
    numbers = table.numbers(column)
    values: list[Any] = numbers.values.to_list()
    unreadable = set(numbers.unreadable.arg_true()).intersection(rows)
    for row in [row for row in unreadable if str(table.cells[column][row]).lower() in _DIVERGED]:
        values[row] = math.nan
        unreadable.remove(row)
    if unreadable:
        raise InputError(
            f"{table.name} has no number in column {column!r} for "
            f"{table.name_cells(column, sorted(unreadable))}.",
            "Write a number there, or nan for a run that diverged.",
        )
    return [values[row] for row in rows]
