"""Keeps a run from writing through the links to the user's large files, and notes which of them it reads."""

from __future__ import annotations

import functools
import os
import shutil
import sys
from typing import Any

from .imports import Finder
from .run import HookedRun


def guard(run: HookedRun, finder: Finder) -> None:
    def opening(file: Any, flags: int) -> None:
        if not isinstance(file, (str, os.PathLike)):
            return
        path = os.path.abspath(file)
        if not (isinstance(path, str) and path.startswith(run.copy) and os.path.islink(path)):
            return
        original = os.readlink(path)
        if not os.path.isabs(original) or original.startswith(run.copy):
            return
        if not flags & (os.O_WRONLY | os.O_TRUNC):
            run.note("read", path[len(run.copy) :])
        if flags & (os.O_WRONLY | os.O_RDWR) and os.path.isfile(original):
            os.unlink(path)
            if not flags & os.O_TRUNC:
                shutil.copyfile(original, path)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            opening(arguments[0], arguments[2])

    def guard_save(torch: Any) -> None:
        save = torch.save

        # It opens its file in C++, where Python's audit hook does not reach.
        @functools.wraps(save)
        def guarded(obj: Any, f: Any, *arguments: Any, **keywords: Any) -> Any:
            opening(f, os.O_WRONLY | os.O_TRUNC)
            return save(obj, f, *arguments, **keywords)

        torch.save = torch.serialization.save = guarded

    sys.addaudithook(audit)
    finder.after_import("torch", guard_save)
