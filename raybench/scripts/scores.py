"""Reads a score, and the curve that led to it, from what a script prints."""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from raybench.errors import InputError

MOST_FURTHER_METRICS = 20
MOST_NAMES = 200
LONGEST_LINE = 20_000

ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x08")
BAR = re.compile(r".*(?:\d%\|.*?\|.*?\[.*?\]|\[\d+:\d+.*?(?:it/s|s/it).*?\]|\d+/\d+ +(?:\[[=>.]+\]|━+).*)")
"""A progress bar of tqdm, Keras or rich, up to its end."""
DIGITS = r"(?:\d{1,3}(?:,\d{3})+\.\d+|\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?(?![\d.]*[,.]?\d)"
"""A number that is not the start of a longer one, such as a version or one with a decimal comma."""
NUMBER = rf"[-+]?(?:{DIGITS}|(?:nan|inf(?:inity)?|null)\b)"
VALUE = rf"""['"]?(?:[ \t]*[:=│|][ \t]*|[ \t]+)['"]?(?:[a-z][\w.]*\(\[?)?(?P<value>{NUMBER})"""
"""What follows a name: a separator and a number, which may be quoted or wrapped as in `tensor(0.4)`."""
WORD = r"[^\W\d][\w/.@-]*"
PAIR = re.compile(rf"(?<![\w/.@-])(?P<name>{WORD}(?: {WORD}){{0,2}}?){VALUE}", re.IGNORECASE)
EXTREMES = "best|min|max|minimum|maximum|lowest|highest"
OTHER_STATISTICS = f"{EXTREMES}|prev|previous|old|initial|target|running|smoothed|ema|avg|std"
SPLITS = r"train|training|val|valid|validation|eval|test"
COUNTERS = ("step", "global_step", "iter", "iteration", "epoch")

Curves = dict[str, list[tuple[int, float]]]


def settled(line: str) -> str:
    """Return what stays of a line that was redrawn with carriage returns, or nothing if it is progress."""
    *earlier, last = ESCAPES.sub("", line).removesuffix("\r").split("\r")
    previous = next((part for part in reversed(earlier) if part), "")
    shapes = [re.sub(r"[\d\s.+-]", "", part) for part in (previous, last)]
    return "" if shapes[0] == shapes[1] and line.startswith("\r") else last


def _number(text: str) -> float:
    """Strict writers of JSON turn NaN into null."""
    return math.nan if text.lower().endswith("null") else float(text.replace(",", ""))


def compiled_regex(pattern: str) -> re.Pattern[str]:
    """Compile `--metric-regex`, whose one group is the score."""
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise InputError(f"--metric-regex is not a regular expression: {error}.", "Correct it.") from None
    if regex.groups != 1:
        raise InputError(
            f"--metric-regex has {regex.groups} groups.",
            r"Put just the number in brackets, as in 'loss (\S+)'.",
        )
    return regex


def _matched_by(regex: re.Pattern[str], by_name: re.Pattern[str], line: str) -> list[str]:
    """Return the numbers that start at a regex's group, which may have left out an exponent or a NaN."""
    groups = ((found[1], line[found.start(1) :]) for found in regex.finditer(line) if found[1])
    texts = [whole[0] if (whole := re.match(NUMBER, rest, re.I)) else group for group, rest in groups]
    named = (found["value"] for found in by_name.finditer(line) if not found["qualifier"])
    return texts + [text for text in list(named)[-1:] if not math.isfinite(_number(text))]


class ScoreReader:
    """Collects each value that is printed for some metrics, and the other numbers on those lines.

    A name counts only as a whole, and not in a progress bar or in a line of the script's own source. With
    `regex`, the first metric is whatever that matches, anywhere.
    """

    def __init__(
        self, metrics: list[str], regex: str | None = None, source_lines: Collection[str] = ()
    ) -> None:
        self.curves: Curves = {}
        self.names: dict[str, None] = {}
        """Every name that was printed with a number, for the message about a wrong one."""
        self.in_progress_bar = False
        self._regex = compiled_regex(regex) if regex else None
        self._patterns = {metric: self._pattern(metric) for metric in metrics}
        self._source = tuple(
            line.strip() for line in source_lines if any(p.search(line) for p in self._patterns.values())
        )

    @staticmethod
    def _pattern(metric: str) -> re.Pattern[str]:
        qualifiers = f"(?:{OTHER_STATISTICS}):?"
        if not re.match(f"(?i:{SPLITS})(?![a-z])", metric):
            qualifiers += f"|(?:{SPLITS})(?: set)?"
        name = r"[ \t]+".join(map(re.escape, metric.split()))
        return re.compile(rf"(?P<qualifier>\b(?:{qualifiers}) +)?(?<![\w/.@-]){name}{VALUE}", re.IGNORECASE)

    def read(self, raw: str) -> dict[str, float]:
        """Take one line, and return the values that it adds to the curves."""
        raw = raw.replace("\N{MINUS SIGN}", "-")
        line = settled(raw)[-LONGEST_LINE:]
        line = line[bar.end() :] if (bar := BAR.match(line)) else line
        if "\r" in raw.rstrip("\r"):  # A score may be printed right after a counter that is being redrawn.
            line = re.sub(rf"(?<=\d)(?={'|'.join(map(re.escape, self._patterns))})", " ", line)
        if line.strip().endswith(self._source):
            return {}
        found = dict(self._metrics_in(line, raw))
        if not found and len(self.names) >= MOST_NAMES:
            return {}
        pairs = {pair["name"]: _number(pair["value"]) for pair in PAIR.finditer(line)}
        self.names |= dict.fromkeys(pairs)
        if not found:
            self.in_progress_bar |= line != raw and any(p.search(raw) for p in self._patterns.values())
            return {}
        counters = {name.lower().rpartition(" ")[2]: value for name, value in pairs.items()}
        step = next((counters[name] for name in COUNTERS if counters.get(name, 0.5) % 1 == 0), None)
        for name, value in pairs.items():
            is_known = name.lower().endswith((*COUNTERS, *map(str.lower, self._patterns)))
            if not is_known and (name in self.curves or len(self.curves) < MOST_FURTHER_METRICS):
                found[name] = value
        for name, value in found.items():
            points = self.curves.setdefault(name, [])
            last = points[-1][0] if points else 0
            points.append((int(step) if step is not None and last <= step < 2**62 else last + 1, value))
        return found

    def _metrics_in(self, line: str, raw: str) -> Iterator[tuple[str, float]]:
        for position, (metric, pattern) in enumerate(self._patterns.items()):
            if self._regex and position == 0:
                texts = _matched_by(self._regex, pattern, ESCAPES.sub("", raw))
            else:
                texts = [found["value"] for found in pattern.finditer(line) if not found["qualifier"]]
            for text in texts:
                with suppress(ValueError):
                    yield metric, _number(text)

    def last(self, metric: str) -> float | None:
        return self.curves[metric][-1][1] if metric in self.curves else None


def numbers_in_file(path: Path, shown: str) -> dict[str, float]:
    """Return the numbers in a JSON file. A nested key is named by its path, as in `eval.loss`."""
    try:
        return dict(_leaves(json.loads(path.read_bytes()), ""))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"The run wrote {shown}, but it is not JSON: {error}.",
            'Write one object, as in {"val_loss": 0.41}.',
        ) from None


def _leaves(value: Any, name: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{name}.{key}" if name else key)
    elif isinstance(value, list):
        for item in value:  # Of a history, the last entry counts.
            yield from _leaves(item, name)
    elif value is None:  # Strict writers turn NaN into null.
        yield name, math.nan
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield name, float(value)
    elif isinstance(value, str) and re.fullmatch(NUMBER, value.strip(), re.IGNORECASE):
        yield name, _number(value)
