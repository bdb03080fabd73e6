"""Formats a sweep's verdicts for the terminal. Lines are rich `Text`, so users' words are never markup."""

import shutil
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from raybench.analysis.document import (
    NOT_JUDGED,
    BenchReport,
    BudgetReport,
    ComparisonReport,
    Costs,
    Document,
    read_documents,
)
from raybench.analysis.fields import Json
from raybench.analysis.script_caveats import script_caveats
from raybench.analysis.sentences import (
    assumed,
    config_text,
    counted,
    error_line,
    interval,
    listing,
    number,
    probability,
    some,
    tested_on,
)
from raybench.protocol.outcome import ROLES, WINS
from raybench.report import breakdowns, scaling
from raybench.report.escaping import one_line
from raybench.report.panels import Panel, TextTable
from raybench.report.progress import Status

COLOURS = {"helps": "green", "no worse": "green", "harms": "red", NOT_JUDGED: "magenta"}
SEVERITY_COLOURS = {"blocking": "bold red", "warning": "yellow", "note": "dim"}
ORDER = ("helps", "no worse", "harms", "no effect", "inconclusive", NOT_JUDGED)
IN_FULL = 8
"""Beyond this many verdicts, only wins are shown in full. The table has them all."""
LOST_CONFIGS_SHOWN = 5
WIDEST = 110

Lines = Iterator[Text]


def show(*parts: Iterable[Text], stderr: bool = False) -> None:
    """Print lines, with a replacement for any character that the terminal cannot encode."""
    console = Console(stderr=stderr, soft_wrap=True, highlight=False)
    encoding = console.encoding
    for line in (line for part in parts for line in part):
        line.plain = line.plain.encode(encoding, "replace").decode(encoding)
        console.print(line)


def as_text(lines: Iterable[Text]) -> str:
    """Join lines into plain text, without their colours."""
    return "\n".join(line.plain for line in lines)


def verdicts(given: Sequence[Document | Json], *, ladders: bool = True) -> Lines:
    """Yield the verdicts in full, then the failures, and then a table if there are several documents."""
    documents = read_documents(given)
    judged = [document for document in documents if document.system_judged]
    for document in judged:
        if len(judged) <= IN_FULL or document.practical_verdict in WINS or document.bench_report.ablation:
            yield from _verdict(document)
    yield from failures(documents)
    if len(documents) > 1:
        yield from _table(documents)
        yield from _across_tracks([d for d in documents if not d.bench_report.ladder])
        yield from track_lines(documents)
        if speedups := scaling.speedup_table(documents):
            yield Text("Speed-ups", "bold")
            yield from _text_table(speedups)
    if ladders:
        yield from ladder_lines(documents)


def track_lines(documents: Sequence[Document]) -> Lines:
    """Yield the one answer of each idea that was judged on several tracks."""
    for panel in breakdowns.track_panels(documents):
        yield from _panel(panel)


def _panel(panel: Panel) -> Lines:
    colour = {"good": "green", "bad": "red", "warn": "yellow"}.get(panel.ink, "")
    yield Text.assemble((one_line(panel.heading), "bold"), ": ", (panel.word, f"bold {colour}"))
    yield from _wrapped(panel.sentence)
    yield from _text_table(panel.table)


def ladder_lines(documents: Sequence[Document]) -> Lines:
    """Yield the sentence and the table of each ladder that these documents stand on."""
    for ladder in scaling.ladders_in(documents):
        yield Text.assemble((one_line(ladder.heading), "bold"), ": ", (ladder.word, "bold"))
        yield from _wrapped(ladder.report.sentence)
        yield from _text_table(scaling.rung_table(ladder.report))


def failures(documents: Sequence[Document | Json]) -> Lines:
    """Yield why ideas were not judged. Ideas that failed in the same way share one entry."""
    alike = defaultdict(list)
    for document in read_documents(documents):
        if document.failure:
            alike[document.bench_report.track, document.summary, document.failure.detail].append(document)
    for (track, summary, detail), failed in alike.items():
        names = [document.idea or "" for document in failed]
        yield _heading(some(names), track, failed[0])
        yield from _wrapped(summary)
        yield from (Text(f"  {one_line(line.expandtabs())}") for line in detail.splitlines())
        yield Text()


def footer(status: Status, lake: str) -> Lines:
    """Yield the line that counts the runs that were trained and those that came from the lake."""
    runs = f"{counted(status.trained, 'run')} trained, {status.cached:,} from the lake"
    yield Text(f"{runs} at {one_line(lake)}", "dim")


def dry_run(plan: Json) -> Lines:
    """Yield the arms, the grids and the number of runs of a sweep that has not been started."""
    for comparison in plan["comparisons"]:
        done = " (decided from the lake)" if comparison["decided"] else ""
        yield Text(one_line(f"{comparison['idea']['name']} on {comparison['track']}{done}"), "bold")
        for role in ROLES:
            arm = comparison[role]
            grid = "; ".join(f"{knob} {_axis(axis)}" for knob, axis in arm["grid"].items()) or "no knobs"
            if role == "idea" and comparison["inherited"]:
                grid += f"; the baseline's best {listing(comparison['inherited'])}"
            yield from _labelled(role, f"{counted(arm['configs'], 'config')}: {grid}")
        if parts := listing(comparison["parts"]):
            left_out = f"{parts} are left out in turn, on {plan['ablation_seeds']} seeds"
            yield from _labelled("parts", f"{left_out}. Of a stack's configs, only the promising are tried.")
        if comparison["looks"] != plan["looks"]:
            yield from _labelled("looks", f"at {listing(list(map(str, comparison['looks'])))} seeds")
    runs = plan["runs"]
    yield Text()
    tuning = counted(plan["tuning_seeds"], "tuning seed") if plan["tuning_seeds"] else "No tuning"
    looks = f"{listing(list(map(str, plan['looks'])))} seeds"
    if plan["baseline_looks"] != plan["looks"]:
        looks += f", against the baseline's {listing(list(map(str, plan['baseline_looks'])))}"
    is_race = plan["protocol"] == "lean" and plan["tuning_seeds"] > 1
    yield Text(f"{'Up to ' * is_race}{tuning}, then looks at {looks}.")
    to_train = f"{runs['least']:,} to {runs['most']:,}" if runs["most"] else "none"
    yield Text(f"Runs: {runs['cached']:,} in the lake, {to_train} to train.")
    if runs["most"] and (hours := plan["hours"]):
        least, most, each = (number(hours[key], digits=2) for key in ("least", "most", "run"))
        yield Text(f"Device hours: {least} to {most}, at up to {each} a run.")
    if plan["budget"]:
        yield Text(f"Budget: {_spending(BudgetReport(**plan['budget']))}.")
    yield from (Text(f"Warning: {one_line(warning)}", "yellow") for warning in plan["warnings"])


def _spending(budget: BudgetReport) -> str:
    runs = f"{budget.runs:,} of {budget.max_runs:,} runs" if budget.max_runs else counted(budget.runs, "run")
    hours = number(budget.hours, digits=3) + (f" of {budget.max_hours:g}" if budget.max_hours else "")
    return f"{runs} and {hours} device hours spent"


def _axis(axis: Any) -> str:
    if isinstance(axis, dict):
        return f"{axis['low']:g} to {axis['high']:g} ({axis['scale']})"
    values = [number(value) if isinstance(value, float) else str(value) for value in axis]
    return ", ".join(values if len(values) <= 8 else [*values[:6], "...", values[-1]])


def _verdict(document: Document) -> Lines:
    report = document.bench_report
    comparison, signature = report.comparison, report.mechanism_signature
    yield _heading(document.idea or "", report.track, document)
    yield from _wrapped(document.summary)
    for role in ROLES:
        arm, mean = report.arm(role), number(report.scores(role).mean)
        name = f"{arm.name} with " if role == "baseline" and arm.name != role else ""
        tuned = f"{name}{config_text(arm.best_cfg)}; best of {len(arm.sweep)}"
        tuned += f" at {config_text(report.tuned_at)}" if report.tuned_at and len(arm.sweep) > 1 else ""
        yield from _labelled(role, f"{report.metric} {mean} ({tuned})")
    change = number(comparison.delta_mean, signed=True, digits=3)
    yield from _labelled(
        "change", f"{change}, 95% interval {interval(comparison.ci95)} ({report.metric_direction})"
    )
    p_values = f"{probability(comparison.p_value)}, adjusted {probability(comparison.p_adjusted)}"
    yield from _labelled("p", f"{p_values}, on {tested_on(comparison)}")
    if comparison.unpaired:
        noise = number(comparison.unpaired.sd, digits=2)
        yield from _labelled("assumes", f"{assumed(comparison)} (sd {noise} a run)")
    yield from _labelled("cost", _cost(report.cost_ratio))
    for label, sentence in scaling.speedup_lines(comparison.speedup):
        yield from _labelled(label, sentence)
    if report.budget:
        yield from _labelled("budget", _spending(report.budget))
    if document.practical_verdict in WINS:
        yield from _labelled("risk", _risk(comparison))
    if signature.status != "undeclared":
        each = "; ".join(
            [f"{p.name}: {p.status}{', but no evidence' if p.flaw else ''}" for p in signature.predictions]
            + [f"{p.name}: refuted earlier" for p in signature.withdrawn]
        )
        yield from _labelled("signature", f"{signature.status} ({each})")
    yield from _lost_configs(report)
    for label, sentence in script_caveats(report):
        yield from _labelled(label, sentence, "dim")
    if covers := _covers(report):
        yield from _labelled("covers", covers, "dim")
    if reason := report.idea.engine_reason:
        yield from _labelled("engine", f"reference loop: {reason}", "dim")
    if unchecked := document.unchecked:
        yield from _labelled("unchecked", ", ".join(entry.code for entry in unchecked), "dim")
    for finding in document.findings:
        severity = finding.severity
        yield from _labelled(severity, f"{finding.code}: {finding.message}", SEVERITY_COLOURS[severity])
    yield Text()
    for panel in breakdowns.verdict_panels(document):
        yield from _panel(panel)


def _lost_configs(report: BenchReport) -> Lines:
    for role in ROLES:
        lost = report.arm(role).lost_configs
        for tried in lost[:LOST_CONFIGS_SHOWN]:
            yield from _labelled("lost", f"{role} at {config_text(tried.cfg)}: {error_line(tried.error)}")
        if more := len(lost[LOST_CONFIGS_SHOWN:]):
            yield from _labelled("lost", f"{more:,} more of the {role}'s configs, which --json lists")


def _heading(idea: str, track: str | None, document: Document) -> Text:
    return Text.assemble((one_line(f"{idea} on {track}" if track else idea), "bold"), ": ", _word(document))


def _word(document: Document) -> Text:
    verdict = document.practical_verdict
    word = Text(verdict, f"bold {COLOURS.get(verdict, '')}")
    if document.bench_report.comparison.replicated:
        word.append(", replicated")
    if codes := document.blocking:
        word.append(f", blocked by {listing(codes)}", SEVERITY_COLOURS["blocking"])
    return word


def _cost(cost_ratio: Costs) -> str:
    ratios = cost_ratio.amounts()
    words = {
        "steps": "steps",
        "backward_passes": "backward passes",
        "flops": "arithmetic",
        "parameters": "parameters",
        "seconds": "time",
    }
    known = [f"{word} {ratios[key]:.3g}×" for key, word in words.items() if ratios[key] is not None]
    return ", ".join(known) or "not known"


def _risk(comparison: ComparisonReport) -> str:
    worst = comparison.worst_seed
    assert worst is not None
    change = "diverged" if worst.diff is None else number(worst.diff, True, 3)
    bound = f"{comparison.failure_rate_bound:.0%}"
    return f"worst seed {worst.seed} ({change}); blow-ups on up to {bound} of seeds could have gone unseen"


def _covers(report: BenchReport) -> str:
    if report.sampling == "fixed":
        allows = "allows" if report.rules.exact_test else "does not allow"
        return f"one fixed test set, whose own luck the p-value {allows} for"
    return "new splits of this one data set, not new data" if report.sampling == "resplit" else ""


def wins_first(documents: Sequence[Document]) -> list[Document]:
    """Sort documents by their verdict, with wins first and ideas that were not judged last."""
    return sorted(documents, key=lambda document: ORDER.index(document.practical_verdict))


def statistic_cells(document: Document) -> list[str]:
    """Return a table's cells for both means, the change, its interval, the adjusted p and the seeds."""
    if not document.system_judged:
        return [""] * 6
    comparison = document.bench_report.comparison
    return [
        *(number(document.bench_report.scores(role).mean) for role in ROLES),
        number(comparison.delta_mean, True, 3),
        interval(comparison.ci95),
        probability(comparison.p_adjusted),
        str(comparison.runs("idea")),
    ]


def _table(documents: Sequence[Document]) -> Lines:
    titles = ("idea", "track", "baseline", "idea", "change", "95% interval", "adj. p", "seeds", "verdict")
    rows = [[Text(title, "dim") for title in titles]]
    for document in wins_first(documents):
        names = [one_line(document.idea or ""), one_line(document.bench_report.track or "")]
        rows.append([*map(Text, [*names, *statistic_cells(document)]), _word(document)])
    if len({row[1].plain for row in rows[1:]} - {""}) < 2:
        rows = [[row[0], *row[2:]] for row in rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        for cell, width in zip(row[:-1], widths, strict=False):
            cell.pad_right(width - cell.cell_len)
        yield Text("  ").join(row)
    if len(documents) > IN_FULL:
        counts = Counter(document.practical_verdict for document in documents)
        totals = ", ".join(f"{counts[verdict]} {verdict}" for verdict in ORDER if counts[verdict])
        yield Text(f"\n{totals}. `raybench report` shows each in full.")
    yield Text()


def _text_table(table: TextTable) -> Lines:
    rows = [[Text(one_line(cell)) for cell in row] for row in (table.headings, *table.rows)]
    for position, column in enumerate(zip(*rows, strict=True)):
        width = max(cell.cell_len for cell in column)
        for cell in column:
            cell.align("left" if position < table.text_columns else "right", width)
    for position, row in enumerate(rows):
        yield Text("  ", "" if position else "dim") + Text("  ").join(row)
    yield from _wrapped(table.explanation, style="dim")
    yield Text()


def _across_tracks(documents: Sequence[Document]) -> Lines:
    tracks: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for document in documents:
        tracks[document.idea or ""][document.practical_verdict].append(document.bench_report.track or "")
    if len(tracks) < len(documents):
        for idea, found in tracks.items():
            clauses = [f"{verdict} on {listing(found[verdict])}" for verdict in ORDER if verdict in found]
            yield Text.assemble((one_line(idea), "bold"), one_line(f": {'; '.join(clauses)}."))
        yield Text()


def _labelled(label: str, text: str, style: str = "") -> Lines:
    return _wrapped(text, f"  {label:<10} ", style)


def _wrapped(text: str, opening: str = "  ", style: str = "") -> Lines:
    width = max(60, min(shutil.get_terminal_size((WIDEST, 0)).columns, WIDEST))
    lines = textwrap.wrap(
        one_line(" ".join(text.split("\n"))),
        width,
        initial_indent=opening,
        subsequent_indent=" " * len(opening),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return (Text(line, style) for line in lines)
