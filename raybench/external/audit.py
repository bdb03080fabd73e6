"""Recomputes a report from its per-seed values, and lists its findings."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, get_args

from pydantic import ValidationError

from raybench import limits
from raybench.analysis import findings, sentences
from raybench.analysis.detectors import detect_findings
from raybench.analysis.document import (
    DIRECTIONS,
    NOT_JUDGED,
    BenchReport,
    Document,
    LookReport,
    SignatureReport,
)
from raybench.analysis.fields import Json, first_problem
from raybench.analysis.signature import NOT_APPLICABLE, conclude, status_of
from raybench.analysis.statistics import (
    adjusted_statistics,
    cost_ratio,
    plain_statistics,
    summarise_scores,
    v1_wording,
)
from raybench.errors import InputError
from raybench.external.mismatches import Mismatch, differences, in_copies, in_prose
from raybench.external.reports import Report, edges_of, read_reports, stated_document
from raybench.plugins.description import PredictionDescription, PredictionKind
from raybench.protocol.design import ALPHA
from raybench.protocol.looks import claim_of, p_value_of, shows_no_effect
from raybench.protocol.outcome import ROLES, Verdict, is_replicated
from raybench.stats.pairs import Pairs
from raybench.stats.signflip import EXACT_UP_TO
from raybench.stats.unpaired import Samples

MOST_V1_SEEDS = 1_000
SMALLEST_SAMPLED_ALPHA = 1e-8
"""Below this, an interval from random sign patterns would take hours."""
_VERDICT_FIELDS = {"practical_verdict", "worked", "system_verdict", "system_judged", "mechanism_ok"}


class Audit(NamedTuple):
    """A recomputed document, the file that it came from, and the stated values that differed."""

    document: Document
    source: str
    mismatches: list[Mismatch]

    def as_json(self) -> Json:
        """Return the document with two more keys, `source` and `mismatches`."""
        mismatches = [mismatch._asdict() for mismatch in self.mismatches]
        return {**self.document.as_json(), "source": self.source, "mismatches": mismatches}


def audit(*reports: str | os.PathLike[str], allow: Iterable[str] = ()) -> list[Json]:
    """Recompute reports from their per-seed values, and list their findings.

    Args:
        *reports: Files, or folders of files, that hold reports of protocol v1 or the output of
            `raybench sweep --json`. Text around the JSON is ignored.
        allow: The codes of blocking findings to lower to warnings.

    Returns:
        A dict for each report, with the keys of `raybench sweep --json`. Every statistic that follows from
        the per-seed values is recomputed. `mismatches` lists the stated values that differed, and `source`
        names the file.

    Raises:
        InputError: A file holds no report, or a report lacks what is needed to recompute it.
    """
    return [audited.as_json() for audited in audit_files(reports, allow)]


def audit_files(paths: Iterable[str | os.PathLike[str]], allow: Iterable[str]) -> list[Audit]:
    """Audit every report in these files and folders."""
    allowed = findings.known_codes(allow)
    return [audit_report(report, allowed) for report in read_reports(*paths)]


def audit_report(report: Report, allow: frozenset[str]) -> Audit:
    """Audit one report. The document that it returns holds the recomputed values."""
    stated = stated_document(report)
    document = _read(report, stated)
    if report.is_raybench and document.practical_verdict == NOT_JUDGED:
        return Audit(document, report.source, [])

    bench = document.bench_report
    if not report.is_raybench:
        bench.idea.name, bench.tuned_on = document.idea, "test"
        for arm in (bench.baseline, bench.idea):
            arm.edges = edges_of(arm)
    mismatches = list(_recompute(document, stated))
    found = detect_findings(document)
    # The stated means are replaced only now, because `arms_mixed` looks for one that is the other arm's.
    stated_arms = stated["bench_report"]["baseline"]["full"], stated["bench_report"]["idea"]
    for role, stated_scores, path in zip(ROLES, stated_arms, ("baseline.full", "idea"), strict=True):
        scores = summarise_scores(bench.scores(role).per_seed)
        mismatches += differences(stated_scores, scores.as_json(), path)
        bench.scores(role).update(scores)
    if not report.is_raybench:
        mismatches += (*in_copies(document), *in_prose(stated, document))
    if mismatches:
        found.append(findings.finding("figure_mismatch", _mismatch_message(mismatches)))

    # A report may excuse what its idea did, but not its own mistakes.
    allowed = allow | (set(bench.allowed) - {"figure_mismatch", "arms_mixed"})
    document.findings = findings.ranked(found, allowed)
    if disagreements := _settle_verdict_fields(document, stated, report.is_raybench):
        found.append(findings.finding("verdict_mismatch", _verdict_message(disagreements)))
        document.findings = findings.ranked(found, allowed)
    document.unchecked = findings.unchecked(document)
    document.summary = sentences.summary_of(document)
    return Audit(document, report.source, [*mismatches, *disagreements])


def _read(report: Report, stated: Json) -> Document:
    problem: str | None
    try:
        document = Document.model_validate(stated)
    except ValidationError as error:
        problem = first_problem(error)
    else:
        judged = not report.is_raybench or document.practical_verdict != NOT_JUDGED
        if (problem := _obstacle(document, judged)) is None:
            return document
    raise InputError(
        f"{report.source} cannot be audited: {problem}.",
        "Correct it from the report as it was first written.",
    )


def _obstacle(document: Document, judged: bool) -> str | None:
    """Return the first reason that a well-typed document cannot be recomputed, if there is one."""
    bench = document.bench_report
    comparison, arms = bench.comparison, (bench.baseline, bench.idea)
    if not document.idea or not bench.track:
        return "it names no idea or no track"
    if not judged:
        return None
    sizes = [len(bench.scores(role).per_seed) for role in ROLES]
    paired = bench.rules.paired
    most = limits.SEEDS.most if bench.rules.exact_test else MOST_V1_SEEDS
    blocks = {None if arm.test_blocks is None else len(arm.test_blocks) for arm in arms}
    has_direction = bench.metric_direction in DIRECTIONS.values()
    problems = {
        "it has no per_seed scores for the baseline": not sizes[0],
        "it has no per_seed scores for the idea": not sizes[1],
        f"the baseline has {sizes[0]} per_seed scores and the idea {sizes[1]}": sizes[0] != sizes[1]
        if paired
        else sum(sizes) < 3,
        f"it has {max(sizes):,} seeds, and the limit is {most:,}": max(sizes) > most,
        "no metric_direction says whether lower or higher is better": not has_direction,
        "its seeds are not one for each score": len(bench.seeds) not in (0, sizes[1]),
        "its test_blocks differ in number": len(blocks) > 1,
        "an edge names no number in best_cfg": any(
            not isinstance((arm.best_cfg or {}).get(knob), int | float) for arm in arms for knob in arm.edges
        ),
        "a prediction has an unknown kind, or unpaired values": any(
            p.kind not in get_args(PredictionKind) or not 0 < len(p.idea) == len(p.baseline) <= 64
            for p in bench.mechanism_signature.predictions
        ),
    }
    if bench.rules.corrects:
        looks, alpha = comparison.looks, comparison.alpha_adjusted or 0
        problems |= {
            "its practical_verdict is not one of raybench's": document.practical_verdict
            not in get_args(Verdict),
            "it lacks p_adjusted, alpha_adjusted or comparisons": comparison.p_adjusted is None
            or not 1e-12 < alpha < 1
            or (comparison.comparisons or 0) < 1
            or (comparison.replication or 0) < 0,
            "its alpha_adjusted is too small to recompute": paired
            and sizes[0] > EXACT_UP_TO
            and 0 < alpha < SMALLEST_SAMPLED_ALPHA,
            "it has no looks, or one with no seeds or no weight": not 0 < len(looks) <= 10
            or any(look.weight < 0 or look.n_seeds <= 0 or (paired and not look.weight) for look in looks),
            "a look has too few of the baseline's runs": not paired
            and any((look.n_baseline or 0) < 2 for look in looks),
        }
    return next((problem for problem, present in problems.items() if present), None)


def _pairs(bench: BenchReport, look: LookReport | None = None) -> Pairs | Samples:
    """Return all the scores, or those that one look saw."""
    baseline = bench.baseline.full.per_seed[: (look.n_baseline or look.n_seeds) if look else None]
    idea = bench.idea.per_seed[: look.n_seeds if look else None]
    arms = (bench.baseline, baseline), (bench.idea, idea)
    blocks = [[arm.test_blocks] * len(scores) for arm, scores in arms if arm.test_blocks is not None]
    return bench.rules.test(baseline, idea, bool(bench.lower_is_better), *blocks)


def _recompute(document: Document, stated: Json) -> Iterator[Mismatch]:
    """Replace the document's statistics, and yield the stated values that differed."""
    bench = document.bench_report
    comparison, pairs, rules = bench.comparison, _pairs(bench), bench.rules
    plain = plain_statistics(pairs, bench.seeds or range(pairs.n), rules)
    p_value, stated_p = plain.p_value or 0.0, comparison.p_value or -1
    # Whether ties reach the observed mean was up to rounding, so any answer between the two stands.
    if (
        isinstance(pairs, Pairs)
        and not rules.exact_test
        and pairs.p_value_v1(ties=False) <= stated_p <= p_value
    ):
        plain.p_value = p_value = stated_p
    decision: dict[str, Any] = {"comparisons": comparison.comparisons or 1, "margin": comparison.margin}
    if rules.corrects:
        yield from _verify_decision(document, pairs)
        decision.update(p_adjusted=comparison.p_adjusted, alpha=comparison.alpha_adjusted)
        decision.update(claim=comparison.claim, replication=comparison.replication)
    else:
        claim = "helps" if pairs.gain > 0 else "harms"
        withheld = claim == "helps" and plain.idea_diverges_more
        document.practical_verdict = claim if p_value < ALPHA and not withheld else "inconclusive"
        decision.update(p_adjusted=p_value, alpha=ALPHA)
    adjusted = adjusted_statistics(pairs, document.practical_verdict, rules, **decision)
    statistics = {**plain.as_json(), **adjusted.as_json()}
    if any(look.cross_check and look.n_seeds == pairs.n for look in comparison.looks):
        # This interval spans the cross-check's, whose scores are not in the report.
        adjusted.ci_adjusted = comparison.ci_adjusted
        del statistics["ci_adjusted"]

    comparison.update(plain, adjusted)
    comparison.replicated = is_replicated(
        document.practical_verdict, comparison.replication, bench.sampling == "fixed"
    )
    bench.n_seeds, bench.seeds = pairs.n, bench.seeds or list(range(pairs.n))
    bench.cost_ratio = cost_ratio(bench)
    recomputed = {
        "n_seeds": bench.n_seeds,
        "comparison": {**statistics, "replicated": comparison.replicated},
        "cost_ratio": bench.cost_ratio.as_json(),
        "mechanism_signature": _recompute_signature(bench.mechanism_signature),
    }
    for role in ROLES:
        tuned = (tried.per_seed for tried in bench.arm(role).sweep)
        sweep = [summarise_scores(scores).as_json() if scores else {} for scores in tuned]
        recomputed[role] = {"sweep": sweep} if sweep else {}
    yield from differences({k: v for k, v in stated["bench_report"].items() if v is not None}, recomputed, "")


def _verify_decision(document: Document, pairs: Pairs | Samples) -> Iterator[Mismatch]:
    """Hold a corrected verdict to its bounds. Its exact p-value rests on comparisons that are not here."""
    bench, verdict = document.bench_report, document.practical_verdict
    comparison = bench.comparison
    for position, look in enumerate(comparison.looks):
        n, path = look.n_seeds, f"comparison.looks[{position}]"
        whole = n == pairs.n
        # The margin and the blocks in a report are those of the look that it shows.
        known = whole or (pairs.test_set_error is None and comparison.claim != "no-worse")
        p_direct = look.p_direct
        if known and n <= pairs.n and (n <= EXACT_UP_TO or not bench.rules.paired):
            p_direct = p_value_of(_pairs(bench, look), comparison.claim, comparison.margin or 0.0)
            yield from differences(look.p_direct, p_direct, f"{path}.p_direct")
        p_cross_check = 1.0 if look.cut_short else look.cross_check.p_value if look.cross_check else 0.0
        yield from differences(look.p, max(look.p_direct, p_cross_check), f"{path}.p")
        if any(differences(look.p_direct, p_direct, "")):
            look.p_direct, look.p = p_direct, max(p_direct, p_cross_check)

    sequential = min(1.0, *(look.p_weighted for look in comparison.looks))
    # Holm's method holds a comparison to its share of between one and all of the sweep's comparisons.
    least, most = (
        bench.rules.alpha_shares(m, comparison.replication) for m in (1, comparison.comparisons or 1)
    )
    possible = min(max(comparison.p_adjusted or 0.0, least * sequential), most * sequential, 1.0)
    yield from differences(comparison.p_adjusted, possible, "comparison.p_adjusted")

    claim = claim_of(pairs, comparison.claim)
    # A claim is withheld if a later look contradicts the one that rejected.
    contradicted = any(look.p_weighted == sequential for look in comparison.looks[:-1])
    if possible > ALPHA or (contradicted and verdict == "inconclusive"):
        claim = "inconclusive"
    if verdict == "no effect":
        # Beyond the exact test, the sweep's sampled p-values may fall on the other side of the level.
        weight = comparison.looks[-1].weight * (1 if pairs.n <= EXACT_UP_TO else 1.2)
        if shows_no_effect(pairs, comparison.margin or 0.0, weight):
            claim = "no effect"
    yield from differences(verdict, claim, "practical_verdict")
    document.practical_verdict, comparison.p_adjusted = claim, possible


def _recompute_signature(signature: SignatureReport) -> Json:
    """Replace the signature's statuses, and return the new values. A free-form one stays as stated."""
    if signature.stated is not None:
        return {}
    for p in signature.predictions:
        prediction = PredictionDescription(**p.model_dump(include={"name", "kind", "low", "high", "sign"}))
        p.status = status_of(prediction, p.idea, p.baseline)[0]
        if p.baseline_status != NOT_APPLICABLE and p.kind != "contrast":
            p.baseline_status = status_of(prediction, p.baseline)[0]
    conclude(signature)
    return signature.model_dump(include={"status", "confirmed", "predictions"})


def _settle_verdict_fields(document: Document, stated: Json, is_raybench: bool) -> list[Mismatch]:
    """Set the verdict's fields, never more favourably than stated, and return the stated ones that differ."""
    document.derive_verdict_fields()
    expected = document.model_dump(include=_VERDICT_FIELDS)
    claims = {key: stated[key] for key in expected if stated.get(key) is not None}
    if not claims.get("worked", True):
        document.worked = False
    if not claims.get("mechanism_ok", True):
        document.mechanism_ok = 0
    signature = document.bench_report.mechanism_signature
    if signature.stated is not None and signature.status == "inconclusive" and not claims.get("worked"):
        claims.pop("worked", None)  # The writer may have taken "not confirmed" for refuted.
    found = list(differences(claims, expected, ""))
    if not found and not is_raybench and (verdict := claims.get("practical_verdict")) is not None:
        implied = {"verdict": v1_wording(verdict), "system_worked": verdict == "helps"}
        found += differences(stated["bench_report"]["comparison"], implied, "comparison")
    return found


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else f"{value:.9g}" if isinstance(value, float) else str(value)[:60]


def _some(mismatches: list[Mismatch], verb: str) -> str:
    shown = [f"{m.figure} is {_shown(m.stated)}, but {verb} {_shown(m.recomputed)}" for m in mismatches[:3]]
    more = len(mismatches) - len(shown)
    return "; ".join(shown) + (f"; and {more} more differ" if more else "")


def _mismatch_message(mismatches: list[Mismatch]) -> str:
    return (
        f"The stated {_some(mismatches, 'the per-seed values give')}. "
        "Find where that figure came from before you trust the rest."
    )


def _verdict_message(mismatches: list[Mismatch]) -> str:
    return (
        f"The stated {_some(mismatches, 'the other fields imply')}. Decide which is meant, "
        "and correct the other."
    )
