"""Importing a file, in a process of its own, to describe the tracks and ideas in it."""

import dis
import inspect
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from raybench.errors import InputError
from raybench.plugins.description import Code, IdeaDescription, TrackDescription
from raybench.plugins.identity import Identity
from raybench.plugins.intervention import HOOKS, Intervention, overrides
from raybench.plugins.loading import import_file, plugins_in
from raybench.plugins.source import local_modules, parse, read_source
from raybench.plugins.space import read_space
from raybench.plugins.track import Track
from raybench.plugins.validation import own_classes, validate


def describe_file(path: str, cwd: str = "") -> tuple[list[IdeaDescription], list[TrackDescription]]:
    """Local modules are looked for beside the file, and last of all in `cwd`."""
    main = read_source(Path(path))
    parse(main)
    folder = os.path.dirname(path)
    os.chdir(folder)
    sys.path += [cwd] if cwd else []
    already = set(sys.modules)
    module = import_file(main)
    classes = plugins_in(module)
    modules = local_modules(main, sorted(set(sys.modules) - already - {module.__name__}))
    identity = Identity(main, modules, classes)
    bases = {base for cls in classes.values() for base in cls.__mro__[1:]}

    ideas, tracks = [], []
    for class_name, cls in classes.items():
        is_track = issubclass(cls, Track)
        if class_name.startswith("_") or (is_track and cls in bases and cls.data is Track.data):
            continue
        validate(cls, Track if is_track else Intervention, identity.mentioned)
        shared: dict[str, Any] = {
            "name": cls.name,
            "doc": " ".join(inspect.cleandoc(vars(cls).get("__doc__") or "").split("\n\n")[0].split()),
            "code": Code(main, class_name, modules, folder, dict.fromkeys(_declared_files(cls, folder), "")),
            "training_hash": identity.training_hash(class_name),
            "checks_hash": identity.checks_hash(class_name),
        }
        if is_track:
            tracks.append(_describe_track(cls, shared))
        else:
            ideas.append(_describe_idea(cls, shared))
    return ideas, tracks


def _declared_files(cls: type[Any], folder: str) -> Iterator[str]:
    for owner in cls.__mro__:
        for file in vars(owner).get("files", ()):
            beside = os.path.dirname(sys.modules[owner.__module__].__file__ or "")
            yield os.fspath(file) if os.path.isabs(file) else os.path.relpath(Path(beside, file), folder)


def _describe_track(cls: type[Track], shared: dict[str, Any]) -> TrackDescription:
    grid = read_space(cls.grid, f"{cls.__name__}.grid")
    if "lr" not in grid:
        raise InputError(
            f"{cls.__name__}.grid has no lr, so the baseline could not be tuned.",
            'Add "lr": [0.001, 0.003, 0.01], or remove `grid` to use the default.',
        )
    return TrackDescription(
        **shared,
        model_name=str(cls.model_name),
        metric_name=str(cls.metric_name),
        lower_is_better=cls.lower_is_better,
        sampling=cls.sampling,
        epochs=cls.epochs,
        batch_size=cls.batch_size,
        grid=grid,
    )


def _describe_idea(cls: type[Intervention], shared: dict[str, Any]) -> IdeaDescription:
    owners = own_classes(cls, Intervention)
    hooks = tuple(hook for hook in HOOKS if overrides(cls, hook))
    try:
        predictions = tuple(prediction.describe() for prediction in cls.predictions)
    except ValueError as error:
        raise InputError(f"A prediction of {cls.__name__} is incomplete: {error}.", "Correct it.") from error
    return IdeaDescription(
        **shared,
        track=cls.track,
        space=read_space(cls.space, f"{cls.__name__}.space"),
        hooks=hooks,
        chained=tuple(hook for hook in hooks if all(_calls_super(owner, hook) for owner in owners)),
        predictions=predictions,
        members={name: owner.__name__ for owner in owners for name in _members(owner)},
    )


def _calls_super(owner: type[Any], hook: str) -> bool:
    if hook not in vars(owner):
        return True
    return {"super", hook} <= {name for code in _code_of(vars(owner)[hook]) for name in code.co_names}


def _members(owner: type[Any]) -> set[str]:
    """The names that a class puts on `self`, besides those of the contract."""
    names = set(vars(owner))
    for code in (code for member in vars(owner).values() for code in _code_of(member)):
        previous: Any = None
        for instruction in dis.get_instructions(code):
            if instruction.opname == "STORE_ATTR" and "self" in (previous, *_last(previous)):
                names.add(instruction.argval)
            previous = instruction.argval
    return {name for name in names - {*dir(Intervention), "name"} if not name.endswith("__")}


def _last(operand: Any) -> tuple[Any, ...]:
    """Newer Pythons load two variables with one instruction."""
    return operand[-1:] if isinstance(operand, tuple) else ()


def _code_of(member: Any) -> Iterator[CodeType]:
    code = member if isinstance(member, CodeType) else getattr(inspect.unwrap(member), "__code__", None)
    if isinstance(code, CodeType):
        yield code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from _code_of(constant)
