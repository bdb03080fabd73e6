"""Where the built-in tracks, ideas and queries lie."""

from functools import cache
from pathlib import Path
from typing import Literal

Kind = Literal["tracks", "interventions", "analysis"]

PACKAGE = Path(__file__).resolve().parent
_INSTALLED = PACKAGE / "builtin"


@cache
def builtin_files(kind: Kind) -> dict[str, Path]:
    """Return the built-in files of one kind by name. A wheel has them in the package, a checkout beside."""
    folder = (_INSTALLED if _INSTALLED.is_dir() else PACKAGE.parent) / kind
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def is_engine(path: Path) -> bool:
    """Return whether a file is raybench's own. The built-ins count as users' code."""
    path = path.resolve()
    return path.is_relative_to(PACKAGE) and not path.is_relative_to(_INSTALLED)
