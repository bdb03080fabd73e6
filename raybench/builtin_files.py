"""Where the built-in tracks, ideas and queries lie."""

from functools import cache
from pathlib import Path
from typing import Literal

Kind = Literal["tracks", "interventions", "analysis"]


@cache
def builtin_files(kind: Kind) -> dict[str, Path]:
    """The built-in files of one kind, by name: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "builtin" / kind
    folder = installed if installed.is_dir() else package.parent / kind
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}
