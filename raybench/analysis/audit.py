"""Recomputing a report from its per-seed values, and checking it."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from raybench import limits
from raybench.analysis import checks, findings, sentences
from raybench.analysis.document import (
    DIRECTIONS,
    NOT_JUDGED,
    Document,
    comparison_verdict,
    is_lower_better,
    scores_of,
    verdict_fields,
)
from raybench.analysis.figures import cost_ratio, decided_figures, plain_figures, score_figures
from raybench.analysis.mismatches import Mismatch, differences, in_copies, in_prose
from raybench.analysis.reports import Report, edges_of, read_reports, stated_document
from raybench.analysis.shape import DOCUMENT, Misshapen, conformed
from raybench.analysis.signature import NOT_APPLICABLE, overall, status_of
from raybench.errors import InputError
from raybench.plugins.description import PredictionDescription, PredictionKind
from raybench.protocol.design import ALPHA
from raybench.protocol.outcome import ROLES, WINS, Verdict
from raybench.stats.pairs import Pairs
from raybench.stats.signflip import EXACT_UP_TO

MOST_V1_SEEDS = 1_000
SMALLEST_SAMPLED_ALPHA = 1e-8
"""Below this, an interval from random sign patterns would take hours."""


def audit(*reports: str | os.PathLike[str], allow: Iterable[str] = ()) -> list[Document]:
    """Recompute each report in these files or folders, and list its findings.

    Each document has the keys of `raybench sweep --json`, with every figure that follows from the per-seed
    values recomputed. `mismatches` lists the stated ones that differed, and `source` names the file.
    """
    allowed = findings.known_codes(allow)
    return [audit_report(report, allowed) for report in read_reports(*reports)]


def audit_report(report: Report, allow: frozenset[str]) -> Document:
    stated = stated_document(report)
    try:
        document = conformed(stated, DOCUMENT)
        _check_parts(document, judged=not report.is_raybench or document["practical_verdict"] != NOT_JUDGED)
    except Misshapen as problem:
        raise InputError(
            f"{report.source} cannot be audited: {problem}.",
            "Correct it from the report as it was first written.",
        ) from None
    document.update(source=report.source, mismatches=[])
    if report.is_raybench and document["practical_verdict"] == NOT_JUDGED:
        return document

    bench = document["bench_report"]
    if not report.is_raybench:
        bench["idea"]["name"], bench["tuned_on"] = document["idea"], "test"
        for role in ROLES:
            bench[role]["edges"] = edges_of(bench[role])
    mismatches = list(_recompute(document, stated))
    found = checks.find(document)
    # Only now, since a check looks for a stated mean that belongs to the other arm.
    for role in ROLES:
        scores = score_figures(scores_of(document, role)["per_seed"])
        mismatches += differences(
            scores_of(stated, role), scores, "baseline.full" if role == "baseline" else role
        )
        scores_of(document, role).update(scores)
    if not report.is_raybench:
        mismatches += (*in_copies(document), *in_prose(stated, document))
    if mismatches:
        found.append(findings.finding("figure_mismatch", _figure_message(mismatches)))

    # A report may excuse what its idea did, but not its own mistakes.
    allowed = allow | (set(bench["allowed"]) - {"figure_mismatch", "arms_mixed"})
    document["findings"] = findings.ranked(found, allowed)
    if disagreements := _settle_verdict_fields(document, stated, report.is_raybench):
        found.append(findings.finding("verdict_mismatch", _verdict_message(disagreements)))
        document["findings"] = findings.ranked(found, allowed)
    document["mismatches"] = [mismatch._asdict() for mismatch in (*mismatches, *disagreements)]
    document["unchecked"] = findings.unchecked(document)
    document["summary"] = sentences.summary_of(document)
    return document


def _check_parts(document: Document, judged: bool) -> None:
    """What recomputing relies on, beyond each value's type."""
    bench = document["bench_report"]
    comparison, signature = bench["comparison"], bench["mechanism_signature"]
    if not document["idea"] or not bench["track"]:
        raise Misshapen("it names no idea or no track")
    if not judged:
        return
    sizes = [len(scores_of(document, role)["per_seed"]) for role in ROLES]
    most = MOST_V1_SEEDS if bench["bench_version"] == 1 else limits.SEEDS.most
    blocks = [bench[role]["test_blocks"] for role in ROLES]
    problems = {
        "it has no per_seed scores for the baseline": not sizes[0],
        "it has no per_seed scores for the idea": not sizes[1],
        f"the baseline has {sizes[0]} per_seed scores and the idea {sizes[1]}": sizes[0] != sizes[1],
        f"it has {sizes[0]:,} seeds, and the limit is {most:,}": sizes[0] > most,
        "no metric_direction says whether lower or higher is better": bench["metric_direction"]
        not in DIRECTIONS.values(),
        "its seeds are not one for each score": len(bench["seeds"]) not in (0, sizes[0]),
        "its test_blocks differ in number": len({None if b is None else len(b) for b in blocks}) > 1,
        "an edge names no number in best_cfg": any(
            not isinstance((bench[role]["best_cfg"] or {}).get(knob), int | float)
            for role in ROLES
            for knob in bench[role]["edges"]
        ),
        "a prediction has an unknown kind, or unpaired values": any(
            p["kind"] not in get_args(PredictionKind) or not 0 < len(p["idea"]) == len(p["baseline"]) <= 64
            for p in signature["predictions"]
        ),
    }
    if bench["bench_version"] != 1:
        looks = comparison["looks"]
        problems |= {
            "its practical_verdict is not one of raybench's": document["practical_verdict"]
            not in get_args(Verdict),
            "it lacks p_adjusted, alpha_adjusted or comparisons": comparison["p_adjusted"] is None
            or not 1e-12 < (comparison["alpha_adjusted"] or 0) < 1
            or (comparison["comparisons"] or 0) < 1
            or (comparison["replication"] or 0) < 0,
            "its alpha_adjusted is too small to recompute": sizes[0] > EXACT_UP_TO
            and 0 < (comparison["alpha_adjusted"] or 0) < SMALLEST_SAMPLED_ALPHA,
            "it has no looks, or one with no seeds or no weight": not 0 < len(looks) <= 10
            or any(look["weight"] <= 0 or look["n_seeds"] <= 0 for look in looks),
        }
    for problem in (problem for problem, present in problems.items() if present):
        raise Misshapen(problem)


def _pairs(document: Document, n: int | None = None) -> Pairs:
    bench = document["bench_report"]
    baseline, idea = (scores_of(document, role)["per_seed"][:n] for role in ROLES)
    blocks = [
        [bench[role]["test_blocks"]] * len(idea) for role in ROLES if bench[role]["test_blocks"] is not None
    ]
    return Pairs(baseline, idea, bool(is_lower_better(document)), *blocks)


def _recompute(document: Document, stated: Document) -> Iterator[Mismatch]:
    """Replace the document's comparison, and give the stated figures that differed."""
    bench, pairs = document["bench_report"], _pairs(document)
    comparison, v1 = bench["comparison"], bench["bench_version"] == 1
    figures = plain_figures(pairs, bench["seeds"] or range(pairs.n), v1=v1)
    if v1:
        # Whether ties reach the observed mean was up to rounding, so any answer between the two stands.
        if pairs.p_value_v1(ties=False) <= (comparison["p_value"] or -1) <= figures["p_value"]:
            figures["p_value"] = comparison["p_value"]
        claim = "helps" if pairs.gain > 0 else "harms"
        withheld = claim == "helps" and pairs.idea_failures > pairs.baseline_failures
        document["practical_verdict"] = (
            claim if figures["p_value"] < ALPHA and not withheld else "inconclusive"
        )
        decision = {
            "p_adjusted": figures["p_value"],
            "alpha": ALPHA,
            "comparisons": comparison["comparisons"] or 1,
        }
    else:
        yield from _check_decision(document, pairs)
        decision = {key: comparison[key] for key in ("p_adjusted", "comparisons", "claim", "replication")}
        decision["alpha"] = comparison["alpha_adjusted"]
    figures |= decided_figures(
        pairs, document["practical_verdict"], margin=comparison["margin"], v1=v1, **decision
    )
    if any(look["cross_check"] and look["n_seeds"] == pairs.n for look in comparison["looks"]):
        del figures["ci_adjusted"]  # it spans the cross-check's interval, whose scores are not in the report
    figures["replicated"] = bool(comparison["replication"]) and document["practical_verdict"] in WINS

    recomputed = {"n_seeds": pairs.n, "comparison": figures, "cost_ratio": cost_ratio(bench)}
    recomputed["mechanism_signature"] = _signature(bench["mechanism_signature"])
    for role in ROLES:
        sweep = [
            score_figures(tried["per_seed"]) if tried["per_seed"] else {} for tried in bench[role]["sweep"]
        ]
        recomputed[role] = {"sweep": sweep} if sweep else {}
    yield from differences({k: v for k, v in stated["bench_report"].items() if v is not None}, recomputed, "")
    bench.update(
        n_seeds=pairs.n, cost_ratio=recomputed["cost_ratio"], seeds=bench["seeds"] or list(range(pairs.n))
    )
    bench["mechanism_signature"].update(recomputed["mechanism_signature"])
    comparison.update(figures)


def _check_decision(document: Document, pairs: Pairs) -> Iterator[Mismatch]:
    """The default protocol's verdict rests on other comparisons too, so only its bounds can be checked."""
    comparison, verdict = document["bench_report"]["comparison"], document["practical_verdict"]
    for position, look in enumerate(comparison["looks"]):
        n, path = look["n_seeds"], f"comparison.looks[{position}]"
        whole = n == pairs.n
        if n <= min(pairs.n, EXACT_UP_TO) and (whole or pairs.test_set_error is None):
            if comparison["claim"] != "no-worse":
                yield from differences(look, {"p_direct": _pairs(document, n).p_value()}, path)
            elif whole and pairs.finite.any():
                yield from differences(
                    look, {"p_direct": pairs.p_no_worse(comparison["margin"] or 0.0)}, path
                )
        both = look["p_direct"], (look["cross_check"] or {}).get("p_value", 0.0)
        yield from differences(look, {"p": max(both)}, path)

    sequential = min(1.0, *(look["p"] / look["weight"] for look in comparison["looks"]))
    j, adjusted = comparison["replication"], comparison["p_adjusted"]
    least, most = (j * (j + 1),) * 2 if j else (1, comparison["comparisons"])
    possible = min(max(adjusted, least * sequential), most * sequential, 1.0)
    yield from differences(adjusted, possible, "comparison.p_adjusted")

    claim = "no worse" if comparison["claim"] == "no-worse" else "helps" if pairs.gain > 0 else "harms"
    fragile = pairs.idea_failures > pairs.baseline_failures
    # A claim is withheld if a later look contradicts the one that rejected.
    contradicted = any(look["p"] / look["weight"] == sequential for look in comparison["looks"][:-1])
    if possible > ALPHA or (fragile and claim in WINS) or (contradicted and verdict == "inconclusive"):
        claim = "inconclusive"
    if verdict == "no effect":
        weight = comparison["looks"][-1]["weight"]
        # Beyond the exact test, the sweep's sampled p-values may fall on the other side of the level.
        level = 2 * ALPHA * weight * (1 if pairs.n <= EXACT_UP_TO else 1.2)
        if pairs.all_zero or pairs.within(comparison["margin"] or 0.0, level):
            claim = verdict
    yield from differences(verdict, claim, "practical_verdict")
    document["practical_verdict"], comparison["p_adjusted"] = claim, possible


def _signature(signature: dict[str, Any]) -> dict[str, Any]:
    predictions = []
    for stated in signature["predictions"]:
        prediction = PredictionDescription(*(stated[key] for key in ("name", "kind", "low", "high", "sign")))
        statuses = {"status": status_of(prediction, stated["idea"], stated["baseline"])[0]}
        if stated["baseline_status"] != NOT_APPLICABLE and prediction.kind != "contrast":
            statuses["baseline_status"] = status_of(prediction, stated["baseline"])[0]
        predictions.append({**stated, **statuses})
    if "stated" in signature:
        return {}
    status = overall([prediction["status"] for prediction in predictions])
    return {"status": status, "confirmed": status == "confirmed", "predictions": predictions}


def _settle_verdict_fields(document: Document, stated: Document, is_raybench: bool) -> list[Mismatch]:
    """Set the verdict's fields, never more favourably than stated, and give the stated ones that differed."""
    verdict = document["practical_verdict"]
    expected = {"practical_verdict": verdict, **verdict_fields(document)}
    signature = document["bench_report"]["mechanism_signature"]
    claims = {key: stated[key] for key in expected if stated.get(key) is not None}
    document.update(expected)
    for key in ("worked", "mechanism_ok"):
        document[key] = expected[key] if claims.get(key, True) else type(expected[key])()
    if "stated" in signature and signature["status"] == "inconclusive" and not claims.get("worked"):
        claims.pop("worked", None)  # the writer may have taken "not confirmed" for refuted
    found = list(differences(claims, expected, ""))
    if not is_raybench and "practical_verdict" in claims:
        own = comparison_verdict(claims["practical_verdict"])
        wrong = differences(stated["bench_report"]["comparison"], own, "comparison")
        found += [] if found else wrong
    return found


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else f"{value:.9g}" if isinstance(value, float) else str(value)[:60]


def _some(mismatches: list[Mismatch], verb: str) -> str:
    shown = [f"{m.figure} is {_shown(m.stated)}, but {verb} {_shown(m.recomputed)}" for m in mismatches[:3]]
    more = len(mismatches) - len(shown)
    return "; ".join(shown) + (f"; and {more} more differ" if more else "")


def _figure_message(mismatches: list[Mismatch]) -> str:
    return (
        f"The stated {_some(mismatches, 'the per-seed values give')}. "
        "Find where that figure came from before you trust the rest."
    )


def _verdict_message(mismatches: list[Mismatch]) -> str:
    return (
        f"The stated {_some(mismatches, 'the other fields imply')}. Decide which is meant, "
        "and correct the other."
    )
