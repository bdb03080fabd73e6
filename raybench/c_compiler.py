"""The C compiler that builds the native kernel of lanes. The driver asks for it too, without torch."""

import os
import shlex
import shutil


def c_compiler() -> list[str] | None:
    """`$CC` or `cc` as a command, if there is such a program."""
    name, *flags = shlex.split(os.environ.get("CC", "")) or ["cc"]
    program = shutil.which(name)
    return [program, *flags] if program else None
