"""Escapes users' text for each kind of output. The templates escape HTML themselves."""

import itertools
import re

_INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.I)
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these would be read as arguments of the `\\` before it.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


def one_line(text: str) -> str:
    """Spell out line breaks, terminal escapes and changes of writing direction."""
    return _INVISIBLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def spreadsheet(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula and not _NUMBER.fullmatch(text) else text


def markdown(text: str) -> str:
    """Escape text for a cell of a Markdown table."""
    # An underscore inside a word is no emphasis, and snake_case names read better without backslashes.
    return re.sub(
        r"[\\`*\[\]<>|&~$#!@]|:(?! )|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", r"\\\g<0>", one_line(text)
    )


def latex(text: str) -> str:
    """Escape text for a cell of a LaTeX table."""
    return "".join(_LATEX.get(character, character) for character in one_line(text))


class Slugs:
    """A source of names that are safe for files and links, and distinct even where case is ignored."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def new(self, text: str) -> str:
        """Return a safe name for this text, different from every earlier one."""
        stem = re.sub(r"[^a-z0-9_+]+", "-", text.lower())[:80].strip("-") or "unnamed"
        numbered = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
        slug = next(slug for slug in numbered if slug not in self._taken)
        self._taken.add(slug)
        return slug
