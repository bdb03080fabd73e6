"""Two trainers as a comparison. What they declare of their task stands in for a track."""

from pathlib import Path

from raybench.errors import InputError
from raybench.ids import trainers_task_hash
from raybench.inputs.options import Options
from raybench.plugins.description import Arm, Code, Source, TrackDescription

UNDECLARED = (
    "The trainers declare no `sampling`, so the seeds cover only what they do with them. "
    'If every seed shares one test set, declare sampling="fixed", or its luck is not allowed for.'
)


def trainers_track(rival: Arm, idea: Arm, options: Options) -> TrackDescription:
    _check_rivals(rival, idea, options)
    theirs, ours = rival.trainer, idea.trainer
    assert theirs and ours
    for key in ("metric", "lower_is_better", "sampling", "track"):
        if getattr(ours, key) != getattr(theirs, key):
            raise InputError(
                f"{idea.name} declares {key}={getattr(ours, key)!r}, "
                f"but {rival.name} declares {key}={getattr(theirs, key)!r}.",
                "Rival trainers must score the same task in the same way.",
            )
    name = theirs.track or Path(rival.parts[0].code.main.path).stem
    threads = None if options.cpus_per_trial == 1 else options.cpus_per_trial
    identity = trainers_task_hash(
        theirs.track, theirs.metric, theirs.lower_is_better, theirs.sampling, threads
    )
    return TrackDescription(
        name=name,
        doc="",
        code=Code(Source("", ""), "", {}, ""),
        training_hash=identity,
        checks_hash=identity,
        model_name="the trainers' own models",
        metric_name=theirs.metric,
        lower_is_better=theirs.lower_is_better,
        sampling=theirs.sampling,
        epochs=1,
        batch_size=1,
        grid={},
        warnings=() if theirs.sampling else (UNDECLARED,),
        threads=threads,
    )


def _check_rivals(rival: Arm, idea: Arm, options: Options) -> None:
    if not rival.parts:
        raise InputError(
            f"The trainer {idea.name} has nothing to be compared with.",
            "Name its rival with --against file.py:function, or call a trainer in its file `baseline`.",
        )
    if not (rival.trainer and idea.trainer):
        trainer, other = (idea, rival) if idea.trainer else (rival, idea)
        raise InputError(
            f"{trainer.name} is a trainer and {other.name} is an idea, so they share no task.",
            "Compare trainers with trainers. To train your own way on a track, override an idea's `fit`.",
        )
    for flag, given, reason in (
        ("--track", options.track, "it loads its own data"),
        ("--data", options.data, "it loads its own data"),
        ("--keep-weights", options.keep_weights, "raybench never sees its model"),
        ("--keep-trained", options.keep_trained, "raybench never sees its model"),
        ("--ranks", options.ranks, "it runs its own loop"),
    ):
        if given:
            raise InputError(f"{flag} does not apply to the trainer {idea.name}: {reason}.", "Drop the flag.")
