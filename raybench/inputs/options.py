"""A sweep's options, the same from the command line, a study file and Python."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from raybench import limits
from raybench.analysis.findings import known_codes
from raybench.errors import InputError, suggest
from raybench.execution.ray.executor import Settings
from raybench.jobs import Engine
from raybench.plugins.foreign_spaces import is_foreign
from raybench.plugins.space import Axis, Config, read_space
from raybench.plugins.tags import read_tags
from raybench.protocol.design import Design, Margin
from raybench.protocol.grids import natural_size
from raybench.protocol.outcome import ROLES
from raybench.protocol.plan import Grids
from raybench.protocol.rules import RULES, protocol_named
from raybench.scripts.constants import KNOB_WORDS

BRACKETS = (("(", ")"), ("{", "}"))
TABLE_OPTIONS = ("target", "task", "drop", "categorical", "group", "time", "decimal", "dates")
SCRIPT_OPTIONS = (
    *("metric", "lower_is_better", "test_metric", "metric_regex", "metric_file"),
    *("env", "file", "protect", "keep_seed", "folder"),
)
NOT_FOR_SCRIPTS = ("track", "data", "baseline", "keep_weights", "keep_trained", "ranks")


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _listed(value: Any) -> Any:
    return [_text(item) for item in (value if isinstance(value, list | tuple) else [value])]


def _assignments(value: Any) -> Any:
    return (
        [f"{name}={item}" for name, item in value.items()] if isinstance(value, Mapping) else _listed(value)
    )


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise ValueError(f"{value!r} is not a number, a string, a bool or a list")
    return value.tolist()


def _grid_flags(value: Any) -> Any:
    """A mapping from knob to values, spelt as the flags would be."""
    if not isinstance(value, Mapping):
        return _listed(value)
    flags = []
    for knob, values in value.items():
        if isinstance(values, Mapping) and knob in ROLES:
            flags += [f"{knob}.{flag}" for flag in _grid_flags(values)]
        elif isinstance(values, Axis | Mapping) or is_foreign(values):
            raise ValueError(f"list the values of {knob}: ranges and distributions belong in a `space`")
        else:
            listed = values.tolist() if hasattr(values, "tolist") else values
            listed = listed if isinstance(listed, list | tuple | range) else [listed]
            flags.append(f"{knob}={','.join(json.dumps(item, default=_plain) for item in listed)}")
    return flags


def _one_grid_flag(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    if len(value) != 1:
        raise ValueError("a ladder has one knob")
    return _grid_flags(value)[0]


Text = Annotated[str | None, BeforeValidator(_text)]
Texts = Annotated[list[str], BeforeValidator(_listed)]
Count = Annotated[int, Field(ge=1)]


class Options(BaseModel):
    """Each field is the flag of the same name. `raybench sweep --help` describes them."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    track: Texts = []
    data: Text = None
    target: str | None = None
    task: Literal["regression", "classification"] | None = None
    drop: Texts = []
    categorical: Texts = []
    group: str | None = None
    time: str | None = None
    decimal: Literal["point", "comma"] | None = None
    dates: Literal["day-first", "month-first"] | None = None
    script: str | None = None
    metric: str | None = None
    lower_is_better: bool | None = None
    test_metric: str | None = None
    metric_regex: str | None = None
    metric_file: Text = None
    env: Annotated[list[str], BeforeValidator(_assignments)] = []
    file: Texts = []
    protect: Texts = []
    keep_seed: Texts = []
    folder: Text = None
    baseline: Text = None
    against: Text = None
    grid: Annotated[list[str], BeforeValidator(_grid_flags)] = []
    budget: Count | None = None
    tune_seeds: Count | None = None
    tune_at: Annotated[list[str], BeforeValidator(_assignments)] = []
    seeds: Annotated[int, Field(ge=2)] | None = None
    protocol: Literal["default", "exact", "lean", "v1"] | None = None
    timed: bool = False
    max_runs: Count | None = None
    max_hours: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    wins_only: bool = False
    margin: str | float | None = None
    claim: Literal["better", "no-worse"] = "better"
    replicate: bool = False
    ablate: bool = False
    speedup: bool = False
    length: str | None = None
    across: Annotated[str | None, BeforeValidator(_one_grid_flag)] = None
    allow: Texts = []
    fail_unless: Literal["helps", "no-worse", "replicated"] | None = None
    tag: Annotated[list[str], BeforeValidator(_assignments)] = []
    keep_going: bool = False
    lake: Text = None
    keep_weights: bool = False
    keep_trained: bool = False
    engine: Engine | Literal["lanes"] = "auto"
    cluster: bool = False
    address: str | None = None
    workers: Count | None = None
    gpus_per_trial: float | None = None
    cpus_per_trial: Count | None = None
    ranks: Count | None = None
    timeout: float | None = None
    checkpoint_every: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    log_to: Annotated[list[Literal["tensorboard", "mlflow", "wandb"]], BeforeValidator(_listed)] = []
    dry_run: bool = False
    quiet: bool = False
    verbose: bool = False

    @classmethod
    def read(cls, given: Mapping[str, Any], source: str = "") -> "Options":
        """`source` names the file that the values came from, if any."""
        try:
            return cls(**given)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            key = str(error["loc"][0])
            name = f"`{key}` in {source}" if source else _flag(key)
            if error["type"] == "extra_forbidden":
                cause, fix = f"{name} is not an option of a sweep.", suggest(key, cls.model_fields)
            else:
                cause, fix = f"{name} is {error['input']!r}.", f"{_sentence(error['msg'])}."
            raise InputError(cause, fix, code="invalid_option") from None

    def check_values(self) -> None:
        """Refuse a value that is wrong whatever the others are."""
        limits.SEEDS.check(self.seeds or 0, "--seeds")
        limits.TUNING_SEEDS.check(self.tune_seeds or 0, "--tune-seeds")
        limits.CONFIGS.check(self.budget or 0, "--budget")
        limits.RANKS.check(self.ranks or 0, "--ranks")
        known_codes(self.allow)
        self.design()
        self.settings(keep_ray=False)
        self.grids()
        self.tags()

    def check(self) -> None:
        """Refuse options that contradict each other, too."""
        self.check_values()
        self._check_script()
        if self.data and not self.target:
            raise InputError("--data needs the column to predict.", "Name it with --target COLUMN.")
        for option in TABLE_OPTIONS:
            if getattr(self, option) and not self.data:
                raise InputError(f"{_flag(option)} describes a table, but none is given.", "Add --data FILE.")
        if self.keep_weights and self.keep_trained:
            raise InputError("--keep-weights and --keep-trained were both given.", "Keep one.")
        if self.group and self.time:
            raise InputError("--group and --time were both given.", "Split by one of them.")
        if self.baseline and self.against:
            raise InputError(
                "--baseline and --against were both given.",
                "Use --baseline to build both arms on an idea, or --against to make it a rival.",
            )
        if self.ablate and self.against and not self.script:
            raise InputError(
                "--ablate takes a stack apart down to its baseline, and a rival is not that.",
                "Drop --against, or build both arms on that idea with --baseline.",
            )
        for pair in (("ablate", "across"), ("ablate", "timed"), ("across", "timed"), ("speedup", "timed")):
            if all(getattr(self, option) for option in pair):
                raise InputError(
                    " does not work with ".join(map(_flag, pair)) + ".", "Run one sweep for each."
                )
        if self.claim == "no-worse" and self.margin is None:
            raise InputError(
                "--claim no-worse needs a margin.", "Say how much worse is tolerable: --margin 1%."
            )
        if self.fail_unless == "replicated" and not self.replicate:
            raise InputError("--fail-unless replicated cannot pass without --replicate.", "Add --replicate.")
        for option in ("wins_only", "margin", "replicate", "timed", "tune_at", "ablate", "speedup", "across"):
            if self.protocol == "v1" and getattr(self, option):
                raise InputError(f"Protocol v1 has no {_flag(option)}.", "Drop one of the two flags.")

    def _check_script(self) -> None:
        if self.script is None:
            for option in (option for option in SCRIPT_OPTIONS if getattr(self, option) not in (None, [])):
                raise InputError(
                    f"{_flag(option)} is for a script, but none is given.", "Add --script COMMAND."
                )
            return
        if not (self.metric or "").strip() or self.lower_is_better is None:
            raise InputError(
                "--script needs the name of its score, and its direction.",
                "Add --metric NAME, as the script prints it, and --lower-is-better or --higher-is-better.",
            )
        for option in (option for option in NOT_FOR_SCRIPTS if getattr(self, option)):
            raise InputError(
                f"{_flag(option)} does not apply to a script.", "Drop it. --against names the baseline."
            )
        if self.metric_regex and self.metric_file:
            raise InputError("--metric-regex and --metric-file were both given.", "Keep one.")

    def design(self) -> Design:
        margin = None if self.margin is None else Margin.parse(str(self.margin))
        protocol = protocol_named(self.protocol or ("lean" if self.script else "default"))
        has_choice = any(natural_size(space) > 1 for space in vars(self.grids()).values())
        return Design(
            protocol,
            self.seeds,
            # A script with one config has nothing to choose, and its runs are too dear to spend on that.
            self.tune_seeds or RULES[protocol].tune_seeds if has_choice or not self.script else 0,
            self.budget,
            self.wins_only,
            margin,
            self.claim,
            self.replicate,
            self.timed,
            self._tune_at(),
        )

    def _tune_at(self) -> Config:
        knobs = {}
        for setting in self.tune_at:
            knob, _, text = (part.strip() for part in setting.partition("="))
            if not knob or len(values := read_values(text)) != 1:
                raise InputError(f"--tune-at {setting} cannot be read.", "Write --tune-at steps=500.")
            knobs[knob] = values[0]
        return knobs

    def tags(self) -> dict[str, str]:
        for text in (text for text in self.tag if "=" not in text):
            raise InputError(
                f"--tag {text} cannot be read.", "Write --tag NAME=VALUE.", code="invalid_option"
            )
        pairs = (text.partition("=") for text in self.tag)
        return read_tags({name.strip(): value.strip() for name, _, value in pairs}, "--tag")

    def settings(self, *, keep_ray: bool) -> Settings:
        return Settings(
            self.cluster,
            self.address,
            self.workers,
            self.gpus_per_trial,
            self.timeout,
            keep_ray,
            self.cpus_per_trial,
            self.script is not None,
        )

    def grids(self) -> Grids:
        spaces: dict[str, dict[str, list[Any]]] = {"": {}, "baseline": {}, "idea": {}}
        for flag in self.grid:
            name, equals, values = flag.partition("=")
            role, _, knob = name.strip().rpartition(".")
            if not equals or role not in spaces:
                raise InputError(
                    f"--grid {flag} cannot be read.",
                    "Write --grid lr=0.01,0.1, with `baseline.` or `idea.` in front for one arm only.",
                )
            spaces[role].setdefault(knob, []).extend(read_values(values))
        return Grids(*(read_space(space, "--grid") for space in spaces.values()))

    def command(self, ideas: Sequence[str]) -> str:
        """A command line that repeats the sweep."""
        words = []
        for option, value in self.model_dump(
            exclude_defaults=True, exclude={"dry_run", "quiet", "verbose"}
        ).items():
            flag = "--higher-is-better" if (option, value) == ("lower_is_better", False) else _flag(option)
            for item in value if isinstance(value, list) else [value]:
                words += [flag] if isinstance(item, bool) else [flag, str(item)]
        like_flags = any(idea.startswith("-") for idea in ideas)
        return shlex.join(
            ["raybench", "sweep", *([*words, "--", *ideas] if like_flags else [*ideas, *words])]
        )


def _flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def _sentence(message: str) -> str:
    message = message.removeprefix("Value error, ")
    return message[0].upper() + message[1:]


def read_values(text: str) -> list[Any]:
    try:
        return json.loads(f"[{text}]")
    except ValueError:
        words = [word.strip() for word in text.strip("[] ").split(",") if word.strip()]
    if any(word.count(opening) != word.count(closing) for word in words for opening, closing in BRACKETS):
        raise InputError(
            f"{text.strip()} would be cut at the commas inside its brackets.",
            'List the values, as in 0.01,0.1. Write a tuple as [1,2], and text with a comma as "a,b".',
            code="invalid_space",
        )
    return list(map(_read_value, words))


def _read_value(word: str) -> Any:
    for number in (int, float):
        try:
            return number(word)
        except ValueError:
            continue
    return KNOB_WORDS.get(word.lower(), word.strip("'\""))
