"""From what Python can pass, such as classes and frames, to the words that a command line would hold."""

import io
import os
import sys
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

import polars as pl

from raybench.errors import InputError
from raybench.inputs.generated import save_generated
from raybench.lake import Lake

RUNS_USERS_CODE = {"raybench.plugins.loading", "raybench.execution.sandbox.work"}


def as_words(ideas: Iterable[Any], options: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
    _refuse_to_recurse()
    given = {option: value for option, value in options.items() if value is not None}
    for option, value in given.items():
        if option == "track":
            given[option] = [_reference(track) for track in _flat([value])]
        elif option in ("baseline", "against"):
            given[option] = _reference(value)
        elif option == "lake" and isinstance(value, Lake):
            given[option] = value.location
        elif option == "data" and hasattr(value, "columns"):
            given[option] = _saved_frame(value)
    return [_reference(idea) for idea in _flat(ideas)], given


def _refuse_to_recurse() -> None:
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    if any(frame.f_globals.get("__name__") in RUNS_USERS_CODE for frame in frames):
        caller = next(f for f in frames if not f.f_globals.get("__name__", "").startswith("raybench."))
        raise InputError(
            f"{caller.f_code.co_filename}, line {caller.f_lineno}, starts raybench whenever it is imported, "
            "and raybench is importing it.",
            'Put that call under `if __name__ == "__main__":`.',
        )


def _flat(values: Iterable[Any]) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]


def _reference(plugin: Any) -> str:
    if isinstance(plugin, str | os.PathLike):
        return os.fspath(plugin)
    from raybench.inputs.notebook.reference import reference_to

    return reference_to(plugin)


def _saved_frame(frame: Any) -> str:
    if isinstance(frame, pl.LazyFrame):
        frame = frame.collect()
    content = io.BytesIO()
    try:
        if isinstance(frame, pl.DataFrame):
            frame.write_parquet(content)
        else:
            frame.rename(columns=str).to_parquet(content, index=False)
    except (AttributeError, TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise InputError(
            f"`data` cannot be saved as a table: {error}.",
            "Give a polars or pandas frame with one type in each column, or a file.",
        ) from error
    return str(save_generated({"table.parquet": content.getvalue()}) / "table.parquet")
