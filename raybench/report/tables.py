"""Formats the leaderboard as a Markdown or LaTeX table. The page shares its cells."""

import math
from collections.abc import Sequence

from raybench.analysis.sentences import probability
from raybench.report import escaping
from raybench.report.entries import Entry
from raybench.report.scales import number_text, typeset

HEADINGS = (
    "Idea",
    "Track",
    "Verdict",
    "Baseline",
    "With idea",
    "Gain",
    "95% interval",
    "Adjusted p",
    "Seeds",
)
TEXT_COLUMNS = 3
EXPLANATION = (
    "Gain is the change in the mean test metric as a share of the tuned baseline's, positive when the idea "
    "is better. The interval is plain; the verdict rests on the adjusted p."
)
LONG_TABLE_ROWS = 35
NOTHING = "–"


def percent(value: float | None, missing: str = NOTHING) -> str:
    """Format a percentage with its sign, or return `missing` for None."""
    if value is None:
        return missing
    digits = 2 if abs(value) < 10 else 3
    size = (
        f"{abs(value):#.{digits}g}".rstrip(".") if 0.001 <= abs(value) < 999 else number_text(abs(value), 3)
    )
    return f"{'+' if value > 0 else '−' if value < 0 else ''}{size}%"


def interval(entry: Entry, key: str = "ci95") -> str:
    """Format `ci95` or `ci_adjusted` as gains over the baseline, in percent."""
    if entry.row["gain_pct"] is None:
        return NOTHING
    low, high = entry.gain_interval(key)
    return f"{percent(low, '−∞')} to {percent(high, '+∞')}"


def p_value(value: float | None) -> str:
    """Format a p-value, or return a dash for None."""
    return NOTHING if value is None else typeset(probability(value))


def means(entry: Entry) -> tuple[str, str]:
    """Format both arms' means, with enough digits to show that they differ."""
    baseline, idea = entry.row["baseline_mean"], entry.row["idea_mean"]
    digits = 4
    if baseline and idea and baseline != idea:
        digits = min(8, max(4, 2 + math.ceil(math.log10(abs(baseline)) - math.log10(abs(idea - baseline)))))

    def text(mean: float | None) -> str:
        if mean is None:
            return NOTHING
        return (
            f"{mean:#.{digits}g}".replace("-", "−") if 1e-4 <= abs(mean) < 999 else number_text(mean, digits)
        )

    return text(baseline), text(idea)


def _cells(entry: Entry) -> list[str]:
    row = entry.row
    return [
        entry.contender,
        row["track"],
        row["verdict"] + (f" ({', '.join(entry.caveats)})" if entry.caveats else ""),
        *means(entry),
        percent(row["gain_pct"]),
        interval(entry),
        p_value(row["p_adjusted"]),
        str(row["n_seeds"] or NOTHING),
    ]


def markdown(entries: Sequence[Entry], note: str) -> str:
    """Return the leaderboard as a Markdown table, followed by its explanation and `note`."""
    rule = ["---"] * TEXT_COLUMNS + ["---:"] * (len(HEADINGS) - TEXT_COLUMNS)
    rows = [HEADINGS, rule, *([escaping.markdown(cell) for cell in _cells(entry)] for entry in entries)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{EXPLANATION} {note}\n"


def latex(entries: Sequence[Entry], note: str) -> str:
    """Return the leaderboard as a bare LaTeX table. One too long for a page is a `longtable`."""
    kind = "longtable" if len(entries) > LONG_TABLE_ROWS else "tabular"

    def line(cells: Sequence[str]) -> str:
        text = " & ".join(map(escaping.latex, cells))
        return text.replace("−", "$-$").replace("∞", r"$\infty$").replace(NOTHING, "--") + r" \\"

    lines = [
        rf"% Needs \usepackage{{booktabs{',longtable' if kind == 'longtable' else ''}}}.",
        f"% {EXPLANATION}",
        f"% {note}",
        rf"\begin{{{kind}}}{{{'l' * TEXT_COLUMNS}{'r' * (len(HEADINGS) - TEXT_COLUMNS)}}}",
        r"\toprule",
        line(HEADINGS),
        r"\midrule" + (r" \endhead" if kind == "longtable" else ""),
        *(line(_cells(entry)) for entry in entries),
        r"\bottomrule",
        rf"\end{{{kind}}}",
    ]
    return "\n".join(lines) + "\n"
