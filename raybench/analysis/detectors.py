"""The detectors of findings, which a sweep, `audit` and `compare` all run on their documents.

A detector is named after its finding's code. It returns None if there is nothing to report, a message for a
finding of the usual severity, or a `Finding` of another severity. `docs/findings.md` describes each.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from raybench.analysis import coincidences
from raybench.analysis.document import ArmReport, BaselineReport, Document, Finding, IdeaReport
from raybench.analysis.findings import finding
from raybench.analysis.sentences import config_text, counted, lacks_blocks, listing, number, some
from raybench.plugins.space import canonical
from raybench.protocol.outcome import ROLES, WINS, Role

Detector = Callable[[Document], str | Finding | None]
_DETECTORS: dict[str, Detector] = {}
_BUDGET_SLACK = {
    **dict.fromkeys(("steps", "examples", "trained_examples", "backward_passes"), 1e-9),
    "flops": 0.1,
}
"""By how much each of the idea's costs may exceed the baseline's without a finding."""


def detect_findings(document: Document) -> list[Finding]:
    """Run every detector on a judged document, and return the findings that they raise."""
    results = ((code, detector(document)) for code, detector in _DETECTORS.items())
    return [finding(code, found) if isinstance(found, str) else found for code, found in results if found]


def _detector(detector: Detector) -> Detector:
    _DETECTORS[detector.__name__] = detector
    return detector


def _arms(document: Document) -> tuple[BaselineReport, IdeaReport]:
    return document.bench_report.baseline, document.bench_report.idea


@_detector
def arms_mixed(document: Document) -> str | None:
    value = coincidences.borrowed_value(document)
    return (
        value
        and f"The baseline's {value} is also the idea's. Run both arms again, and keep their results apart."
    )


@_detector
def changes_protected(document: Document) -> str | None:
    script = document.bench_report.script
    if not (script and script.protected_changed):
        return None
    return (
        f"The idea changes {some(script.protected_changed)}, which --protect names, so the arms may not "
        "be scored "
        "alike. Undo that change, or make it in the baseline too."
    )


@_detector
def seeds_not_set(document: Document) -> str | None:
    script = document.bench_report.script
    if not script or script.seeding != "none":
        return None
    return (
        "The command has no {seed}, and raybench could not reach its generators. If any has a fixed "
        "seed, its "
        "luck repeats in every run and can pass for a gain. Put {seed} in the command or in --env."
    )


@_detector
def reads_validation(document: Document) -> Finding | None:
    baseline, idea = _arms(document)
    if not idea.read_validation:
        return None
    if baseline.read_validation:
        message = "Both arms use the validation split in training. Check that the idea takes no more from it."
        return finding("reads_validation", message, "warning")
    return finding(
        "reads_validation",
        "The idea uses the validation split in training, and the baseline does not. "
        "Hold out part of run.train instead, or give the baseline the same use with --baseline.",
    )


@_detector
def reads_other_rows(document: Document) -> Finding | None:
    baseline, idea = _arms(document)
    if not idea.reads_other_rows:
        return None
    if baseline.reads_other_rows:
        message = (
            "On both arms, a held-out row's prediction depends on the other rows of its batch. "
            "Check that the idea takes no more from them."
        )
        return finding("reads_other_rows", message, "warning")
    return finding(
        "reads_other_rows",
        "The idea's prediction for a held-out row depends on other held-out rows, which can give its target "
        "away. Predict each row from its own input, and take any statistics from run.train.",
    )


@_detector
def extra_data(document: Document) -> str | None:
    baseline, idea = _arms(document)
    if not (own := [name for name in idea.data_sources if name not in baseline.data_sources]):
        return None
    return (
        f"The idea takes labelled data from {some(own)}, which the baseline does not get. "
        "Use only run.train, or give both arms the data in the track."
    )


@_detector
def unequal_budget(document: Document) -> Finding | None:
    baseline, idea = _arms(document)
    ratios = document.bench_report.cost_ratio.amounts()
    own, theirs = idea.cost.amounts(), baseline.cost.amounts()
    more = [key for key, slack in _BUDGET_SLACK.items() if (ratios[key] or 0) > 1 + slack]
    # Examples that are only looked at, as for a mean or a curriculum, buy no training.
    trained = "trained_examples" if baseline.cost.trained_examples else "examples"
    severe = "steps" in more or trained in more
    if own["trained_examples"] == own["examples"] and "examples" in more:
        more = [key for key in more if key != "trained_examples"]
    excess = [f"{number(own[key])} {key.replace('_', ' ')} against {number(theirs[key])}" for key in more]
    if len(idea.sweep) > len(baseline.sweep):
        excess.append(f"{counted(len(idea.sweep), 'config')} against {len(baseline.sweep)}")
    if not excess:
        return None
    fix = (
        "Give the baseline as much, or accept it with --allow unequal_budget."
        if severe
        else ("Weigh any gain against a baseline that is given as much.")
    )
    message = f"The idea gets more than the baseline: {listing(excess)}. {fix}"
    return finding("unequal_budget", message, "blocking" if severe else "warning")


@_detector
def step_size_only(document: Document) -> str | None:
    if not document.bench_report.comparison.step_size_only:
        return None
    return (
        "The gap did not hold once the losing arm ran at the winner's step size and weight decay. "
        "Treat it as a matter of tuning, not of the idea."
    )


@_detector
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


@_detector
def diverged(document: Document) -> str | None:
    comparison = document.bench_report.comparison
    counts = [f"the {role} on {count}" for role in ROLES if (count := getattr(comparison.failures, role))]
    if not counts:
        return None
    return (
        f"Runs diverged: {listing(counts)} of {comparison.n_pairs} seeds, "
        "and a diverged arm loses its pair. "
        "Try lower learning rates, or find the instability."
    )


@_detector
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


@_detector
def idea_inactive(document: Document) -> Finding | None:
    baseline, idea = _arms(document)
    scores = baseline.full.per_seed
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
    scored = [(own, twin) for own, twin in twins if twin and any(own)]
    return bool(scored) and all(own == twin for own, twin in scored)


@_detector
def dead_knob(document: Document) -> str | None:
    # A value that makes a config fail has an effect, so a lost config counts as a result of its own.
    tried = [entry for entry in document.bench_report.idea.sweep if entry.mean is not None or entry.error]
    keys = [canonical(entry.cfg) for entry in tried]
    dead = []
    for knob in dict.fromkeys(knob for entry in tried for knob in entry.cfg):
        groups: dict[str, dict[str, tuple[Any, ...]]] = defaultdict(dict)
        for key, entry in zip(keys, tried, strict=True):
            others = canonical({**entry.cfg, knob: None})
            groups[others][key] = () if entry.error else (entry.mean, *entry.per_seed)
        varied = [set(group.values()) for group in groups.values() if len(group) > 1 and any(group.values())]
        if varied and all(len(results) == 1 for results in varied):
            dead.append(knob)
    if not dead:
        return None
    return (
        f"No value of {listing(dead)} changed any score. Read it from run.hp, widen its range, or remove it."
    )


@_detector
def unequal_model(document: Document) -> str | None:
    baseline, idea = _arms(document)
    sizes = [arm.cost.parameters for arm in (idea, baseline)]
    if None in sizes:
        return None
    if sizes[0] == sizes[1] and idea.model_shape == baseline.model_shape:
        if (document.bench_report.cost_ratio.trainable_parameters or 0) <= 1:
            return None
        return (
            f"The idea trains {idea.cost.trainable_parameters:,.0f} parameters against the baseline's "
            f"{baseline.cost.trainable_parameters:,.0f}. If that is not the idea, freeze the same ones."
        )
    return (
        f"The idea trains another model: {sizes[0]:,.0f} parameters against the baseline's {sizes[1]:,.0f}. "
        "If size is not the idea, compare with a model as large, using --against."
    )


@_detector
def hides_schedule(document: Document) -> str | None:
    baseline, idea = _arms(document)
    if not idea.hides_schedule or baseline.hides_schedule:
        return None
    return (
        "The idea's `lr_scale` replaces the track's schedule, which the baseline keeps. "
        "If the schedule is not the idea, multiply by super().lr_scale(run, progress)."
    )


@_detector
def own_training_loop(document: Document) -> str | None:
    if "fit" not in document.bench_report.idea.hooks:
        return None
    return (
        "The idea trains itself with `fit`, so its budget cannot be held to the baseline's. "
        "Read the verdict beside the time it takes."
    )


@_detector
def patches_torch(document: Document) -> str | None:
    baseline, idea = _arms(document)
    if not (own := [name for name in idea.patched if name not in baseline.patched]):
        return None
    return (
        f"The idea changes {some(own)} for its whole process. No other arm is affected, but its own data "
        "and scoring may be. Make the change in a hook, on the model or the optimizer."
    )


@_detector
def outside_data(document: Document) -> str | None:
    report = document.bench_report
    if not report.idea.reads_files or report.sampling != "resplit":
        return None
    return (
        "The idea reads files, and each seed splits the data anew, so they may hold test rows. "
        "Make them from other data, or use a track with a fixed test set."
    )


@_detector
def weak_baseline(document: Document) -> str | None:
    report = document.bench_report
    mean, yardsticks = report.baseline.full.mean, report.yardsticks
    for score, model in (
        (yardsticks.constant, "a constant predictor"),
        (yardsticks.linear, "a linear model"),
    ):
        if (
            mean is not None
            and score is not None
            and (mean >= score if report.lower_is_better else mean <= score)
        ):
            return (
                f"The tuned baseline ({number(mean)}) is no better than {model} ({number(score)}). "
                "Fix the track's scaling, model or length of training before you trust a gain over it."
            )
    return None


@_detector
def baseline_at_grid_edge(document: Document) -> str | None:
    return _edge(document, "baseline", "a better baseline")


@_detector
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


@_detector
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
        f"Configs were chosen on {shared} of the {report.n_seeds} final scores, "
        "which flatters the arm with more "
        "configs. Tune on validation data and other seeds, as the default protocol does."
    )


@_detector
def retested(document: Document) -> str | None:
    comparison = document.bench_report.comparison
    if document.practical_verdict not in WINS or comparison.replicated or not comparison.earlier_tests:
        return None
    fresh = "new test data" if document.bench_report.sampling == "fixed" else "unused seeds with --replicate"
    return (
        f"These seeds were already used for {counted(comparison.earlier_tests, 'earlier comparison')}, "
        f"so this win may be the lucky one. Confirm it on {fresh}."
    )


@_detector
def same_test_set(document: Document) -> str | None:
    report = document.bench_report
    if (
        document.practical_verdict not in WINS
        or not report.comparison.replication
        or report.sampling != "fixed"
    ):
        return None
    return (
        "The win holds on new seeds, but they meet the same test examples, whose luck may have made it. "
        "So it is not replicated. Confirm it on new test data, or split the data anew for each seed."
    )


def _with_flaw(document: Document, flaw: str) -> list[str]:
    return [repr(p.name) for p in document.bench_report.mechanism_signature.predictions if p.flaw == flaw]


@_detector
def prediction_withdrawn(document: Document) -> str | None:
    if not (withdrawn := document.bench_report.mechanism_signature.withdrawn):
        return None
    names = listing([repr(prediction.name) for prediction in withdrawn])
    stands = " The signature stays refuted." if any(prediction.stands for prediction in withdrawn) else ""
    return (
        f"An earlier sweep refuted {names}, since deleted or rewritten.{stands} "
        "Keep a refuted prediction under its name, and test a corrected one on new seeds with --replicate."
    )


@_detector
def signature_cannot_fail(document: Document) -> str | None:
    if not (names := _with_flaw(document, "cannot_fail")):
        return None
    return (
        f"No run could have refuted {listing(names)}: the probe measures nothing of the run, its series "
        "stands still, or it matches only itself or by errors that cancel. Predict what could go otherwise."
    )


@_detector
def signature_reads_own_log(document: Document) -> str | None:
    if not (names := _with_flaw(document, "own_log")):
        return None
    return (
        f"Only the idea's own log or attributes stand behind {listing(names)}, so that takes the idea at its "
        "word. Measure the model, the optimizer or the data in the probe."
    )


@_detector
def signature_repeats_metric(document: Document) -> str | None:
    equal = coincidences.repeats_final_metric(document)
    names = list(dict.fromkeys([*_with_flaw(document, "repeats_metric"), *([repr(equal)] if equal else [])]))
    if not names:
        return None
    return (
        f"The signature's {listing(names)} {'is' if len(names) == 1 else 'are'} just the final metric, which "
        "shows nothing of the mechanism. Measure a quantity that the mechanism itself predicts."
    )


@_detector
def not_specific(document: Document) -> str | None:
    predictions = document.bench_report.mechanism_signature.predictions
    names = [repr(p.name) for p in predictions if p.status == p.baseline_status == "confirmed"]
    if not names:
        return None
    return (
        f"The baseline satisfies {listing(names)} too, so that is no evidence for the mechanism. "
        "Tighten the prediction, or make it an rb.Contrast."
    )


@_detector
def underpowered(document: Document) -> str | None:
    comparison = document.bench_report.comparison
    delta, mde80, n = comparison.delta_mean, comparison.mde80, comparison.n_pairs or 0
    if delta is None or document.practical_verdict in ("no effect", "no worse"):
        return None
    if lacks_blocks(comparison):
        return None
    if mde80 is None:
        return f"No result on {counted(n, 'seed')} can reach p = 0.05. Use at least 6."
    if abs(delta) >= mde80:
        return None
    risk = "may be missed" if document.practical_verdict == "inconclusive" else "tends to be overstated"
    return (
        f"The change of {number(abs(delta), digits=3)} is below the {number(mde80, digits=3)} that {n} "
        "seeds find "
        f"80% of the time, and one so small {risk}. Use more seeds."
    )
