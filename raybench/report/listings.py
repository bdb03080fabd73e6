"""Prepares the ideas' source code, as the lake recorded it, for the page."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import polars as pl
from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from raybench.lake import Lake
from raybench.plugins.description import SCRIPT

WHOLE_UP_TO_LINES = 80
HIGHLIGHTED_UP_TO = 200_000


@dataclass(frozen=True)
class File:
    """A source file, named without its folder."""

    name: str
    text: str

    @cached_property
    def lines(self) -> list[str]:
        return re.split(r"\r\n|\r|\n", self.text)

    @cached_property
    def classes(self) -> dict[str, str]:
        """The source of each top-level class, by its name."""
        try:
            nodes = [node for node in ast.parse(self.text).body if isinstance(node, ast.ClassDef)]
        except (SyntaxError, ValueError):
            return {}
        starts = (min([node.lineno, *(line.lineno for line in node.decorator_list)]) for node in nodes)
        return {
            node.name: "\n".join(self.lines[start - 1 : node.end_lineno])
            for node, start in zip(nodes, starts, strict=True)
        }


@dataclass(frozen=True)
class Listing:
    """The code to show for one arm from one file: an excerpt, a link to the whole file, or both."""

    name: str
    excerpt: str | None
    anchor: str | None
    """The link target of the whole file, or None if the excerpt is all of it."""


class Listings:
    """The listings of each arm. A long or shared file appears once, and each arm shows its class."""

    def __init__(self, lake: Lake, arm_ids: Iterable[str | None]) -> None:
        self.whole_files: dict[File, str] = {}
        self.of: dict[str, list[Listing]] = defaultdict(list)
        rows = (
            lake.sources.filter(pl.col("owner_id").is_in([arm_id for arm_id in arm_ids if arm_id]))
            .filter(pl.col("class_name") != SCRIPT)
            .sort("owner_id", "part", "module")
            .select("owner_id", "class_name", "module", "path", "text")
        )
        seen: dict[File, File] = {}
        for arm_id, class_name, module, path, text in rows.collect().iter_rows():
            # The folder is left out, since the page is for sharing.
            file = File(re.split(r"[/\\]", path or "source")[-1], text or "")
            listing = self._listing(seen.setdefault(file, file), None if module else class_name)
            if listing not in self.of[arm_id]:
                self.of[arm_id].append(listing)

    def _listing(self, file: File, class_name: str | None) -> Listing:
        if class_name and len(file.lines) <= WHOLE_UP_TO_LINES and len(file.classes) <= 2:
            return Listing(file.name, file.text, None)
        anchor = self.whole_files.setdefault(file, f"file.{len(self.whole_files) + 1}")
        return Listing(file.name, file.classes.get(class_name) if class_name else None, anchor)


def highlighted(code: str, language: str = "python") -> Markup:
    """Return code as HTML with syntax colours. Very long code is only escaped."""
    if len(code) > HIGHLIGHTED_UP_TO:
        return Markup.escape(code)
    marked = highlight(code, get_lexer_by_name(language), HtmlFormatter(nowrap=True))
    # Names, operators and punctuation take no colour, and are most of the markup.
    return Markup(re.sub(r'<span class="(?:n|nn|o|p|w)">([^<]*)</span>', r"\1", marked))
