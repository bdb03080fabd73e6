"""The detectors of faults in how the arms were tuned."""

from collections import defaultdict
from typing import Any

from raybench.analysis import coincidences
from raybench.analysis.detectors.registry import both_arms, detector
from raybench.analysis.document import ArmReport, Document, Finding
from raybench.analysis.findings import finding
from raybench.analysis.sentences import config_text, counted, listing, number, some
from raybench.plugins.space import canonical
from raybench.protocol.outcome import ROLES, WINS, Role

FEWEST_TWINS = 3
"""Fewer tuning scores than this can equal the baseline's by chance."""


@detector
def step_size_only(document: Document) -> str | None:
    if not document.bench_report.comparison.step_size_only:
        return None
    return (
        "The gap did not hold once the losing arm ran at the winner's step size and weight decay. "
        "Treat it as a matter of tuning, not of the idea."
    )


@detector
def tuning_luck(document: Document) -> str | None:
    comparison = document.bench_report.comparison
    races = [look.cross_check for look in comparison.looks if look.cross_check]
    races = [check for check in races if check.kind == "best shot"]
    if not (comparison.tuning_luck and races):
        return None
    return (
        f"The gap did not hold once the {races[-1].loser} ran at {config_text(races[-1].cfg)}, which did "
        "about as well in tuning as its first choice. Tune with a finer --grid or more --tune-seeds."
    )


@detector
def configs_lost(document: Document) -> str | None:
    # A winner's own lost configs could only have made it win by more.
    if document.practical_verdict not in (*WINS, "harms"):
        return None
    loser: Role = "idea" if document.practical_verdict == "harms" else "baseline"
    arm = document.bench_report.arm(loser)
    if not (lost := arm.lost_configs):
        return None
    names = some([f"({config_text(tried.cfg)})" for tried in lost])
    return (
        f"The {loser} lost {len(lost):,} of its {counted(len(arm.sweep), 'config')} to errors while tuning: "
        f"{names}. It might have done better with one of them, so fix the error and run the sweep again."
    )


@detector
def idea_inactive(document: Document) -> Finding | None:
    baseline, idea = both_arms(document)
    scores = baseline.full.per_seed[: len(idea.per_seed)]
    identical = idea.per_seed == scores and any(score is not None for score in scores)
    if identical or _tunes_as_the_baseline(baseline, idea):
        advice = (
            "Its change may never have run. Look for a cache that both arms load, or an absolute path."
            if document.bench_report.script
            else "Check that its hooks run, and that its knobs reach values at which it acts."
        )
        return finding(
            "idea_inactive",
            f"The idea scores exactly as the baseline does at the same config. {advice}",
            "blocking" if document.practical_verdict in WINS else None,
        )
    return None


def _tunes_as_the_baseline(baseline: ArmReport, idea: ArmReport) -> bool:
    """Compare tuning scores, since an inactive idea's final runs differ if its chosen rate does."""
    scores = {canonical(tried.cfg): tried.per_seed for tried in baseline.sweep if tried.error is None}
    shared = baseline.best_cfg or {}
    twins = [
        (tried.per_seed, scores.get(canonical({knob: tried.cfg.get(knob) for knob in shared})))
        for tried in idea.sweep
    ]
    scored = [pair for own, twin in twins if twin and any(own) for pair in zip(own, twin, strict=False)]
    return len(scored) >= FEWEST_TWINS and all(own == twin for own, twin in scored)


@detector
def dead_knob(document: Document) -> str | None:
    # A value that makes a config fail has an effect, so a lost config counts as a result of its own.
    tried = [entry for entry in document.bench_report.idea.sweep if entry.mean is not None or entry.error]
    keys = [canonical(entry.cfg) for entry in tried]
    # A race gives its leaders more seeds, so only those that all configs have are compared.
    shared = min((len(entry.per_seed) for entry in tried), default=0)
    dead = []
    for knob in dict.fromkeys(knob for entry in tried for knob in entry.cfg):
        groups: dict[str, dict[str, tuple[Any, ...]]] = defaultdict(dict)
        for key, entry in zip(keys, tried, strict=True):
            others = canonical({**entry.cfg, knob: None})
            groups[others][key] = () if entry.error else (*entry.per_seed[:shared],) or (entry.mean,)
        varied = [set(group.values()) for group in groups.values() if len(group) > 1 and any(group.values())]
        if varied and all(len(results) == 1 for results in varied):
            dead.append(knob)
    if not dead:
        return None
    return (
        f"No value of {listing(dead)} changed any score. Read it from run.hp, widen its range, or remove it."
    )


@detector
def baseline_at_grid_edge(document: Document) -> str | None:
    return _edge(document, "baseline", "a better baseline")


@detector
def idea_at_grid_edge(document: Document) -> str | None:
    return _edge(document, "idea", "a better one")


def _edge(document: Document, role: Role, beyond: str) -> str | None:
    arm = document.bench_report.arm(role)
    values = [f"{knob}={number((arm.best_cfg or {})[knob])}" for knob in arm.edges]
    if not values:
        return None
    return (
        f"The {role}'s best config is at the edge of its grid ({', '.join(values)}). "
        f"Widen the grid, since {beyond} may lie beyond."
    )


@detector
def tuned_on_final_seeds(document: Document) -> str | None:
    report = document.bench_report
    if report.tuning_seeds:
        shared = len(set(report.tuning_seeds) & set(report.seeds))
    else:
        means = {role: coincidences.leading_means(report.scores(role).per_seed) for role in ROLES}
        shared = max(
            (
                coincidences.leading_count(tried.mean, means[role]) or 0
                for role in ROLES
                for tried in report.arm(role).sweep
            ),
            default=0,
        )
    if not shared:
        return None
    return (
        f"Configs were chosen on {shared} of the {report.n_seeds} final scores, which flatters the arm "
        "with more configs. Tune on validation data and other seeds, as the default protocol does."
    )
