"""What tracks and ideas have in common."""

import inspect
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any


class PluginBase:
    name: str
    """The class's name in snake case, unless it is set."""
    files: Sequence[str] = ()
    """Data files or folders that it reads, relative to its own file. They are hashed and shipped."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__).lower()

    def path(self, file: str) -> Path:
        """Where one of `files` lies on the machine that is training."""
        for cls in inspect.getmro(type(self)):
            if any(Path(file).is_relative_to(declared) for declared in vars(cls).get("files", ())):
                return Path(sys.modules[cls.__module__].__file__ or "").parent / file
        raise ValueError(f"{file!r} is not listed in `files`, so it would be neither hashed nor shipped")
