"""Study files: the ideas and flags of a sweep, in TOML."""

import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raybench import limits
from raybench.builtin_files import Kind, builtin_files
from raybench.errors import InputError
from raybench.inputs.catalog import check_idea_exists, check_track_exists
from raybench.inputs.options import TABLE_OPTIONS, Options
from raybench.tables.files import decode, errors_in, read_bytes

SPELLINGS = {"idea": "ideas", "tracks": "track", "grids": "grid", "tags": "tag"}
FLAGS = {"ideas", *Options.model_fields}
ALTERNATIVES = (
    ({"baseline", "against"}, {"baseline", "against"}),
    ({"track"}, {"data", *TABLE_OPTIONS}),
    ({"data"}, {"track"}),
    ({"group", "time"}, {"group", "time"}),
)
"""A flag on the left, given on the command line, also sets aside the study's keys on the right."""


def with_study(ideas: Sequence[str], given: Mapping[str, Any]) -> tuple[list[str], Options]:
    """The ideas and options, with those of a study file among `ideas` filled in. What is `given` wins."""
    studies = [idea for idea in ideas if idea.lower().endswith(".toml")]
    flags = Options.read(given)
    if not studies:
        return list(ideas), flags
    if len(studies) > 1:
        raise InputError(f"{' and '.join(studies)} are both studies.", "Run one at a time, or merge them.")
    with errors_in(studies[0]):
        own_ideas, study = _read(studies[0], flags.keep_going)
    kept = study.model_dump(exclude_unset=True)
    for overriding, overridden in ALTERNATIVES:
        if overriding & given.keys():
            kept = {key: value for key, value in kept.items() if key not in overridden}
    grid = [flag for flag in study.grid if not any(_replaces(mine, flag) for mine in flags.grid)]
    options = Options.read(
        {
            **kept,
            **flags.model_dump(exclude_unset=True),
            "grid": grid + flags.grid,
            "tag": study.tag + flags.tag,
        }
    )
    return [*own_ideas, *(idea for idea in ideas if idea not in studies)], options


def _read(name: str, keep_going: bool) -> tuple[list[str], Options]:
    text = decode(read_bytes(name, limits.SOURCE_BYTES.most), name)
    try:
        return _parse(text, name, keep_going)
    except InputError as error:
        error.line = _line_named(error.cause, text)
        raise


def _line_named(cause: str, text: str) -> int | None:
    """Return the line that a message gives, or else the line that sets the key with which it starts."""
    if given := re.search(r"\(at line (\d+)", cause):
        return int(given[1])
    key = cause[1:].partition("`")[0] if cause.startswith("`") else None
    written = (line.partition("=")[0].partition(".")[0].strip(" \t[]\"'") for line in text.splitlines())
    return next((number for number, word in enumerate(written, 1) if key in (word, _key(word))), None)


def _key(written: str) -> str:
    key = written.strip().lower().lstrip("-").replace("-", "_")
    return SPELLINGS.get(key, key)


def _parse(text: str, name: str, keep_going: bool) -> tuple[list[str], Options]:
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # The line's repr shows what an editor does not, such as a no-break space.
        found = re.search(r"at line (\d+)", str(error))
        line = f", in {text.splitlines()[int(found[1]) - 1][:80]!r}" if found else ""
        raise InputError(
            f"{name} is not valid TOML: {error}{line}.",
            "Put text in straight quotes, with / in paths. `raybench new study NAME` writes an example.",
            code="syntax_error",
        ) from None
    except RecursionError:
        raise InputError(f"{name} is nested too deeply.", "A study needs no more than lists.") from None
    values: dict[str, Any] = {}
    for written, value in document.items():
        if (key := _key(written)) in values:
            raise InputError(f"`{written}` in {name} is given twice, in two spellings.", "Keep one.")
        values[key] = value
    grid = values["grid"] if isinstance(values.get("grid"), dict) else {}
    for key in sorted(grid.keys() & {"ideas", "tracks", *Options.model_fields}):
        if key in ("ideas", "tracks") or not isinstance(grid[key], list | dict):
            raise InputError(
                f"`{key}` in {name} stands below [grid], which makes it a knob.",
                "Move it above [grid]. If it is a knob, put its value in a list.",
            )
    tags = values["tag"] if isinstance(values.get("tag"), dict) else {}
    for key in (key for key, value in tags.items() if not isinstance(value, str) and _key(key) in FLAGS):
        raise InputError(
            f"`{key}` in {name} stands below [tags], which makes it a tag.",
            "Move it above [tags]. If it is a tag, put its value in quotes.",
        )
    if isinstance(values.get("higher_is_better"), bool) and "lower_is_better" not in values:
        values["lower_is_better"] = not values.pop("higher_is_better")
    ideas = values.pop("ideas", [])
    ideas = [ideas] if isinstance(ideas, str) else ideas
    if not isinstance(ideas, list) or not all(isinstance(idea, str) and idea.strip() for idea in ideas):
        raise InputError(f"`ideas` in {name} is {ideas!r}.", 'Write ideas = ["clip", "mine.py"].')
    folder = Path(name).expanduser().parent
    options = _rebased(Options.read({"folder": "."} | values if "script" in values else values, name), folder)
    # A script's arms and paths start at its own folder.
    ideas = ideas if options.script else [_rebased_plugin(idea, folder, "interventions") for idea in ideas]
    _check_keys(name, [] if keep_going or options.keep_going else ideas, options)
    return ideas, options


def _check_keys(name: str, ideas: list[str], options: Options) -> None:
    references: dict[str, tuple[Callable[[str], None], Sequence[str | None]]] = {
        "ideas": (check_idea_exists, ideas),
        "baseline": (check_idea_exists, [options.baseline]),
        "against": (check_idea_exists, [options.against]),
        "track": (check_track_exists, options.track),
    }
    for key, (check, texts) in () if options.script else references.items():
        with _blaming(key, name):
            for text in filter(None, texts):
                check(text)
    for key in options.model_fields_set:
        with _blaming(key, name):
            Options.read({key: getattr(options, key)}).check_values()


@contextmanager
def _blaming(key: str, name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"`{key}` in {name}: {error.cause}", error.fix, error.code) from None


def _rebased(options: Options, folder: Path) -> Options:
    changes: dict[str, Any] = {}
    for key in options.model_fields_set:
        value = getattr(options, key)
        if key == "track":
            changes[key] = [_rebased_plugin(track, folder, "tracks") for track in value]
        elif key in ("baseline", "against") and not options.script:
            changes[key] = _rebased_plugin(value, folder, "interventions")
        elif key in ("data", "lake", "folder") and "://" not in value:
            changes[key] = _rebased_path(value, folder)
    return options.model_copy(update=changes)


def _rebased_plugin(text: str, folder: Path, kind: Kind) -> str:
    text = text.strip()
    if text in builtin_files(kind):
        return text
    whole = _rebased_path(text, folder)
    if any(map(os.path.exists, (whole, whole.rpartition(":")[0]))):
        return whole
    if "+" in text:
        return "+".join(_rebased_plugin(part, folder, kind) for part in text.split("+"))
    # A bare word that names no file beside the study is a misspelt built-in.
    return text if text.isidentifier() and not os.path.exists(text) else whole


def _rebased_path(text: str, folder: Path) -> str:
    return str(folder / Path(text.replace("\\", "/")).expanduser())


def _replaces(flag: str, other: str) -> bool:
    """`lr=…` replaces the study's `lr` and `idea.lr`, and `idea.lr=…` only the latter."""
    name, other_name = (text.partition("=")[0].strip() for text in (flag, other))
    return name in (other_name, other_name.rpartition(".")[2])
