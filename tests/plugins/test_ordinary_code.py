"""Ordinary code trains, and an ordinary mistake gets its line and its fix from the jobs of `check`."""

import sys
from contextlib import chdir
from pathlib import Path

import pytest

from raybench.authoring.knob_warnings import ignored_rate, unread_knobs
from raybench.execution.sandbox.work import perform
from raybench.jobs import REFERENCE, Check, Failure, RunResult, RunSpec, SmokeRun, Train, Trained
from raybench.plugins.describe import describe_file
from raybench.plugins.description import BASELINE, Arm
from raybench.training.context import JobContext
from raybench.training.loop import loaded_arm

FILE = Path(__file__).parent / "files" / "ordinary.py"
CONFIGS = ({"lr": 0.01}, {"lr": 0.1})


@pytest.fixture(scope="module")
def arms():
    """A function from the names of a track, an idea or both to their track, device and arm."""
    with chdir(FILE.parent):
        ideas, tracks = ({p.code.class_name: p for p in found} for found in describe_file(str(FILE))[:2])

    def arms(names):
        parts = tuple(ideas[name] for name in names.split() if name in ideas)
        track = next(tracks[name] for name in [*names.split(), "Signs"] if name in tracks)
        return track, "cpu", Arm(parts[0].name if parts else BASELINE, parts)

    return arms


def checked(arm):
    """The first failure of `check`'s jobs, or their last result. Runs are cut short, as long ones are."""
    result = perform(Check(*arm, CONFIGS, "reference"))
    return result if isinstance(result, Failure) else perform(SmokeRun(*arm, CONFIGS, 0.01, rehearse=True))


def trained(arm, kernel=REFERENCE):
    events = []
    job = Train(*arm, kernel, "confirm", True, (RunSpec("run", CONFIGS[1], 1),))
    assert perform(job, JobContext(send=events.append)) == Trained()
    [result] = [event for event in events if isinstance(event, RunResult)]
    assert result.status == "ok"
    return result


@pytest.mark.parametrize(
    "names",
    ["LazyNorm", "LazySigns LazyHead", "SecondOrder", "Averaged", "Slopes", "CountedSentences", "Bags"],
)
def test_an_ordinary_idiom_is_ready_and_trains(arms, names):
    assert checked(arms(names)).warnings == ()
    assert trained(arms(names)).update_norm > 0


@pytest.mark.parametrize(("one", "other"), [("LazySigns", "Signs"), ("SecondOrder", "PassesTheClosure")])
def test_a_short_cut_trains_as_the_code_that_spells_it_out(arms, one, other):
    first, second = trained(arms(one)), trained(arms(other))
    facts = ("test_metric", "parameters", "steps", "examples", "backward_passes", "read_validation")
    assert [getattr(first, fact) for fact in facts] == [getattr(second, fact) for fact in facts]


def test_a_lazy_model_gives_the_same_score_on_whichever_kernel_it_earns(arms):
    arm = arms("LazySigns LazyHead")
    kernel = perform(Check(*arm, CONFIGS, "auto")).kernels[0]
    assert trained(arm, kernel).test_metric == pytest.approx(trained(arm).test_metric, rel=1e-3)


def test_sizing_a_lazy_norm_leaves_its_statistics_alone(arms):
    job = Check(*arms("LazyNorm"), CONFIGS, "reference")
    norm = loaded_arm(job, job.arm).factory.initial_model(0)[0]
    assert norm.training and norm.num_batches_tracked == 0 and not norm.running_mean.any()


MISTAKES = {
    "Sentences": "one number for each example",
    "Bags Clips": "sparse=False",
    "BagsUnderAdam": "sparse=False",
    "NeedsGradients": "enable_grad",
    "MeanLoss": "reduction='none'",
    "NoModel": "returns a module",
    "TwoSplits": "rb.Data(train, val, test)",
    "NamedSplits": "rb.Data(train, val, test)",
    "OneSplit": "Give (x, y)",
    "Doubles": "x.float()",
    "UnseenClass": "out of bounds",
    "ListOfMetrics": "returns a dict",
    "NoSummary": "must return one number",
    "NoScale": "must return a number",
    "ModelInPlace": "returns a module",
    "WrongWidth": "fit the track's inputs",
    "UnreachedLazy": "0.spare.weight",
    "LoneExample": "last batch of one example",
    "WithScheduler": "no scheduler",
    "NoClosure": "run.optimizer.step(backward)",
    "LossOfEach": ".mean()",
    "Detached": "no `detach()`",
    "OwnBackward": "do not call `backward()`",
    "Unpacks": "`x`, `y` and `index`",
    "Pairs": "rb.Batch",
    "NoBatches": "must yield",
    "StateAsPredictor": "such as `run.model`",
    "CountsSteps": "hides the hook",
    "LogsAVector": "one number",
    "ParsesFlags": "give every argument a default",
}


@pytest.mark.parametrize(("names", "advice"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_gets_its_line_and_its_fix_and_none_of_raybenchs_calls(arms, names, advice):
    failed = checked(arms(names))
    assert advice in failed.message + failed.detail
    assert failed.fault.file == str(FILE)
    assert FILE.read_text().splitlines()[failed.fault.line - 1].endswith(f"# {names.split()[-1]}")
    assert str(Path(sys.modules["raybench"].__file__).parent) not in failed.detail
    assert len(failed.message) < 600 and len(failed.detail.splitlines()) < 50


def test_an_idea_that_cannot_take_sparse_gradients_does_not_fit(arms):
    failed = checked(arms("Bags Clips"))
    assert (failed.kind, failed.message[:16]) == ("unfit", "sparse gradients")


def test_held_out_data_too_large_to_score_whole_is_scored_in_part(arms, monkeypatch):
    monkeypatch.setattr("raybench.training.rehearsal.MOST_BATCHES", 0)
    assert "out of bounds" in checked(arms("UnseenClass")).message
    assert checked(arms("CountedSentences")).warnings == ()


@pytest.mark.parametrize(
    ("names", "warning"),
    [("FailsLate", "no attribute 'floor'"), ("BadProbe", "probe of 'small' failed"), ("Broadcasts", "n × n")],
)
def test_what_may_fail_later_gets_a_warning(arms, names, warning):
    [given] = checked(arms(names)).warnings
    assert warning in given


def test_knobs_that_have_no_effect_get_a_warning(arms):
    track, _, idle = arm = arms("TrainsACopy")
    assert "Nothing reads its knob learning_rate" in next(unread_knobs(idle, track))
    assert "same at every learning rate" in next(ignored_rate(CONFIGS, checked(arm).outcomes))
    assert not list(ignored_rate(CONFIGS, checked(arms("Averaged")).outcomes))
