"""Decides which environment variables count in a run's id, and hashes them without giving a secret away."""

import hmac
import os
import re
import secrets
import tempfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

IGNORE = "RAYBENCH_IGNORE"
"""This variable lists, with commas, the variables, packages and paths that are to be left out of ids."""

_AMBIENT = re.compile(
    r"""_|PATH|HOME|USER|USERNAME|LOGNAME|SHELL|(OLD)?PWD|SHLVL|HOST(NAME)?|TMPDIR|SCRATCH|LANG|LC_\w+|CI
    |TERM(_PROGRAM\w*|_SESSION_ID)?|COLORTERM|(NO|FORCE)_COLOR|COLUMNS|LINES|DISPLAY|WINDOWID|STY|TMUX\w*
    |(SSH|XDG|DBUS|ITERM|VSCODE|JPY|CONDA|PYTEST|OBJC|TQDM|WANDB|MLFLOW|AWS|RAYBENCH)_\w+|\w+_PROXY|\w+_proxy
    |VIRTUAL_ENV|(DY)?LD_LIBRARY_PATH|PYTHON[A-Z]+|\w+_NUM_THREADS|\w+_VISIBLE_DEVICES|CUDA_HOME
    |CUBLAS_WORKSPACE_CONFIG|LOCAL_RANK|NODE_RANK|LOCAL_WORLD_SIZE|MASTER_(ADDR|PORT)|NODE_NAME|POD_(NAME|IP)
    |VECLIB_MAXIMUM_THREADS|XLA_PYTHON_CLIENT_PREALLOCATE|TF_FORCE_GPU_ALLOW_GROWTH
    |(NVIDIA|NCCL|GLOO|KMP|TORCHINDUCTOR|TORCHELASTIC|KUBERNETES|PBS|LSB)_\w+|SLURMD?_(?!ARRAY_TASK_ID)\w+
    |RAY_(ADDRESS|TMPDIR|(AUTH|JOB|NODE|RAYLET)\w*)|TORCH_HOME|HF_(HOME|HUB_\w+|\w+_CACHE)|TRANSFORMERS_CACHE
    """,
    re.VERBOSE,
)
_SECRET = re.compile(
    r"(^|_)(SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|APIKEY)(_|$)|PASSWORD$"
    r"|(^|_)(API|ACCESS|PRIVATE|LICEN[CS]E|SIGNING|ENCRYPTION)_KEY(_ID)?$|(^|_)(AUTH|COOKIE|PIN|PWD)$"
    r"|(^|_)(?<!PAD_)(?<![BE]OS_)(?<!UNK_)(?<!SEP_)(?<!CLS_)(?<!END_)(?<!PER_)(?<!MAX_)"
    r"(?<!MASK_)(?<!STOP_)(?<!START_)TOKEN$"
)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
_PLAIN_SETTING = re.compile(r"(?i)|true|false|yes|no|on|off|-?\d{1,3}|-?\d{0,3}\.\d{1,6}|[\d.]{1,4}e-?\d\d?")
_SHORTEST_REDACTED = 6


def is_secret(name: str) -> bool:
    """Return whether a name is one that people give to a credential."""
    return bool(_SECRET.search(name.upper()))


def has_password(value: str) -> bool:
    """Return whether a value is a URL that holds a password."""
    return bool(_PASSWORD_IN_URL.search(value))


def ignored_names() -> tuple[str, ...]:
    """Return the items of `RAYBENCH_IGNORE`."""
    return tuple(filter(None, map(str.strip, os.environ.get(IGNORE, "").split(","))))


def matches(name: str, patterns: Collection[str]) -> bool:
    """Return whether a name is among `patterns`, in which `*` stands for any text."""
    return name in patterns or any(fnmatchcase(name, pattern) for pattern in patterns if "*" in pattern)


def counts(name: str, environment: Mapping[str, str], ignored: Collection[str]) -> bool:
    """Return whether a variable may be a setting, and not a secret or a mark of where a process runs."""
    # These names also serve for a low rank and for a temperature.
    if name in ("RANK", "WORLD_SIZE") and ("LOCAL_RANK" in environment or "MASTER_ADDR" in environment):
        return False
    if name in ("TEMP", "TMP") and environment.get(name, "").startswith("/"):
        return False
    return not (_AMBIENT.fullmatch(name) or is_secret(name) or matches(name, ignored))


def settings(
    patterns: Collection[str], environment: Mapping[str, str], ignored: Collection[str]
) -> dict[str, str]:
    """Return the variables that match `patterns`, are set, and count."""
    names = sorted(name for name in environment if matches(name, patterns)) if patterns else []
    return {name: environment[name] for name in names if counts(name, environment, ignored)}


def fingerprints(values: Mapping[str, str]) -> dict[str, str]:
    """Return a stand-in for each value, which changes whenever the value does.

    A short number or a switch stands for itself. Any other value could be a secret under an innocent name,
    so it is hashed with a key that is kept in neither a lake nor the cache.
    """
    return {
        name: value
        if _PLAIN_SETTING.fullmatch(value)
        else hmac.new(users_key(), os.fsencode(f"{name}={value}"), "sha256").hexdigest()
        for name, value in values.items()
    }


def redacted(text: str) -> str:
    """Replace each of this process's secrets in a message by the name of its variable."""
    for name, value in os.environ.items():
        if is_secret(name) and not name.endswith("PWD") and len(value) >= _SHORTEST_REDACTED:
            text = text.replace(value, f"<{name}>")
    return _PASSWORD_IN_URL.sub(lambda found: found[0].replace(f":{found[1]}@", ":<password>@"), text)


def users_key() -> bytes:
    """Return a secret of this user's on this machine, which no lake holds."""
    return _key(
        Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "raybench" / "key"
    )


@cache
def _key(path: Path) -> bytes:
    """Return this user's key. If it cannot be kept, each process has its own, and so nothing is reused."""
    key = secrets.token_bytes(32)
    with suppress(OSError):
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
                draft.write(key)
                with suppress(FileExistsError):
                    os.link(draft.name, path)
        return path.read_bytes() or key
    return key
