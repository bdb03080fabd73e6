"""Files that raybench writes for a table or a notebook's class, kept in the cache under a hash of them."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from raybench.cache import cache_folder
from raybench.errors import RaybenchError
from raybench.ids import digest


def generated_folder() -> Path:
    return cache_folder().resolve() / "generated"


def save_generated(files: Mapping[str, bytes | Path]) -> Path:
    """A folder that holds these contents, and links to these paths. It appears whole or not at all."""
    hashes = {
        name: str(content) if isinstance(content, Path) else hashlib.sha256(content).hexdigest()
        for name, content in files.items()
    }
    folder = generated_folder() / digest(hashes)
    if all(os.path.lexists(folder / name) for name in files):
        return folder
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "draft")
            for name, content in files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, Path):
                    (draft / name).symlink_to(content)
                else:
                    (draft / name).write_bytes(content)
            # Another process may have finished first, or a cleaner may have taken some of the files.
            if not all(os.path.lexists(folder / name) for name in files):
                shutil.rmtree(folder, ignore_errors=True)
                draft.rename(folder)
    except OSError as error:
        if not all(os.path.lexists(folder / name) for name in files):
            raise RaybenchError(
                f"Cannot write to {folder.parent}: {error.strerror}.",
                "Free some space there, or set XDG_CACHE_HOME to another folder.",
            ) from error
    return folder
