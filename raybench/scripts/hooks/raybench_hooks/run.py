"""What the hooks know of their run, and how they report back."""

from __future__ import annotations

import json
import os
from contextlib import suppress

VARIABLE = "RAYBENCH_HOOKS"


class HookedRun:
    """The settings that raybench put in the environment."""

    def __init__(self) -> None:
        settings = json.loads(os.environ[VARIABLE])
        self.checkout: str = settings["checkout"] + os.sep
        self.copy: str = settings["copy"] + os.sep
        self.seed: int | None = settings["seed"]
        """This is None if the command has a place for the seed, so that nothing is to be reseeded."""
        self.kept_seeds: list[list[str]] = settings["kept_seeds"]
        self._notes: str = settings["notes"]
        self._noted: set[tuple[str, str]] = set()

    def note(self, kind: str, text: str) -> None:
        """Tell raybench something, once for each process."""
        if (kind, text) not in self._noted:
            self._noted.add((kind, text))
            with suppress(OSError), open(self._notes, "a") as notes:
                notes.write(json.dumps([kind, text]) + "\n")
