"""The detectors of an idea that gets, reads or changes something that the baseline does not."""

from raybench.analysis.detectors.registry import both_arms, detector
from raybench.analysis.document import Document, Finding
from raybench.analysis.findings import finding
from raybench.analysis.sentences import counted, listing, number, some

_BUDGET_SLACK = {
    **dict.fromkeys(("steps", "examples", "trained_examples", "backward_passes"), 1e-9),
    "flops": 0.1,
}
"""By how much each of the idea's costs may exceed the baseline's without a finding."""


@detector
def changes_protected(document: Document) -> str | None:
    script = document.bench_report.script
    if not (script and script.protected_changed):
        return None
    return (
        f"The idea changes {some(script.protected_changed)}, which --protect names, so the arms may not "
        "be scored alike. Undo that change, or make it in the baseline too."
    )


@detector
def reads_validation(document: Document) -> Finding | None:
    baseline, idea = both_arms(document)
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


@detector
def reads_other_rows(document: Document) -> Finding | None:
    baseline, idea = both_arms(document)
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


@detector
def extra_data(document: Document) -> str | None:
    baseline, idea = both_arms(document)
    if not (own := [name for name in idea.data_sources if name not in baseline.data_sources]):
        return None
    return (
        f"The idea takes labelled data from {some(own)}, which the baseline does not get. "
        "Use only run.train, or give both arms the data in the track."
    )


@detector
def unequal_budget(document: Document) -> Finding | None:
    baseline, idea = both_arms(document)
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
        else "Weigh any gain against a baseline that is given as much."
    )
    message = f"The idea gets more than the baseline: {listing(excess)}. {fix}"
    return finding("unequal_budget", message, "blocking" if severe else "warning")


@detector
def unequal_model(document: Document) -> str | None:
    baseline, idea = both_arms(document)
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


@detector
def hides_schedule(document: Document) -> str | None:
    baseline, idea = both_arms(document)
    if not idea.hides_schedule or baseline.hides_schedule:
        return None
    return (
        "The idea's `lr_scale` replaces the track's schedule, which the baseline keeps. "
        "If the schedule is not the idea, multiply by super().lr_scale(run, progress)."
    )


@detector
def own_training_loop(document: Document) -> str | None:
    if "fit" not in document.bench_report.idea.hooks:
        return None
    return (
        "The idea trains itself with `fit`, so its budget cannot be held to the baseline's. "
        "Read the verdict beside the time it takes."
    )


@detector
def patches_torch(document: Document) -> str | None:
    baseline, idea = both_arms(document)
    if not (own := [name for name in idea.patched if name not in baseline.patched]):
        return None
    return (
        f"The idea changes {some(own)} for its whole process. No other arm is affected, but its own data "
        "and scoring may be. Make the change in a hook, on the model or the optimizer."
    )


@detector
def outside_data(document: Document) -> str | None:
    report = document.bench_report
    if not report.idea.reads_files or report.sampling != "resplit":
        return None
    return (
        "The idea reads files, and each seed splits the data anew, so they may hold test rows. "
        "Make them from other data, or use a track with a fixed test set."
    )
