"""Tags: labels of a verdict, such as its idea's source paper, by which queries can group."""

import os
from collections.abc import Mapping
from numbers import Real
from typing import Any

from raybench import limits
from raybench.errors import InputError


def read_tags(tags: Any, where: str) -> dict[str, str]:
    """Validate tags as a user wrote them, and return each value as text. `where` names them in errors."""
    if not isinstance(tags, Mapping):
        raise InputError(
            f"{where} is a {type(tags).__name__}, not a dict.", 'Write it as {"paper": "2302.06675"}.'
        )
    limits.TAGS.check(len(tags), where)
    for name, value in tags.items():
        if not isinstance(name, str) or not name.isidentifier():
            raise InputError(
                f"{where} has a tag named {name!r}, which cannot name a column.",
                "Name tags as you would Python variables.",
            )
        if not isinstance(value, str | Real | os.PathLike):
            raise InputError(f"{where} gives {name} the value {value!r}.", "Give one text or one number.")
    return {name: str(value) for name, value in sorted(tags.items())}
