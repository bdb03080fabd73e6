"""The hashes of the data files that a plug-in declares."""

import hashlib
from pathlib import Path

from raybench.cache import recall, remember
from raybench.errors import InputError
from raybench.ids import digest
from raybench.plugins.description import Code

ALWAYS_HASHED_BYTES = 100_000_000
"""The hash of a larger file is trusted for as long as its size and time stamps stay the same."""


def file_hash(path: Path) -> str:
    try:
        status = path.stat()
        key = digest("file", str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        large = status.st_size > ALWAYS_HASHED_BYTES
        if large and isinstance(known := recall(key), str):
            return known
        with path.open("rb") as file:
            content_hash = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.", "Check its permissions.") from error
    if large:
        remember(key, content_hash)
    return content_hash


def check_unchanged(code: Code) -> None:
    """Runs on other data must not be stored under the ids of the data that the sweep began with."""
    for name, expected in code.files.items():
        if file_hash(Path(code.folder, name)) != expected:
            raise InputError(
                f"{name} is not as it was when the sweep began, on the machine that is training.",
                "Run the sweep again, with the same file on every node.",
            )
