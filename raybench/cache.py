"""Where raybench keeps what it can make again: descriptions, generated files and compiled code."""

import os
import pickle
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "raybench"


def recall(key: str) -> Any:
    # The cache is only a short cut: whatever is wrong with an entry, the answer is worked out again.
    with suppress(Exception):
        return pickle.loads((cache_folder() / "known" / key).read_bytes())
    return None


def remember(key: str, value: Any) -> None:
    folder = cache_folder() / "known"
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            pickle.dump(value, draft)
        os.replace(draft.name, folder / key)
