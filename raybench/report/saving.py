"""Writes a result to the file that the user named."""

import uuid
from contextlib import suppress
from pathlib import Path

from raybench.errors import InputError


def save(path: Path, content: bytes) -> None:
    """Write a file whole, or leave the old one as it was."""
    draft = None
    try:
        if path.exists() and not path.is_file():
            # A pipe or a device cannot be replaced, and a folder fails with the right message.
            path.write_bytes(content)
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{uuid.uuid4().hex}.unfinished")
        draft.write_bytes(content)
        draft.replace(target)
    except OSError as error:
        raise InputError(
            f"Could not write {path}: {error.strerror}.", "Name another place for it."
        ) from error
    finally:
        if draft is not None:
            with suppress(OSError):
                draft.unlink()
