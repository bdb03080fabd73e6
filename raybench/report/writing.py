"""Writes a lake's verdicts as a page, tables and figures.

`import raybench` loads this, so that `rb.report` is the function and not the subpackage. Its heavy
imports therefore wait until it is called.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from raybench.errors import InputError
from raybench.report.saving import save

if TYPE_CHECKING:
    from raybench.lake.lake import Location

File = str | os.PathLike[str]

DEFAULT_OUTPUT = "raybench-report.html"
DEFAULT_TITLE = "Which ideas beat a tuned baseline?"
SUFFIXES = {".html": "html", ".htm": "html", ".md": "markdown", ".markdown": "markdown", ".tex": "latex"}
FIGURE_FORMATS = ("pdf", "png", "svg")


def report(
    lake: "Location" = None,
    *,
    output: File | Sequence[File] | None = None,
    figures: File | None = None,
    figure_format: str = "pdf",
    sweep: str | None = None,
    idea: str | Sequence[str] = (),
    track: str | Sequence[str] = (),
    title: str | None = None,
) -> list[Path]:
    """Write a lake's standing verdicts as a page, tables or figures.

    Args:
        lake: A `Lake`, a folder or an `s3://` address. The default is `RAYBENCH_LAKE`, or `./raybench-lake`.
        output: One or more files, each a page (`.html`) or a table (`.md`, `.tex`). With neither this nor
            `figures`, the page goes to `raybench-report.html`.
        figures: A folder in which to save each chart as a file.
        figure_format: `"pdf"`, `"png"` or `"svg"`.
        sweep: The start of a sweep's id, or `"last"`, to show that sweep's own verdicts instead.
        idea: The names of the ideas to keep. By default all are kept.
        track: The names of the tracks to keep. By default all are kept.
        title: The page's heading.

    Returns:
        The paths of the files that were written.

    Raises:
        InputError: The lake has no such verdicts, or a file's name does not say what to write.

    >>> report("results/lake", output=["report.html", "table.tex"], figures="figures")
    """
    from raybench.lake import Lake
    from raybench.report import page, tables
    from raybench.report.entries import add_curves, gather

    given = [output] if isinstance(output, str | os.PathLike) else list(output or ())
    paths = [Path(path).expanduser() for path in given or ([] if figures else [DEFAULT_OUTPUT])]
    for path in paths:
        if path.suffix.lower() not in SUFFIXES:
            raise InputError(f"The name {path} does not say what to write.", "End it in .html, .md or .tex.")
    if figure_format not in FIGURE_FORMATS:
        raise InputError(
            f"Figures cannot be {figure_format!r}.", f"Choose from: {', '.join(FIGURE_FORMATS)}."
        )

    lake = Lake(lake)
    entries, note = gather(lake, sweep=sweep, ideas=_names(idea), tracks=_names(track))
    forms = [SUFFIXES[path.suffix.lower()] for path in paths]
    if figures or "html" in forms:
        add_curves(lake, entries if figures else entries[: page.DETAILED])
    writers = {
        "html": lambda: page.page(lake, entries, note, title or DEFAULT_TITLE),
        "markdown": lambda: tables.markdown(entries, note),
        "latex": lambda: tables.latex(entries, note),
    }
    for path, form in zip(paths, forms, strict=True):
        save(path, writers[form]().encode(errors="backslashreplace"))
    if figures:
        from raybench.report.figures import write_figures

        paths += write_figures(entries, Path(figures).expanduser(), figure_format)
    return paths


def _names(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
