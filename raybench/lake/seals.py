"""Marks the source that a sweep stores, so that its user can later tell it from anyone else's."""

import hmac
import json
from collections.abc import Mapping
from typing import Any

from raybench.plugins.environment import users_key

_SEALED = ("owner_id", "part", "class_name", "module", "path", "text", "files")


def seal_of(source: Mapping[str, Any]) -> str:
    """Return a keyed hash of a row of `sources`. Only this user on this machine has the key."""
    content = json.dumps([source[column] for column in _SEALED])
    return hmac.new(users_key(), content.encode(), "sha256").hexdigest()
