"""A first file, which runs as it is written."""

import keyword
import os
import re
import shlex
from pathlib import Path

from raybench.builtin_files import builtin_files
from raybench.errors import InputError, suggest

TEMPLATES = {"idea": "idea.py", "track": "track.py", "trainer": "trainer.py", "study": "study.toml"}


def new(kind: str, path: str | os.PathLike[str] | None = None) -> Path:
    """Write an `idea`, a `track`, a `trainer` or a `study`, named after its file. Nothing is overwritten.

    >>> rb.sweep(rb.new("idea", "ideas/grad_noise.py"))
    """
    if kind not in TEMPLATES:
        raise InputError(f"There is no template for {kind!r}.", suggest(kind, TEMPLATES))
    template = Path(__file__).with_name("templates") / TEMPLATES[kind]
    given = os.fspath(path or "")
    file = Path(given).expanduser()
    if not given or given.endswith(os.sep) or os.path.isdir(file):
        file /= f"my_{kind}"
    if file.suffix.lower() != template.suffix:
        file = file.with_name(file.name + template.suffix)
    words = re.findall(r"[^\W_]+", file.stem)
    name = "".join(word[0].upper() + word[1:] for word in words)
    if kind in ("idea", "track") and (not name.isidentifier() or keyword.iskeyword(name) or name == "Tensor"):
        raise InputError(f"{file.stem!r} cannot name a class.", "Start it with a letter, as in grad_noise.")
    if kind == "idea" and (file.stem in builtin_files("interventions") or name == "Baseline"):
        raise InputError(
            f"{file.stem} is the name of a built-in.", f"Choose another, such as my_{file.stem}."
        )
    text = re.sub(r"\bMy(Idea|Track)\b", name, template.read_text("utf-8"))
    if file.name.isprintable():
        text = text.replace(f"my_{kind}{template.suffix}", shlex.quote(file.name))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as written:
            written.write(text)
    except OSError as error:
        if os.path.lexists(file):
            raise InputError(
                f"{file} exists already, and is left as it is.", "Choose another name."
            ) from None
        raise InputError(f"{file} cannot be written: {error.strerror}.", "Check the path.") from None
    return file
