"""Tells what a column of results holds from its name, as people and experiment trackers write it."""

import re
from functools import lru_cache
from typing import Literal

from raybench.errors import InputError
from raybench.tables import Table, folded

Kind = Literal[
    "seed", "step", "data set", "pairing", "row name", "status", "bookkeeping", "derived", "setting"
]

_SETTING_PREFIX = r"params[._]|config[./]|hparams[./]"
_PREFIX = re.compile(rf"^({_SETTING_PREFIX}|metrics[./]|summary\.|user_attrs_|tags\.)")
_ID = r"([_.-]?(id|no|number|name|#))?"
_PATTERNS: dict[Kind, str] = {
    "seed": rf"((random|rng|run|train|training)[_.-]?)?seeds?{_ID}|random_state|.*[./]seed",
    "step": (
        r"(.*/)?_?((global|train|training|env|total)[_.-]?)?"
        r"((epoch|step|timestep|iter|iteration|round|checkpoint|episode|update)s?|tokens|\w+_seen)"
    ),
    "data set": rf"(.*[./])?(data_?set|data|task|env|environment|benchmark|game|track|corpus){_ID}",
    "pairing": rf"(pair|subject|fold|split|run|trial|rep|replicate|repeat|repetition|patient|id){_ID}",
    "row name": r"|rownames|row|index|#|n|no\.?|number|column_1|unnamed:_0|__index_level_0__",
    "status": r"(run_)?(state|status)",
    "bookkeeping": (
        r"notes|user|tags|created|updated|sweep|description|host(name)?|node_ip|pid|logdir|done|date|duration|"
        r"_?(runtime|timestamp)|(start|end)_time|datetime_(start|complete)|source_(type|name)|experiment_\w+|"
        r"artifact_uri|checkpoint_dir_name|should_checkpoint|time_(this_iter|total)_s|\w+_since_restore|"
        r"(system_attrs_|mlflow\.|_wandb).*|.*__(min|max)"
    ),
    "derived": r"(.*_)?(d|diff|difference|delta|gain|change|std|stdev|sd|se|sem|stderr)(_.*)?",
    "setting": r"lr|learning_?rate|(n|num|max)_(epochs|steps|iters|layers)|batch_?size|bs|config|params",
}
_SETTING_OR_IDEA = re.compile(
    r"wd|weight_decay|momentum|dropout|warmup\w*|beta\d?|alpha|gamma|eps|width|depth|hidden\w*|label_smoothing"
)


def bare(column: str) -> str:
    """Return a folded name without a tracker's prefix, so that `params.LR` is `lr`."""
    return _PREFIX.sub("", folded(column))


@lru_cache(maxsize=50_000)
def kind_of(column: str) -> Kind | None:
    """Return what a column's name says that it holds, or None if it may hold scores."""
    for kind, pattern in _PATTERNS.items():
        if re.fullmatch(pattern, bare(column)):
            # A setting keeps to its prefix, even if it is called `n`, `step` or `user`.
            return (
                "setting"
                if is_declared_setting(column) and kind not in ("seed", "data set", "pairing")
                else kind
            )
    return "setting" if is_declared_setting(column) else None


def is_declared_setting(column: str) -> bool:
    """Return whether a tracker has marked a column as a run's setting."""
    return bool(re.match(_SETTING_PREFIX, folded(column)))


def may_be_setting(column: str) -> bool:
    """Return whether a name is a common setting's. An idea may have it too, as `dropout` does."""
    return bool(_SETTING_OR_IDEA.fullmatch(bare(column)))


def of_kind(table: Table, *kinds: Kind) -> list[str]:
    """Return a table's columns of these kinds, in the order of the kinds."""
    return [column for kind in kinds for column in table.columns if kind_of(column) == kind]


def column_called(table: Table, name: str) -> str:
    """Return the column of this name, with or without a tracker's prefix, or raise `InputError`."""
    prefixed = [column for column in table.columns if bare(column) == folded(name)]
    if table.find(name) or not prefixed:
        return table.column(name)
    return only_one(table, repr(name), "its full name", prefixed)


def only_one(table: Table, what: str, flag: str, candidates: list[str]) -> str:
    """Return the only candidate for a part, or raise an `InputError` that names the flag which settles it."""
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
