"""Turns every import from the user's checkout, as under an editable install, into one from the run's copy."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .run import HookedRun


class Finder:
    """Asks the other finders for each module and redirects what they find. It can also patch a module."""

    def __init__(self, run: HookedRun) -> None:
        self._run = run
        self._patches: dict[str, list[Callable[[Any], None]]] = {}
        self._searching: set[str] = set()
        # The checkout may itself lie in the environment, as /usr/src/app does in /usr.
        holds_checkout = run.checkout.startswith(os.path.join(os.path.realpath(sys.prefix), ""))
        self._left_alone = (run.copy,) if holds_checkout else (run.copy, sys.prefix + os.sep)
        sys.path[:] = map(self._in_copy, sys.path)

    def after_import(self, name: str, patch: Callable[[Any], None]) -> None:
        if name in sys.modules:
            patch(sys.modules[name])
        else:
            self._patches.setdefault(name, []).append(patch)

    def _in_copy(self, path: str) -> str:
        """Return where a path of the checkout lies in the copy. An environment inside it stays as it is."""
        path = os.fspath(path)  # Some packages list their folders as Path objects.
        if "site-packages" in path or not os.path.isabs(path) or path.startswith(self._left_alone):
            return path
        real = os.path.realpath(path) + os.sep
        if not real.startswith(self._run.checkout) or real.startswith(
            (self._run.copy, sys.base_prefix + "/lib/")
        ):
            return path
        return os.path.normpath(self._run.copy + real[len(self._run.checkout) :])

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if name in self._searching:  # Another finder that asks all the others has come back to this one.
            return None
        self._searching.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searching.discard(name)
        spec = spec and self._redirected(spec)
        if spec and spec.loader and name in self._patches:
            self._patch_once_loaded(spec.loader, name)
        return spec

    def _redirected(self, spec: ModuleSpec) -> ModuleSpec | None:
        if spec.has_location and spec.origin and (origin := self._in_copy(spec.origin)) != spec.origin:
            if not os.path.exists(origin):
                raise ModuleNotFoundError(f"No module named {spec.name!r} in this arm", name=spec.name)
            return importlib.util.spec_from_file_location(spec.name, origin)
        folders = list(map(os.fspath, spec.submodule_search_locations or ()))
        if (moved := [self._in_copy(folder) for folder in folders]) != folders:
            spec.submodule_search_locations = moved
        return spec

    def _patch_once_loaded(self, loader: Any, name: str) -> None:
        execute = loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            for patch in self._patches.pop(name, ()):
                patch(module)

        loader.exec_module = execute_and_patch
