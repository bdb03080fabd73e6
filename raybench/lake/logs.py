"""Reads the logs that a lake keeps: one for each sweep, and the output of each run of a script."""

from raybench.errors import InputError
from raybench.lake.lake import Lake, Location

LOGS = "logs"
RUN_LOGS = f"{LOGS}/runs"


def logs(identifier: str, *, lake: Location = None) -> str:
    """Return what a script's run has printed, or the log of a sweep.

    Args:
        identifier: The start of a run's id or of a sweep's, or `last` for the latest sweep.
        lake: The lake. The default is `RAYBENCH_LAKE`, or else `./raybench-lake`.

    >>> print(rb.logs("3f9a1c"))
    """
    lake = Lake(lake)
    lake.check_exists()
    paths = sorted(lake.file_paths(LOGS))
    sweeps = [path for path in paths if path.count("/") == 1]
    runs = [path for path in paths if path.startswith(f"{RUN_LOGS}/")]
    start = identifier.strip()
    found = [path for path in (*runs, *sweeps) if path.rpartition("/")[2].startswith(start)]
    found = sweeps[-1:] if start == "last" else found
    if len(found) > 1:
        raise InputError(f"{len(found)} logs start with {start!r}.", "Give more of the id.")
    if not found:
        raise InputError(
            f"{lake.location} has no log that starts with {start!r}.",
            "Sweeps and the runs of scripts have logs. `raybench status` and `raybench query runs` give "
            "their ids.",
        )
    return lake.read_file(found[0]).decode(errors="replace")
