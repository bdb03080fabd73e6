"""Importing a file, in a process of its own, to describe the tracks and ideas in it."""

import inspect
import os
import re
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import Any

from raybench.errors import InputError
from raybench.ids import digest
from raybench.plugins import track_knobs
from raybench.plugins.bytecode import assigned_to_self, nested_code
from raybench.plugins.dependencies import DependencyFinder
from raybench.plugins.description import (
    Code,
    Footprint,
    IdeaDescription,
    Source,
    TrackDescription,
    TrainerDescription,
)
from raybench.plugins.identity import Identity
from raybench.plugins.intervention import HOOKS, Intervention, overrides
from raybench.plugins.loading import import_file, plugins_in, trainers_in
from raybench.plugins.locations import definition_line
from raybench.plugins.source import local_modules, parse, read_source
from raybench.plugins.space import read_space
from raybench.plugins.tags import read_tags
from raybench.plugins.track import Track
from raybench.plugins.trainer import Trainer, takes_run
from raybench.plugins.validation import own_classes, validate
from raybench.plugins.watching import watching


def describe_file(
    path: str, cwd: str = ""
) -> tuple[list[IdeaDescription], list[TrackDescription], Footprint]:
    """Return a file's ideas and tracks, and what their descriptions rest on besides its source.

    Local modules are looked for beside the file, and last of all in `cwd`, which may list several folders.
    """
    main = read_source(Path(path))
    parse(main)
    folder = os.path.dirname(path)
    os.chdir(folder)
    sys.path += cwd.split(os.pathsep) if cwd else []
    already, inherited, began = set(sys.modules), dict(os.environ), time.time()
    with watching() as watcher:
        module = import_file(main)
        reads = watcher.take()
    classes, trainers = plugins_in(module), trainers_in(module)
    modules = local_modules(
        main, sorted(set(sys.modules) - already - {module.__name__}), module.__package__ or ""
    )
    imported = {(idea.__module__, idea.__name__) for idea in _subclasses(Intervention)}
    identity = Identity(main, modules, [*classes, *trainers], imported)
    bases = {base for cls in classes.values() for base in cls.__mro__[1:]}
    finder = DependencyFinder(main, modules, reads, inherited, began)

    def identified(name: str, declared: Iterable[str]) -> tuple[Code, str, str]:
        """Return a plug-in's snapshot, its training hash and its checks hash."""
        files, checks = dict.fromkeys(declared, ""), identity.checks_code(name)
        return (
            Code(main, name, modules, folder, files, finder.dependencies(checks, files)),
            finder.hash(identity.training_hash(name), identity.training_code(name), files),
            finder.hash(identity.checks_hash(name), checks, files),
        )

    ideas, tracks = [], []
    for class_name, cls in classes.items():
        is_track = issubclass(cls, Track)
        if class_name.startswith("_") or (is_track and cls in bases and cls.data is Track.data):
            continue
        with _pointing_at(main, class_name):
            validate(cls, Track if is_track else Intervention, identity.mentioned)
            code, training_hash, checks_hash = identified(class_name, _declared_files(cls, folder))
            shared: dict[str, Any] = {
                "name": cls.name,
                "doc": _first_paragraph(vars(cls).get("__doc__")),
                "code": code,
                "training_hash": training_hash,
                "checks_hash": checks_hash,
            }
            if is_track:
                tracks.append(_describe_track(cls, shared))
            else:
                ideas.append(_describe_idea(cls, {**shared, "tags": _tags(cls, identity.mentioned)}))
    for name, trainer in trainers.items():
        with _pointing_at(main, name):
            code, training_hash, _ = identified(name, map(os.fspath, trainer.files))
            ideas.append(_describe_trainer(trainer, code, training_hash))
    return ideas, tracks, finder.footprint()


def _subclasses(cls: type[Any]) -> Iterator[type[Any]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


@contextmanager
def _pointing_at(source: Source, name: str) -> Iterator[None]:
    """Give a mistake the line of the member that its message names as `Class.member`, or else the class's."""
    try:
        yield
    except InputError as error:
        member = re.search(rf"\b{re.escape(name)}\.(\w+)", error.cause)
        code = "invalid_plugin" if error.code == InputError.code else error.code
        line = definition_line(source, name, member[1] if member else "")
        raise InputError(error.cause, error.fix, code, source.path, line) from None


def _tags(cls: type[Intervention], mentioned: Collection[str]) -> dict[str, str]:
    """Merge the tags of a class and its bases. Code that reads `tags` may mean something else by it."""
    tags: dict[str, str] = {}
    with suppress(InputError) if "tags" in mentioned else nullcontext():
        for owner in reversed(cls.__mro__):
            tags |= read_tags(vars(owner).get("tags", {}), f"{owner.__name__}.tags")
    return tags


def _first_paragraph(doc: str | None) -> str:
    return " ".join(inspect.cleandoc(doc or "").split("\n\n")[0].split())


def _describe_trainer(trainer: Trainer, code: Code, source_hash: str) -> IdeaDescription:
    try:
        inspect.signature(trainer.function).bind("config", "seed", *["run"] * takes_run(trainer.function))
    except TypeError as error:
        raise InputError(
            f"The trainer {code.class_name} cannot be called as raybench calls it: {error}.",
            f"Write it as `def {code.class_name}(config, seed)`, or with a third argument `run`.",
        ) from error
    return IdeaDescription(
        name=trainer.name or code.class_name,
        doc=_first_paragraph(trainer.function.__doc__ if inspect.isfunction(trainer.function) else None),
        code=code,
        training_hash=source_hash,
        checks_hash=source_hash,
        track="",
        space=read_space(trainer.space, f"The space of {code.class_name}"),
        hooks=(),
        chained=(),
        predictions=(),
        trainer=TrainerDescription(
            trainer.metric, trainer.lower_is_better, trainer.sampling, trainer.track, trainer.device
        ),
        tags=read_tags(trainer.tags or {}, f"The tags of {code.class_name}"),
    )


def _track_reference(track: Any) -> str:
    if isinstance(track, str):
        return track
    return f"{sys.modules[track.__module__].__file__}:{track.__name__}"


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
    knobs, steps = track_knobs.settable(cls), track_knobs.budget_in_steps(cls)
    if steps or knobs.keys() & grid.keys():
        # Version 0.1.0 ignored both, so its runs of the same source are not this track's.
        shared["training_hash"] = digest(shared["training_hash"], "knobs")
    return TrackDescription(
        **shared,
        model_name=str(cls.model_name),
        metric_name=str(cls.metric_name),
        lower_is_better=cls.lower_is_better,
        sampling=cls.sampling,
        epochs=cls.epochs or 1,
        batch_size=cls.batch_size,
        grid=grid,
        steps=steps,
        knobs=knobs,
        data_knobs=track_knobs.task_knobs(cls),
    )


def _describe_idea(cls: type[Intervention], shared: dict[str, Any]) -> IdeaDescription:
    owners = own_classes(cls, Intervention)
    hooks = tuple(hook for hook in HOOKS if overrides(cls, hook))
    try:
        predictions = tuple(replace(one.describe(), each_step=one.each_step) for one in cls.predictions)
    except ValueError as error:
        raise InputError(f"A prediction of {cls.__name__} is incomplete: {error}.", "Correct it.") from error
    return IdeaDescription(
        **shared,
        track=_track_reference(cls.track),
        space=read_space(cls.space, f"{cls.__name__}.space"),
        hooks=hooks,
        chained=tuple(hook for hook in hooks if all(_calls_super(owner, hook) for owner in owners)),
        predictions=predictions,
        checks_itself=overrides(cls, "self_check"),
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
        names.update(assigned_to_self(code))
    return {name for name in names - {*dir(Intervention), "name"} if not name.endswith("__")}


def _code_of(member: Any) -> Iterable[CodeType]:
    code = getattr(inspect.unwrap(member), "__code__", None)
    return nested_code(code) if isinstance(code, CodeType) else ()
