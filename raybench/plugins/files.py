"""Tells a plug-in's data files from all the others that a process opens, and hashes them."""

import hashlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from raybench.cache import cache_folder, recall, remember
from raybench.errors import InputError
from raybench.ids import digest
from raybench.plugins.description import Code
from raybench.plugins.environment import is_secret
from raybench.plugins.source import is_local

ALWAYS_HASHED_BYTES = 100_000_000
"""The hash of a larger file is trusted for as long as its size and time stamps stay the same."""
CLOCK_SLACK = 0.02
"""File systems stamp files with a coarse clock."""
LARGEST_CREDENTIAL = 16_000

_SYSTEM_FOLDERS = (
    *("/bin", "/sbin", "/lib", "/lib64", "/etc", "/dev", "/proc", "/sys", "/run/secrets", "/run/user"),
    *(f"/usr/{top}{name}" for top in ("", "local/") for name in ("bin", "sbin", "lib", "lib64", "libexec")),
    *("/usr/share", "/usr/include", "/usr/local/share", "/usr/local/cuda", "/var/cache", "/nix", "/snap"),
    *("/System", "/Library", "/opt/homebrew"),
)
_CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRANSFORMERS_CACHE", "TORCH_HOME", "KERAS_HOME"),
    *("SENTENCE_TRANSFORMERS_HOME", "TIKTOKEN_CACHE_DIR", "SCIKIT_LEARN_DATA", "NLTK_DATA", "MPLCONFIGDIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "XDG_CONFIG_HOME", "SSL_CERT_FILE"),
)
_CACHES_AT_HOME = ("scikit_learn_data", "nltk_data", "tensorflow_datasets", "seaborn-data", "Library/Caches")
_LIBRARIES_OWN = re.compile(
    r"\.\w*cache|\.git|\.venv|__pycache__|joblib|wandb|mlruns|lightning_logs|data-gym-cache|torchinductor_.*"
    r"|(models|datasets)--.*|.*\.(egg|dist)-info"
)
"""Libraries keep their caches and records in folders with these names, wherever those lie."""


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


def files_under(path: Path) -> Iterator[Path]:
    """Yield a file itself, or each file in a folder."""
    if not path.is_dir():
        yield path
    for folder, subfolders, names in os.walk(path, followlinks=True):
        subfolders[:] = [name for name in subfolders if name not in ("__pycache__", ".git")]
        yield from (Path(folder, name) for name in names if name != ".DS_Store")


def stamp(path: str | Path) -> tuple[int, ...]:
    """Return a file's size and times, which any change to it alters. A missing file has none."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def written_since(path: Path, moment: float) -> bool:
    """Return whether a file was made or changed after `moment`. One that was unpacked counts as made."""
    return stamp(path)[2:] >= (int((moment - CLOCK_SLACK) * 1e9),)


def is_data(path: Path, folders: Sequence[Path]) -> bool:
    """Return whether a path could be an input of the plug-ins that lie in `folders`.

    The files of the system and of installed packages are not, nor are caches, dotfiles and credentials.
    """
    own = next((folder for folder in folders if path.is_relative_to(folder)), None)
    parts = path.relative_to(own).parts if own else path.parts
    if not is_local(path) or path.name.startswith(".") or any(map(_LIBRARIES_OWN.fullmatch, parts)):
        return False
    named_as_secret = is_secret(path.stem.replace("-", "_")) or path.suffix in (".pem", ".key", ".crt")
    if named_as_secret and path.suffix != ".py" and stamp(path)[:1] < (LARGEST_CREDENTIAL,):
        return False
    # A project may itself lie in such a folder.
    return not any(
        path.is_relative_to(root) and not (own and own.is_relative_to(root)) for root in _not_data(path)
    )


def _not_data(path: Path) -> Iterator[Path]:
    home = Path.home().resolve()
    if path.parent.is_relative_to(home) and (top := path.relative_to(home).parts[0]).startswith("."):
        yield home / top
    folders: list[str | Path] = [*_SYSTEM_FOLDERS, cache_folder().parent]
    folders += [prefix for prefix in (sys.prefix, sys.base_prefix) if not prefix.startswith("/usr")]
    folders += [home / name for name in _CACHES_AT_HOME]
    folders += filter(None, map(os.environ.get, _CACHE_VARIABLES))
    yield from map(_resolved, folders)


@cache
def _resolved(folder: str | Path) -> Path:
    return Path(folder).expanduser().resolve()


def check_unchanged(code: Code) -> None:
    """Runs on other data must not be stored under the ids of the data that the sweep began with."""
    for name, expected in code.files.items():
        if file_hash(Path(code.folder, name)) != expected:
            raise InputError(
                f"{name} is not as it was when the sweep began, on the machine that is training.",
                "Run the sweep again, with the same file on every node.",
            )
