"""Turns an exception that raybench did not foresee into a message, and keeps its traceback in a file."""

import tempfile
import traceback

from raybench.errors import RaybenchError


def as_error(raised: Exception) -> RaybenchError:
    """Return the error that a command reports for an exception."""
    from raybench.plugins.environment import redacted

    if isinstance(raised, RaybenchError):
        return raised
    said = redacted(f"{type(raised).__name__}: {raised}").strip().partition("\n")[0]
    whole = redacted("".join(traceback.format_exception(raised)))
    try:
        with tempfile.NamedTemporaryFile("wb", prefix="raybench-", suffix=".txt", delete=False) as file:
            file.write(whole.encode(errors="backslashreplace"))
        where = f"The traceback is in {file.name}."
    except OSError:
        where = f"\n{whole}"
    if isinstance(raised, OSError | MemoryError):
        return RaybenchError(
            f"The system refused: {said}", f"Mend that and try again. {where}", code="system"
        )
    return RaybenchError(
        f"raybench itself failed: {said}", f"This is a bug, so please report it. {where}", code="internal"
    )
