"""Puts numbers and lists into words, and writes a document's sentences from its statistics."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raybench.analysis.script_caveats import script_caveats
from raybench.plugins.space import RATES, is_whole_float
from raybench.protocol.design import ALPHA
from raybench.protocol.outcome import ROLES, Role
from raybench.stats.power import MOST_SEEDS, fewest_seeds

if TYPE_CHECKING:
    # Commands that only format a number import this module, and must not wait for pydantic.
    from raybench.analysis.document import ComparisonReport, Costs, Document, PlainStatistics, SignatureReport

_COST_WORDS = {
    "backward_passes": "backward passes",
    "seconds": "time",
    "flops": "arithmetic",
    "trained_examples": "examples trained on",
    "trainable_parameters": "trainable parameters",
}
_PARTS = {"trained_examples": "examples", "trainable_parameters": "parameters"}
"""Each of these costs is a part of another, and is named only where the two ratios differ."""


def number(value: float | None, signed: bool = False, digits: int = 4) -> str:
    """Format a number to `digits` significant digits. A missing one is "n/a"."""
    if value is None or math.isnan(value):
        return "n/a"
    if math.isinf(value):
        return "-inf" if value < 0 else "inf"
    sign = "+" if signed and value else ""
    return f"{value:{sign},.0f}" if 10**digits <= abs(value) < 1e9 else f"{value + 0.0:{sign}.{digits}g}"


def probability(p: float | None) -> str:
    """Format a p-value to two digits, or to more if it would round to exactly 0.05."""
    return next((text for n in range(2, 8) if (text := number(p, digits=n)) != "0.05"), "0.05")


def interval(ends: Sequence[float | None], digits: int = 3) -> str:
    """Format an interval as "low to high". An end that is None is unbounded."""
    low, high = ends
    if low is None and high is None:
        return "unbounded"
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    return f"{number(low, True, digits)} to {number(high, True, digits)}"


def listing(words: Sequence[str]) -> str:
    """Join words as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def some(items: Sequence[str], most: int = 5) -> str:
    """Join the first `most` items and count the rest, as in "a, b and 3 more"."""
    return listing([*items[:most], f"{len(items) - most:,} more"] if len(items) > most else items)


def counted(count: int, noun: str) -> str:
    """Put a count before a noun, as in "1 seed" and "8 seeds"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def config_text(config: Mapping[str, Any] | None) -> str:
    """Format a config as in "lr=0.01, momentum=0.9"."""
    knobs = [f"{knob}={_knob_text(knob, value)}" for knob, value in (config or {}).items()]
    return ", ".join(knobs) or "no knobs"


def _knob_text(knob: str, value: Any) -> str:
    """A whole float keeps its point, since 1.0 and 1 are different values of any knob but a rate."""
    if not isinstance(value, float):
        return str(value)
    return repr(value) if is_whole_float(value) and knob not in RATES else number(value)


def shortened(text: str, longest: int) -> str:
    """Cut text to at most `longest` characters, ending it with an ellipsis."""
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def error_line(error: str | None, longest: int = 200) -> str:
    """Return an error message on one line, cut to at most `longest` characters."""
    return shortened(" ".join((error or "").split()), longest)


def summary(
    verdict: str,
    comparison: ComparisonReport,
    metric: str,
    rerun: str = "--seeds {}",
    cost_ratio: Costs | None = None,
) -> str:
    """State a verdict in plain words. `rerun` is a template that says how to ask for more seeds."""
    delta, n = comparison.delta_mean, comparison.n_pairs
    margin = number(comparison.margin, digits=3)
    if verdict in ("helps", "harms"):
        if delta is None:
            often = "less" if verdict == "helps" else "more"
            return f"Diverges {often} often than the baseline: {_failures(comparison)}."
        share = comparison.delta_rel_pct
        size = number(abs(delta), digits=3) + ("" if share is None else f" ({number(abs(share), digits=3)}%)")
        better = f"better on {comparison.idea_wins} of {n} seeds"
        better = f"shown on {tested_on(comparison)}" if comparison.unpaired else better
        ending = ", and replicated on unused seeds" if comparison.replicated else ""
        return f"{'Lowers' if delta < 0 else 'Raises'} {metric} by {size}; {better}{ending}."
    if verdict == "no worse":
        cost = (
            f", with {costs}" if (costs := listing(_unequal_costs(cost_ratio) if cost_ratio else [])) else ""
        )
        return f"No worse than the baseline, to within the margin of {margin}{cost}."
    if verdict == "no effect":
        if not any(comparison.per_seed_diffs) and not _within_margin(comparison):
            return "Scores exactly as the baseline does on every seed."
        return f"Any change in {metric} is within the margin of ±{margin}."
    return f"{_why_inconclusive(comparison)}{_next_step(comparison, rerun)}."


def _within_margin(comparison: ComparisonReport) -> bool:
    """Return whether an unpaired test found no effect by its margin, and not by equal scores."""
    change = abs(comparison.delta_mean or 0.0)
    return bool(comparison.unpaired) and comparison.margin is not None and change < comparison.margin


def tested_on(comparison: PlainStatistics, pair: str = "paired seed") -> str:
    """Say what was tested, as in "8 paired seeds" or "2 runs against the baseline's 4"."""
    if comparison.unpaired:
        return (
            f"{counted(comparison.runs('idea'), 'run')} against the baseline's {comparison.runs('baseline')}"
        )
    return counted(comparison.n_pairs or 0, pair)


def divergences(comparison: PlainStatistics) -> str:
    """Count each arm's diverged runs, as in "1 of the idea's 2 and 0 of the baseline's 4"."""
    counts = (f"{getattr(comparison.failures, r)} of the {r}'s {comparison.runs(r)}" for r in ROLES[::-1])
    return " and ".join(counts)


def _failures(comparison: ComparisonReport) -> str:
    failures = comparison.failures
    if comparison.unpaired:
        idea, baseline = (f"{getattr(failures, role)} of {comparison.runs(role)}" for role in ROLES[::-1])
        return f"on {idea} runs against {baseline}"
    return f"on {failures.idea} of {comparison.n_pairs} seeds against {failures.baseline}"


def lacks_blocks(comparison: PlainStatistics) -> bool:
    """Return whether an interval is unbounded despite enough seeds, as when a test set's luck is unknown."""
    enough = (
        comparison.delta_mean is not None
        if comparison.unpaired
        else comparison.runs("idea") >= fewest_seeds(ALPHA)
    )
    return comparison.ci95[0] is None and enough


def _why_inconclusive(comparison: ComparisonReport) -> str:
    n = comparison.n_pairs or 0
    if comparison.step_size_only:
        return "The difference does not survive giving both arms the same step size and weight decay"
    if comparison.tuning_luck:
        return "The difference does not survive tuning the losing arm further"
    if comparison.idea_diverges_more:
        return f"No win is possible, as the idea diverged {_failures(comparison)}"
    if comparison.stop == "rejected":
        return "An earlier look showed a difference, but the later seeds do not bear it out"
    if comparison.delta_mean is None:
        return f"Too few runs finished to tell: the idea diverged {_failures(comparison)}"
    if comparison.unpaired and comparison.unpaired.sd is None:
        return (
            "Neither arm's score changed with the seed, so the noise is not known. Print it with more digits"
        )
    seen = comparison.mde80_adjusted
    if comparison.stop == "unfavourable":
        opening = "Stopped, as the mean favours the baseline and only wins were sought"
    elif comparison.stop == "budget":
        opening = "The budget ran out before a claim could be made"
    elif comparison.unpaired and comparison.stop == "futile":
        opening = f"Stopped after {counted(comparison.runs('idea'), 'run')}, as a win had become unlikely"
    elif comparison.claim == "no-worse":
        opening = f"Not shown to be within the margin of {number(comparison.margin, digits=3)}"
    else:
        opening = "No difference was shown"
    if lacks_blocks(comparison):
        return f"{opening}, since the metric exists on too few blocks of the test set. Shuffle or enlarge it"
    if comparison.unpaired:
        if (comparison.p_value or 1.0) < ALPHA and opening.startswith("No difference"):
            opening += " once the looks and the other ideas are allowed for"
        return f"{opening}; these runs would usually find a change of {number(seen, digits=2)}"
    if seen is None:
        fewest = fewest_seeds(comparison.alpha_adjusted or ALPHA)
        return f"{opening}; no result on {counted(n, 'seed')} could have, since that takes {fewest}"
    return f"{opening}; {n} seeds would usually find a change of {number(seen, digits=2)}"


def _next_step(comparison: ComparisonReport, rerun: str) -> str:
    needed = comparison.seeds_needed
    if needed is None or lacks_blocks(comparison) or comparison.stop == "budget":
        return ""
    effect = number(needed.effect, digits=2)
    if needed.seeds is not None and needed.effect == comparison.margin and comparison.claim != "better":
        return f". If the arms are equal, {rerun.format(needed.seeds)} would usually show it"
    if needed.seeds is not None:
        return f". To find {effect}, use {rerun.format(needed.seeds)}"
    remedy = (
        "a larger test set, not more seeds" if comparison.test_set_error else f"over {MOST_SEEDS:,} seeds"
    )
    return f". Finding {effect} takes {remedy}"


def metric_name(document: Document) -> str:
    """Return the name of the document's metric, or a stand-in if it has none."""
    return document.bench_report.metric or "the metric"


def summary_of(document: Document) -> str:
    """Return the `summary` of a judged document."""
    report = document.bench_report
    verdict, comparison = document.practical_verdict, report.comparison
    return summary(verdict, comparison, metric_name(document), cost_ratio=report.cost_ratio)


def write_sentences(document: Document) -> None:
    """Fill in a judged document's `summary`, `verdict`, `metrics` and `limitations`."""
    report = document.bench_report
    comparison, metric = report.comparison, metric_name(document)
    document.summary = summary_of(document)
    document.metrics.baseline, document.metrics.idea = (_arm(document, role) for role in ROLES)
    document.metrics.comparison = _comparison(comparison)
    document.metrics.cost = _cost(report.cost_ratio)
    document.metrics.mechanism = _mechanism(report.mechanism_signature)
    means = number(report.idea.mean), number(report.baseline.full.mean)
    sentences = [
        f"{document.idea} on {report.track}: {document.practical_verdict}.",
        document.summary,
        f"Mean test {metric} is {means[0]} against {means[1]} for {report.baseline.name}.",
        document.metrics.comparison,
    ]
    if (status := report.mechanism_signature.status) != "undeclared":
        sentences.append(f"Its signature is {status}.")
    if codes := document.blocking:
        sentences.append(f"Blocked by {listing(codes)}.")
    document.verdict = " ".join(sentences)
    document.limitations = " ".join(_limitations(document))


def _arm(document: Document, role: Role) -> str:
    arm, scores = document.bench_report.arm(role), document.bench_report.scores(role)
    seeds, failures = counted(len(scores.per_seed), "seed"), scores.per_seed.count(None)
    return (
        f"Mean test {metric_name(document)} {number(scores.mean)}, std {number(scores.std)}, on "
        f"{seeds}{f' of which {failures} diverged' if failures else ''}, with "
        f"{config_text(arm.best_cfg)} (the best of {counted(len(arm.sweep), 'config')})."
    )


def _comparison(comparison: ComparisonReport) -> str:
    p = f"p = {number(comparison.p_value, digits=3)}, adjusted {number(comparison.p_adjusted, digits=3)}"
    seeds = tested_on(comparison)
    if comparison.delta_mean is None:
        return f"Only signs could be tested, on {seeds} ({p})."
    change = number(comparison.delta_mean, signed=True)
    return f"The change is {change} on {seeds} (95% interval {interval(comparison.ci95)}; {p})."


def _cost(ratios: Costs) -> str:
    equal = listing([_COST_WORDS.get(key, key) for key, ratio in _named_ratios(ratios).items() if ratio == 1])
    parts = filter(None, [listing(_unequal_costs(ratios)), equal and f"the same {equal}"])
    costs = ", with ".join(parts)
    return f"Against the baseline, a run takes {costs}." if costs else "The cost is not known."


def _named_ratios(ratios: Costs) -> dict[str, float | None]:
    amounts = ratios.amounts()
    return {
        key: ratio for key, ratio in amounts.items() if key not in _PARTS or ratio != amounts[_PARTS[key]]
    }


def _unequal_costs(ratios: Costs) -> list[str]:
    unequal = {key: ratio for key, ratio in _named_ratios(ratios).items() if ratio not in (None, 1)}
    return [f"{number(ratio, digits=3)}× the {_COST_WORDS.get(key, key)}" for key, ratio in unequal.items()]


def _mechanism(signature: SignatureReport) -> str:
    lines = [f"{p.name}: {p.status}. {p.detail}" for p in signature.predictions]
    lines += [f"{p.name}: refuted earlier, and withdrawn. {p.detail}" for p in signature.withdrawn]
    return " ".join(lines) or "The idea declares no prediction."


def assumed(comparison: PlainStatistics) -> str:
    """Return what the test takes for granted, as the object of "assumes"."""
    if comparison.unpaired:
        return "roughly normal noise, of similar size in both arms"
    return "that differences are symmetric"


def assumptions(comparison: PlainStatistics) -> str:
    """Say what the test assumes, and, with this comparison's own numbers, that it can miss a rare blow-up."""
    worst, n = comparison.worst_seed, comparison.runs("idea")
    assert worst is not None
    outcome = "where a run diverged" if worst.diff is None else f"at {number(worst.diff, True, 3)}"
    return (
        f"The test assumes {assumed(comparison)}, so it can miss a rare blow-up: "
        f"{comparison.failures.idea or 'none'} in {counted(n, 'seed')} only bounds that rate below "
        f"{comparison.failure_rate_bound:.0%}. The idea's worst seed was {worst.seed}, {outcome}."
    )


def _limitations(document: Document) -> list[str]:
    report = document.bench_report
    comparison = report.comparison
    lines = [f"This holds for {report.model} on {report.track}, and says nothing of other models or tasks."]
    if report.sampling == "resplit":
        lines.append("Each seed splits one data set anew, so the verdict is about that data set.")
    if comparison.test_set_error is not None:
        error = number(comparison.test_set_error, digits=2)
        lines.append(f"Every seed shares one test set, whose luck adds a standard error of {error}.")
    lines.append(assumptions(comparison))
    if report.tuned_at:
        lines.append(
            f"Both arms were tuned at {config_text(report.tuned_at)}, which may favour other configs."
        )
    lines += [sentence for _, sentence in script_caveats(report)]
    for role in ROLES:
        if full := report.arm(role).sampled_from:
            lines.append(
                f"The {role} tried a sample of {len(report.arm(role).sweep)} of its {full:,} configs."
            )
    if report.rules.tunes_on_test:
        lines.append(
            "Protocol v1 chooses configs on the test split and corrects for nothing, which flatters ideas."
        )
    elif report.sampling == "fixed":
        lines.append(
            "The 5% error rate covers this sweep alone, and no replication on this test set covers more."
        )
    elif comparison.replication and report.sampling != "fresh":
        lines.append("A replication here has new seeds, but no new data.")
    elif not comparison.replication:
        lines.append("The 5% error rate covers this sweep alone; --replicate covers a whole lake.")
    for reason in dict.fromkeys(entry.reason for entry in document.unchecked):
        codes = [entry.code for entry in document.unchecked if entry.reason == reason]
        lines.append(f"Not checked for {listing(codes)}: {reason}.")
    return lines
