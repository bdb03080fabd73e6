"""Turning an exception in users' code into a result that names the cause."""

import re
import traceback
from pathlib import Path

from raybench.builtin_files import is_engine
from raybench.errors import InputError, RunFailed, Unfit
from raybench.jobs import Failure
from raybench.plugins.environment import redacted
from raybench.plugins.source import syntax_mistake

NO_MEMORY = re.compile(
    r"can't allocate memory|CUDA (driver )?error: out of memory|_STATUS_\w*ALLOC(ATION)?_FAILED"
    r"|RESOURCE_EXHAUSTED|^(ResourceExhausted|OutOfMemory)Error"
)
"""Torch's allocators, CUDA's libraries, JAX, TensorFlow and CuPy each say it in their own way."""
CODES_OWN_CUDA_ERROR = re.compile("device-side assert|captur")
DISTRIBUTIONS = {"sklearn": "scikit-learn", "PIL": "pillow", "cv2": "opencv-python", "yaml": "pyyaml"}
ADVICE = {
    "Expected more than 1 value per channel": "BatchNorm met a last batch of one example. Change the track's "
    "batch_size, or leave one example out of its training split.",
    "stack expects each tensor to be equal size": "If the track's examples differ in length, pad them in "
    "its `collate(self, examples)`.",
    "No such file or directory": "A relative path starts beside the file that lists it in `files`.",
}
"""What to do about errors that users' first tracks often meet, by a part of the message."""


def failure(error: BaseException) -> Failure:
    if isinstance(error, SyntaxError):
        error = syntax_mistake(error, "")
    if isinstance(error, InputError):
        return Failure("input", redacted(error.cause), error.fix, fault=error.fault)
    if isinstance(error, RunFailed):
        return Failure("crash", error.message, error.detail)
    if isinstance(error, Unfit):
        return Failure("unfit", str(error))
    if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
        return Failure(
            "input",
            f"The module {error.name} is not installed{_place(error)}.",
            f"Install it wherever training runs: pip install {DISTRIBUTIONS.get(error.name, error.name)}",
        )
    advice = "".join(f"{text}\n" for sign, text in ADVICE.items() if sign in str(error))
    detail = own_traceback(error) + advice
    return Failure("out_of_memory" if lacks_memory(error) else "error", summary(error), detail)


def lacks_memory(error: BaseException) -> bool:
    """Return whether an error says that the machine or its GPU has run out of memory."""
    return isinstance(error, MemoryError) or bool(NO_MEMORY.search(f"{type(error).__name__}: {error}"))


def reraise_hardware_fault(error: BaseException | None) -> None:
    """Raise an error, or the one that caused it, if it is a lack of memory or a fault of the GPU."""
    from torch import AcceleratorError  # A script's failures are reported without torch.

    seen = []  # An error can be its own cause.
    while error and error not in seen:
        seen.append(error)
        of_cuda = isinstance(error, AcceleratorError) and not CODES_OWN_CUDA_ERROR.search(str(error))
        if of_cuda or lacks_memory(error):
            raise error from None
        error = error.__cause__


def reraise_machine_fault(error: Exception) -> None:
    """Raise an error that may not recur on another machine, which the lake must not keep as an idea's own."""
    if isinstance(error, ImportError | OSError):
        raise error
    reraise_hardware_fault(error)


def summary(error: BaseException) -> str:
    first_line = redacted(str(error)).strip().partition("\n")[0]
    return f"{type(error).__name__}{': ' if first_line else ''}{first_line}"


def own_traceback(error: BaseException) -> str:
    """The traceback from the first frame outside raybench, or all of it if there is none."""
    report = traceback.TracebackException.from_exception(error)
    own = [position for position, frame in enumerate(report.stack) if not _is_engine(frame.filename)]
    report.stack = traceback.StackSummary.from_list(report.stack[own[0] if own else 0 :])
    return redacted("".join(report.format()))


def _is_engine(filename: str) -> bool:
    path = Path(filename)
    return is_engine(path) or path.name == "contextlib.py"


def _place(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(".py")]
    return f", and {frames[-1].filename} imports it on line {frames[-1].lineno}" if frames else ""
