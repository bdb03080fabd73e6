"""The C compiler that builds the native kernel of lanes. The driver asks about it too, without torch."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from raybench.cache import cache_folder, recall, remember
from raybench.ids import digest

FLAGS = ("-O2", "-fno-math-errno", "-fno-strict-aliasing", "-ffp-contract=fast", "-shared", "-fPIC", "-w")
TUNING = ("-march=native",) if platform.machine() in ("x86_64", "AMD64") else ()
SECONDS_TO_BUILD = 120
SAMPLE = (
    "#include <math.h>\n#include <stdint.h>\n#include <string.h>\ndouble f(double x) { return erf(x); }\n"
)


class BuildFailed(Exception):
    """The compiler could not build a library. The message is its complaint."""


def command() -> list[str] | None:
    """Return `$CC` or `cc` as a command, if there is such a program."""
    name, *flags = shlex.split(os.environ.get("CC", "")) or ["cc"]
    program = shutil.which(name)
    return [program, *flags] if program else None


def identity() -> str:
    """Identify what the compiler would build here. Machines with different processors may share a home."""
    compiler = command()
    changed = compiler and os.stat(compiler[0]).st_mtime
    return digest(compiler, changed, FLAGS, platform.machine(), about_processor("flags", "Features"))


def about_processor(*names: str) -> str:
    """Return the first of these facts that Linux gives about the processor, or else its architecture."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(names):
                return line.partition(":")[2].strip()
    return platform.machine()


def build(source: Path, library: Path) -> None:
    """Compile one file into a shared library."""
    if not (compiler := command()):
        raise BuildFailed("there is no C compiler")
    words = [*compiler, *FLAGS, *TUNING, str(source), "-o", str(library), "-lm"]
    try:
        done = subprocess.run(words, capture_output=True, errors="replace", timeout=SECONDS_TO_BUILD)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildFailed(str(error)) from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        raise BuildFailed(next((line for line in lines if "error" in line), lines[-1]))


def why_broken() -> str | None:
    """Return why the compiler cannot build a small library that loads, or None if it can."""
    return _try_a_build(digest("compiler works", identity(), platform.node()))


@cache
def _try_a_build(key: str) -> str | None:
    if recall(key):
        return None
    error: Exception | None = None
    for parent in (None, cache_folder()):  # Either may be mounted noexec.
        try:
            with tempfile.TemporaryDirectory(dir=parent) as folder:
                Path(folder, "sample.c").write_text(SAMPLE)
                build(Path(folder, "sample.c"), Path(folder, "sample.so"))
                ctypes.CDLL(str(Path(folder, "sample.so")))
        except BuildFailed as failed:
            return str(failed).replace(f"{folder}/", "")
        except OSError as failed:
            error = error or failed
        else:
            remember(key, True)
            return None
    return str(error)
