"""Finds stated values that do not follow from a report's per-seed values."""

import math
import operator
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from raybench.analysis.coincidences import is_coarse, number_lists
from raybench.analysis.document import Document
from raybench.analysis.fields import Json
from raybench.plugins.space import is_number
from raybench.protocol.outcome import ROLES

_NUMBER = r"([-+−]?\d+\.\d+(?:e[-+]?\d+)?|[-+−]?\d+e[-+]?\d+)"
_IS = r"\s*(?:=|:|\bwas\b|\bis\b|\bof\b)?\s*"
_METRIC = r"\b(?:mse|rmse|mae|loss|accuracy)"
_ALIASES = {"permutation_p_value": "p_value", "permutation_p": "p_value", "paired_delta": "delta_mean"}


class Mismatch(NamedTuple):
    """A stated value that differs from the recomputed one. `figure` is its path in the report."""

    figure: str
    stated: Any
    recomputed: Any


def differences(stated: Any, recomputed: Any, path: str) -> Iterator[Mismatch]:
    """Yield each place where two JSON values disagree. A key that is not stated is skipped."""
    if isinstance(stated, Mapping) and isinstance(recomputed, Mapping):
        for key in (key for key in recomputed if key in stated):
            yield from differences(stated[key], recomputed[key], f"{path}.{key}".lstrip("."))
    elif isinstance(stated, list) and isinstance(recomputed, list):
        if len(stated) != len(recomputed):
            yield Mismatch(f"the length of {path}", len(stated), len(recomputed))
        else:
            for position, (one, other) in enumerate(zip(stated, recomputed, strict=True)):
                yield from differences(one, other, f"{path}[{position}]")
    elif not (
        _agrees(stated, recomputed) if is_number(stated) and is_number(recomputed) else stated == recomputed
    ):
        yield Mismatch(path, stated, recomputed)


def _agrees(stated: float, recomputed: float) -> bool:
    """Return whether they agree to float32's precision, or after rounding to three digits or more."""
    if math.isclose(stated, recomputed, rel_tol=1e-6, abs_tol=1e-15):
        return True
    if not stated or isinstance(recomputed, int):
        return False
    printed = Decimal(repr(stated)).normalize()
    last_place = min(int(printed.as_tuple().exponent), printed.adjusted() - 2)
    return abs(stated - recomputed) <= 0.5000001 * 10.0**last_place


def in_copies(document: Document) -> Iterator[Mismatch]:
    """Yield the scores that differ, where a v1 signature repeats nearly all of an arm's final scores."""
    stated = document.bench_report.mechanism_signature.stated
    arms = [document.bench_report.scores(role).per_seed for role in ROLES]
    for name, values in number_lists(stated, ""):
        for scores in arms if values not in arms else ():
            equal = sum(map(operator.eq, values, scores))
            if len(values) == len(scores) and equal > 0.8 * len(scores) and not is_coarse(scores):
                yield from differences(values, scores, f"mechanism_signature.{name}")


def in_prose(stated: Json, document: Document) -> Iterator[Mismatch]:
    """Yield the wrong numbers in `verdict` and `metrics`, among those whose label leaves no doubt."""
    report, metrics = document.bench_report, stated.get("metrics") or {}
    comparison, scores = report.comparison, {role: report.scores(role) for role in ROLES}
    by_key = {
        **comparison.as_json(),
        **{f"{role}_mean": scores[role].mean for role in ROLES},
        **{f"{role}_std": scores[role].std for role in ROLES},
    }
    for key, value in metrics.items():
        if is_number(value) and is_number(recomputed := by_key.get(_ALIASES.get(key, key))):
            yield from differences(value, recomputed, f"metrics.{key}")

    texts = {"verdict": stated.get("verdict"), **{f"metrics.{key}": text for key, text in metrics.items()}}
    tuning = [tried.mean for role in ROLES for tried in report.arm(role).sweep]
    means = [scores[role].mean for role in ROLES]
    for path, text in texts.items():
        if not isinstance(text, str) or re.search("mechanism|signature|math", path):
            continue
        delta = comparison.delta_mean
        yield from _quoted(
            path,
            text,
            rf"\b(?:permutation_)?p(?:[_ -]value)?\s*=\s*{_NUMBER}",
            [comparison.p_value, comparison.p_exact],
        )
        yield from _quoted(
            path, text, rf"\b(?:paired[_ ]|, |with )?delta(?:_mean)?\s*=?\s*(?=[-+−]){_NUMBER}", [delta]
        )
        yield from _quoted(path, text, r"\bidea_wins\s*=\s*(\d+)", [comparison.idea_wins])
        for own in (scores[role] for role in ROLES if path == f"metrics.{role}"):
            yield from _quoted(
                path, text, rf"(?:\b(?:full_)?mean|{_METRIC}){_IS}{_NUMBER}", [own.mean, *tuning]
            )
            yield from _quoted(path, text, rf"(?:\b(?:full_)?std{_IS}|±\s*){_NUMBER}", [own.std])
            for listed in re.findall(r"per[-_ ]seed\s*=\s*\[([^\]]*)\]", text):
                quoted = re.findall(_NUMBER, listed)
                if len(quoted) == own.n:
                    for position, (one, score) in enumerate(zip(quoted, own.per_seed, strict=True)):
                        yield from _quoted(f"{path}, seed {position},", one, _NUMBER, [score])
        for sentence in re.split(r"\.\s", text) if path == "verdict" else ():
            if "delta" in sentence:
                versus = rf"{_NUMBER}(?: for the \w+)? (?:versus|vs\.?) {_NUMBER}"
                alone = rf"{_METRIC}{_IS}{_NUMBER}(?!\d|(?: for the \w+)? v)"
                yield from _quoted(path, sentence, f"{versus}|{alone}", means)


def _quoted(path: str, text: str, pattern: str, candidates: list[float | None]) -> Iterator[Mismatch]:
    known = [value for value in candidates if value is not None]
    for match in re.finditer(pattern, text, re.IGNORECASE):
        if text[match.end() : match.end() + 1] == "%" or not known:
            continue
        for quoted in filter(None, match.groups()):
            printed = Decimal(quoted.replace("−", "-"))
            closest = min(known, key=lambda value: abs(value - float(printed)))
            # A whole unit in the last place, since a writer may cut digits off and not round them.
            unit = float(Decimal(1).scaleb(max(-300, min(0, int(printed.as_tuple().exponent)))))
            if abs(closest - float(printed)) > max(0.999 * unit, 1e-6 * abs(closest)):
                yield Mismatch(f"{match[0].strip(', ')[:60]!r} in {path}", quoted, closest)
