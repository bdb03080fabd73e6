"""Formats the leaderboard as a Markdown or LaTeX table. The page shares its cells."""

import math
from collections.abc import Sequence

from raybench.analysis.sentences import probability
from raybench.report import escaping
from raybench.report.breakdowns import standalone_tables
from raybench.report.entries import Entry
from raybench.report.panels import NOTHING, TextTable
from raybench.report.scales import number_text, typeset
from raybench.report.scaling import scaling_tables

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


def _tables(entries: Sequence[Entry], note: str) -> list[TextTable]:
    leaderboard = TextTable(f"{EXPLANATION} {note}", HEADINGS, list(map(_cells, entries)), TEXT_COLUMNS)
    documents = [entry.document for entry in entries]
    return [leaderboard, *scaling_tables(documents), *standalone_tables(documents)]


def markdown(entries: Sequence[Entry], note: str) -> str:
    """Return the leaderboard and all that stands beside it as Markdown tables, each with its explanation."""
    leaderboard, *others = _tables(entries, note)
    # Unlike the leaderboard's, these explanations hold users' names.
    others = [table._replace(explanation=escaping.markdown(table.explanation)) for table in others]
    return "\n".join(map(_markdown, [leaderboard, *others]))


def _markdown(table: TextTable) -> str:
    rule = ["---"] * table.text_columns + ["---:"] * (len(table.headings) - table.text_columns)
    headings, *rows = ([escaping.markdown(cell) for cell in row] for row in (table.headings, *table.rows))
    return "".join(f"| {' | '.join(row)} |\n" for row in (headings, rule, *rows)) + f"\n{table.explanation}\n"


def latex(entries: Sequence[Entry], note: str) -> str:
    """Return the same tables as bare LaTeX. One too long for a page is a `longtable`."""
    return "\n".join(map(_latex, _tables(entries, note)))


def _latex(table: TextTable) -> str:
    kind = "longtable" if len(table.rows) > LONG_TABLE_ROWS else "tabular"

    def line(cells: Sequence[str]) -> str:
        text = " & ".join(map(escaping.latex, cells)).replace("×", r"$\times$")
        return text.replace("−", "$-$").replace("∞", r"$\infty$").replace(NOTHING, "--") + r" \\"

    columns = "l" * table.text_columns + "r" * (len(table.headings) - table.text_columns)
    lines = [
        rf"% Needs \usepackage{{booktabs{',longtable' if kind == 'longtable' else ''}}}.",
        f"% {escaping.one_line(table.explanation)}",
        rf"\begin{{{kind}}}{{{columns}}}",
        r"\toprule",
        line(table.headings),
        r"\midrule" + (r" \endhead" if kind == "longtable" else ""),
        *map(line, table.typeset_rows),
        r"\bottomrule",
        rf"\end{{{kind}}}",
    ]
    return "\n".join(lines) + "\n"
