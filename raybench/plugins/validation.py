"""Catching the slips that would otherwise make an idea silently equal to the baseline."""

import difflib
import inspect
import os
from collections.abc import Collection
from typing import Any, get_args

from raybench.errors import InputError
from raybench.plugins.description import BASELINE, Sampling
from raybench.plugins.predictions import Prediction
from raybench.plugins.track import Track
from raybench.plugins.track_knobs import budget_in_steps, check_own_names, keeps_own_steps

MISTAKEN_FOR = {
    "grid": "space",
    "search_space": "space",
    "hyperparameters": "space",
    "param_space": "space",
    "sweep_config": "space",
    "space": "grid",
    "signature": "predictions",
    "loss": "criterion",
    "criterion": "loss",
    "schedule": "lr_scale",
    "scheduler": "lr_scale",
    "configure_optimizers": "optimizer",
    "training_step": "step",
    "max_steps": "steps",
    "num_workers": "loader_workers",
}
MAY_YIELD = ("batches", "predictor", "data")


def own_classes(cls: type[Any], contract: type[Any]) -> list[type[Any]]:
    """The classes that the user wrote, in the order in which `super()` reaches them."""
    return [ancestor for ancestor in cls.__mro__ if ancestor not in contract.__mro__]


def validate(cls: type[Any], contract: type[Any], mentioned: Collection[str]) -> None:
    """`mentioned` holds the names that the plug-in's code uses, and so cannot be misspelt hooks."""
    known = {name for name in dir(contract) if not name.startswith("_")} | {"name"}
    if contract is Track:
        check_own_names(cls)
    for owner in own_classes(cls, contract):
        for name, member in vars(owner).items():
            if name in known:
                _check_signature(cls, contract, name)
            elif not name.startswith("_") and name not in mentioned:
                _check_unused(cls, name, member, known)
    _check_declarations(cls)
    if contract is Track:
        _check_track(cls)
        _check_budget(cls, mentioned)
        _check_loop_settings(cls)
    else:
        _check_idea(cls)


def _check_unused(cls: type[Any], name: str, member: Any, known: set[str]) -> None:
    meant = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.75)
    if not meant and MISTAKEN_FOR.get(name) in known:
        meant = [MISTAKEN_FOR[name]]
    if meant:
        raise InputError(
            f"{cls.__name__}.{name} is never used: raybench knows no `{name}`.",
            f"Did you mean `{meant[0]}`? If it is your own, start its name with an underscore.",
        )
    if inspect.isfunction(member) and "run" in inspect.signature(member).parameters:
        hooks = sorted(hook for hook in known - {"path"} if inspect.isfunction(getattr(cls, hook)))
        raise InputError(
            f"{cls.__name__}.{name} takes `run`, but it is not a hook and nothing calls it.",
            f"The hooks are {', '.join(hooks)}. If it is your own, start its name with an underscore.",
        )


def _check_signature(cls: type[Any], contract: type[Any], name: str) -> None:
    expected = getattr(contract, name, None)
    if not inspect.isfunction(expected):
        return
    hook = getattr(cls, name)
    yields = inspect.isgeneratorfunction(hook) and name not in MAY_YIELD
    if yields or inspect.iscoroutinefunction(hook) or inspect.isasyncgenfunction(hook):
        raise InputError(
            f"{cls.__name__}.{name} {'yields' if yields else 'is async'}, so calling it would not run it.",
            "Write it as a plain function.",
        )
    parameters = list(inspect.signature(expected).parameters)
    takes_self = inspect.isfunction(inspect.getattr_static(cls, name))
    try:
        inspect.signature(getattr(cls, name)).bind(*parameters[0 if takes_self else 1 :])
    except TypeError as error:
        raise InputError(
            f"{cls.__name__}.{name} cannot be called as raybench calls it: {error}.",
            f"Write it as `def {name}({', '.join(parameters)})`.",
        ) from error
    except ValueError:  # a built-in function with no signature to check
        pass


def _check_declarations(cls: type[Any]) -> None:
    if not isinstance(cls.name, str) or not cls.name.strip() or not cls.name.isprintable():
        raise InputError(f"{cls.__name__}.name is {cls.name!r}.", "Give it one line of text.")
    if isinstance(cls.files, str) or not isinstance(cls.files, Collection):
        raise InputError(f"{cls.__name__}.files is not a list.", f"Write files = [{cls.files!r}].")
    for file in (file for file in cls.files if not isinstance(file, str | os.PathLike)):
        raise InputError(f"{cls.__name__}.files lists {file!r}.", "List the paths of files or folders.")
    try:
        inspect.signature(cls).bind()
    except TypeError as error:
        raise InputError(
            f"{cls.__name__}.__init__ needs arguments, but raybench creates it with none.",
            "Declare them as knobs, and read them from run.hp.",
        ) from error


def _check_idea(cls: type[Any]) -> None:
    if cls.name == BASELINE:
        raise InputError(
            f"An idea cannot be named {BASELINE!r}.", f"Rename {cls.__name__}, or set its `name`."
        )
    if not (isinstance(cls.track, str) or (isinstance(cls.track, type) and issubclass(cls.track, Track))):
        raise InputError(
            f"{cls.__name__}.track is {cls.track!r}.",
            'Give a built-in\'s name, a file as in "my_track.py", or a subclass of rb.Track.',
        )
    predictions = cls.predictions
    if not isinstance(predictions, list | tuple) or not all(isinstance(p, Prediction) for p in predictions):
        raise InputError(
            f"{cls.__name__}.predictions is not a list of predictions.",
            'Write predictions = [rb.Bound("name", probe, at_most=1.0)].',
        )
    if len({prediction.name for prediction in predictions}) < len(predictions):
        raise InputError(f"{cls.__name__} has two predictions of one name.", "Rename one of them.")


def _check_track(cls: type[Track]) -> None:
    for method in ("data", "model", "criterion"):
        if getattr(cls, method) is getattr(Track, method):
            raise InputError(
                f"The track {cls.__name__} has no `{method}`.", "A track needs data, model and criterion."
            )
    if cls.sampling not in get_args(Sampling):
        raise InputError(
            f"{cls.__name__}.sampling is {cls.sampling!r}.", f"Choose from: {', '.join(get_args(Sampling))}."
        )
    if not isinstance(cls.lower_is_better, bool):
        raise InputError(f"{cls.__name__}.lower_is_better is {cls.lower_is_better!r}.", "Give True or False.")
    in_steps = cls.epochs is None and cls.steps is not None
    for count in ("batch_size",) if in_steps else ("epochs", "batch_size"):
        if not isinstance(getattr(cls, count), int) or getattr(cls, count) < 1:
            raise InputError(
                f"{cls.__name__}.{count} is {getattr(cls, count)!r}.",
                "Give a whole number of 1 or more. To search it, list it in `grid`.",
            )


def _check_budget(cls: type[Track], mentioned: Collection[str]) -> None:
    if keeps_own_steps(cls) and "steps" not in mentioned:
        if type(cls.steps) is int:
            raise InputError(f"{cls.__name__} sets both `epochs` and `steps`.", "Keep one, as its budget.")
        raise InputError(f"{cls.__name__}.steps is {cls.steps!r}.", "Give a whole number, such as 10_000.")
    sizes = {name: getattr(cls, name) for name in ("validate_every", "micro_batch_size", "eval_batch_size")}
    for name, count in {"steps": budget_in_steps(cls), **sizes}.items():
        if count is not None and (type(count) is not int or count < 1):
            raise InputError(f"{cls.__name__}.{name} is {count!r}.", "Give a whole number of 1 or more.")


def _check_loop_settings(cls: type[Track]) -> None:
    for name, is_valid, fix in (
        ("loader_workers", type(cls.loader_workers) is int and cls.loader_workers >= 0, "Give 0 or more."),
        ("autocast", cls.autocast in (None, "bf16"), 'Give "bf16" or None. fp16 would need loss scaling.'),
        ("compile", isinstance(cls.compile, bool), "Give True or False."),
    ):
        if not is_valid:
            raise InputError(f"{cls.__name__}.{name} is {getattr(cls, name)!r}.", fix)
