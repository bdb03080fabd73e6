"""Turning an exception in users' code into a result that names the cause."""

import re
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from raybench.builtin_files import is_engine
from raybench.errors import FIX, Fault, InputError, RunFailed, Unfit
from raybench.jobs import Failure
from raybench.plugins.description import IdeaDescription, Plugin
from raybench.plugins.environment import redacted
from raybench.plugins.locations import definition_line, innermost_own_line, is_users
from raybench.plugins.source import syntax_mistake
from raybench.training.advice import SPARSE, advice_for

NO_MEMORY = re.compile(
    r"can't allocate memory|CUDA (driver )?error: out of memory|_STATUS_\w*ALLOC(ATION)?_FAILED"
    r"|RESOURCE_EXHAUSTED|^(ResourceExhausted|OutOfMemory)Error"
)
"""Torch's allocators, CUDA's libraries, JAX, TensorFlow and CuPy each say it in their own way."""
CODES_OWN_CUDA_ERROR = re.compile("device-side assert|captur")
LIST_OF_BACKENDS = re.compile(r" This could be because the operator doesn't exist.*", re.DOTALL)
DISTRIBUTIONS = {"sklearn": "scikit-learn", "PIL": "pillow", "cv2": "opencv-python", "yaml": "pyyaml"}


def failure(error: BaseException, plugins: Sequence[Plugin] = ()) -> Failure:
    """Describe an error. If no line of users' code raised it, a hook of one of `plugins` is blamed."""
    if isinstance(error, SyntaxError):
        error = syntax_mistake(error, "")
    if isinstance(error, RunFailed):
        return Failure("crash", error.message, error.detail)
    shown = own_traceback(error)
    file, line = innermost_own_line(shown)
    advice = advice_for(summary(error), [] if file else traceback.extract_tb(error.__traceback__))
    fix = f"{FIX}{advice.fix}\n" if advice else ""
    if not file and (blamed := _blamed(plugins, advice.hooks if advice else ())):
        name, file, line = blamed
        shown = f'It concerns {name}:\n  File "{file}", line {line}\n{shown}'
    if isinstance(error, InputError):
        fault = error.fault if error.file else Fault(error.code, file, line)
        return Failure("input", redacted(error.cause), error.fix, fault=fault)
    fault = Fault("", file, line)
    if isinstance(error, Unfit):
        return Failure("unfit", str(error), fault=fault)
    if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
        return Failure(
            "input",
            f"The module {error.name} is not installed{_place(error)}.",
            f"Install it wherever training runs: pip install {DISTRIBUTIONS.get(error.name, error.name)}",
            fault=Fault("missing_module", file, line),
        )
    if SPARSE.search(str(error)) and any(isinstance(plugin, IdeaDescription) for plugin in plugins):
        return Failure(
            "unfit", "sparse gradients, which one of its operations does not take", fix, fault=fault
        )
    kind: Literal["out_of_memory", "error"] = "out_of_memory" if lacks_memory(error) else "error"
    return Failure(kind, summary(error), shown + fix, fault=fault)


def _blamed(plugins: Sequence[Plugin], hooks: Sequence[str]) -> tuple[str, str, int | None] | None:
    """Return the name, the file and the line of the first of `hooks` that is defined, or else of a class.

    Ideas come before the track, since an idea's hook takes the place of the track's.
    """
    ordered = sorted(plugins, key=lambda plugin: not isinstance(plugin, IdeaDescription))
    codes = [plugin.code for plugin in ordered if plugin.code.class_name.isidentifier()]
    for hook in (*hooks, ""):
        for code in codes:
            if line := definition_line(code.main, code.class_name, hook, or_class=not hook):
                return ".".join(filter(None, (code.class_name, hook))), code.main.path, line
    return None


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
    first_line = LIST_OF_BACKENDS.sub("", redacted(str(error))).strip().partition("\n")[0]
    return f"{type(error).__name__}{': ' if first_line else ''}{first_line}"


def own_traceback(error: BaseException) -> str:
    """Return the traceback without raybench's own calls, from the first line of users' code if it has one."""
    report = traceback.TracebackException.from_exception(error)
    last = report.stack[-1] if report.stack else None
    parts = [report]
    while parts:
        part = parts.pop()
        parts += filter(None, (part.__cause__, part.__context__, *(part.exceptions or ())))
        calls = [call for call in part.stack if not _is_engine(call.filename)]
        own = (position for position, call in enumerate(calls) if is_users(call.filename))
        part.stack = traceback.StackSummary.from_list(calls[next(own, 0) :])
    text = LIST_OF_BACKENDS.sub("", "".join(report.format()))
    if last and not report.stack:
        # An error of raybench's own must still be traceable from a bug report.
        text = f"raybench found it in {Path(last.filename).name}, line {last.lineno}:\n{text}"
    return redacted(text)


def _is_engine(filename: str) -> bool:
    path = Path(filename)
    return is_engine(path) or path.name == "contextlib.py"


def _place(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(".py")]
    return f", and {frames[-1].filename} imports it on line {frames[-1].lineno}" if frames else ""
