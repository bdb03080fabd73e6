"""Makes a script's Python import its own arm, vary its seeds, and leave the user's files alone."""

from __future__ import annotations

import atexit
import importlib.machinery
import importlib.util
import os
import sys

from . import files, imports, seeds
from .run import VARIABLE, HookedRun


def install() -> None:
    if VARIABLE in os.environ:
        run = HookedRun()
        finder = imports.Finder(run)
        sys.meta_path.insert(0, finder)
        files.guard(run, finder)
        if run.seed is not None:
            seeds.Reseeder(run).install(finder)
        run.note("started", "")
        atexit.register(_note_a_crash, run, os.getcwd())
    _run_hidden_sitecustomize()


def _note_a_crash(run: HookedRun, folder: str) -> None:
    """Report an uncaught exception in one of the arm's programs, since a pipe can hide its exit status."""
    program = os.path.join(folder, sys.argv[0] if sys.argv else "")
    if (
        hasattr(sys, "last_value")
        and os.path.isfile(program)
        and os.path.realpath(program).startswith(run.copy)
    ):
        run.note("crashed", f"{os.path.basename(program)} raised {type(sys.last_value).__name__}")


def _run_hidden_sitecustomize() -> None:
    ours = os.path.dirname(os.path.dirname(__file__))
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [p for p in sys.path if p != ours])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
