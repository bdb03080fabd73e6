"""A run that is resumed from any of its checkpoints reports all that an undisturbed run does, bit for bit."""

import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from science.support import IDEAS, idea, middle_config

from raybench.builtin_files import builtin_files
from raybench.jobs import CheckpointNews, CheckpointPlan, RunSpec
from raybench.plugins.description import Code
from raybench.plugins.intervention import overrides
from raybench.plugins.snapshot import loading_apart
from raybench.plugins.source import read_source
from raybench.training.checkpoints.checkpointer import Checkpointer
from raybench.training.context import JobContext, RunContext
from raybench.training.loop import load_arm
from raybench.training.reference import train_run

PLUGINS = Path(__file__).parent / "plugins"
HABITS = PLUGINS / "habits.py"


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


class Bench:
    """Trains one run again and again, each time with its plug-ins imported anew."""

    def __init__(self, folder, *ideas, track="Ripples", config=(), seed=1):
        self.file, self.spec = folder / "run", RunSpec("run", {"lr": 0.01, **dict(config)}, seed)
        parts = [(PLUGINS / "ripples.py", track), *((HABITS, i) if isinstance(i, str) else i for i in ideas)]
        self.codes = [Code(read_source(Path(path)), name, {}, str(PLUGINS), {}) for path, name in parts]

    @contextmanager
    def factory(self):
        with loading_apart(self.codes):
            yield load_arm(self.codes, "cpu").factory

    def undisturbed(self):
        with self.factory() as factory:
            return replace(train_run(factory, self.spec, score_test=True, curve=True), seconds=0)

    def train(self, checkpoint=None, every=0.0, run_id="run", only_at=range(99)):
        """Return the result without its time. `saved` then holds each checkpoint, and `news` the rest."""
        self.saved, self.news = {}, []
        file = self.file.with_name(run_id)
        file.write_bytes(checkpoint) if checkpoint else file.unlink(missing_ok=True)

        def hear(event):
            if isinstance(event, CheckpointNews) and event.kind == "saved":
                self.saved[event.step] = file.read_bytes()
            elif isinstance(event, CheckpointNews):
                self.news.append(event.message or f"resumed at {event.step}")

        class Sparing(Checkpointer):
            def _save(self, iterator=None):
                if self._run.step in only_at:
                    super()._save(iterator)

        context = RunContext(run_id, JobContext(send=hear))
        with self.factory() as factory:
            run = partial(train_run, factory, self.spec, score_test=True, curve=True, context=context)
            self.result = Sparing(CheckpointPlan(str(file.parent), every), factory, context).around(run)
        return replace(self.result, seconds=0)

    def check(self, steps=(3, 6, 8)):
        """Resume in the first epoch. Then resume that attempt inside a later epoch, and at its end."""
        expected = self.undisturbed()
        assert expected.status == "ok"
        assert self.train(only_at=steps[:1]) == expected
        assert self.news == []
        saved = self.saved
        for step in steps:
            assert self.train(saved[step], only_at=(4, *steps) if step == steps[0] else ()) == expected
            assert self.news == [f"resumed at {step}"]
            saved = self.saved or saved


def builtin(name):
    return builtin_files("interventions")[name], idea(name).__name__


@pytest.mark.parametrize("name", [name for name in IDEAS if not overrides(idea(name), "fit")])
def test_every_builtin_idea_with_a_loop(tmp_path, name):
    track = {"quadrature_whitening": "Frozen", "label_smoothing": "Signs"}.get(name, "Ripples")
    Bench(tmp_path, builtin(name), track=track, config=middle_config(idea(name))).check()


@pytest.mark.parametrize(
    "name",
    [
        *("Scheduled", "SwitchesOptimizer", "KeyedByAddress", "KeepsViews", "HooksAndClosures"),
        *("EveryGenerator", "Grows", "Accumulates", "NoisyBatches", "ListedBatches"),
    ],
)
def test_state_needs_no_work_of_the_idea(tmp_path, name):
    Bench(tmp_path, name).check()


def test_a_stack_on_augmented_data_with_a_budget_in_steps_and_counted_arithmetic(tmp_path):
    names = ("curriculum", "sam", "weight_ema")
    config = {knob: value for name in names for knob, value in middle_config(idea(name)).items()}
    bench = Bench(tmp_path, *map(builtin, names), track="Augmented", config={**config, "steps": 10}, seed=8)
    bench.check()
    assert bench.result.flops


@pytest.mark.parametrize(
    "track",
    [
        *("InWorkers", "MixedPrecision", "Streamed", "StreamedByAWorker"),
        *("OwnGenerators", "OwnGeneratorsInWorkers"),
        pytest.param("Compiled", marks=pytest.mark.slow),
    ],
)
def test_each_way_in_which_a_track_trains(tmp_path, track):
    Bench(tmp_path, builtin("weight_ema"), track=track, config={"ema_decay": 0.9}).check()


@pytest.mark.parametrize(
    ("names", "track"),
    [
        *((["ShrinksItsBatch"], track) for track in ("Ripples", "InWorkers", "Streamed")),
        (["ShrinksItsBatch", "NoisyBatches"], "Ripples"),
        (["ChangesItsSplit"], "Ripples"),
    ],
)
def test_an_epoch_goes_on_as_it_began(tmp_path, names, track):
    Bench(tmp_path, *names, track=track).check(steps=(1, 6))


@pytest.mark.parametrize("track", ["StreamedFromAGlobal", "CountsInWorkers"])
def test_data_that_does_not_repeat_itself_starts_again(tmp_path, track):
    bench = Bench(tmp_path, track=track)
    expected = bench.train()
    assert bench.train(bench.saved[6], every=60) == expected
    assert "gave other examples" in bench.news[-1]


def test_frozen_weights_are_saved_only_if_they_change(tmp_path):
    sizes = []
    for bench in (Bench(tmp_path, track="Frozen"), Bench(tmp_path, "EditsFrozenWeights", track="Frozen")):
        bench.check(steps=[3])
        sizes.append(len(bench.saved[4]))
    assert sizes[0] < 100_000 < 380_000 < sizes[1]


def test_batches_that_look_at_the_model_go_back_to_the_start_of_their_epoch(tmp_path):
    bench = Bench(tmp_path, "PeeksBetweenBatches")
    expected, saved = bench.train(), bench.saved
    for step, start in ((3, 0), (7, 4)):
        assert bench.train(saved[step], every=60) == expected
        assert "repeats part of an epoch" in bench.news[0]
        assert bench.news[1] == f"resumed at {start}"


def test_batches_that_share_a_local_with_the_steps_are_saved_between_epochs(tmp_path):
    bench = Bench(tmp_path, "SharesWithItsBatches")
    expected, saved = bench.train(), bench.saved
    assert list(saved) == [4, 8]
    assert "cannot be saved inside an epoch" in bench.news[0]
    assert bench.train(saved[8]) == expected


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("KeepsAGenerator", "self.weights is a generator"),
        ("KeepsAGraph", "needs a .detach()"),
        ("KeepsFiles", "files in run.folder"),
        ("Fits", "`fit`"),
    ],
)
def test_state_that_cannot_be_saved_is_named_once_and_the_run_goes_on(tmp_path, name, reason):
    bench = Bench(tmp_path, name)
    assert bench.train() == bench.undisturbed()
    [message] = bench.news
    assert reason in message
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_that_is_damaged_or_of_another_run_is_not_loaded(tmp_path):
    bench = Bench(tmp_path, "EveryGenerator")
    expected, whole = bench.train(), bench.saved[6]
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    for content, run_id in [(whole[:-1], "run"), (whole[:999], "run"), (flipped, "run"), (whole, "other")]:
        assert replace(bench.train(content, 60, run_id), run_id="run") == expected
        [message] = bench.news
        assert "starts a run again" in message


def test_a_comment_added_to_the_idea_loses_no_checkpoint(tmp_path):
    bench = Bench(tmp_path, "HooksAndClosures")
    expected, checkpoint = bench.train(), bench.saved[6]
    (edited := tmp_path / "habits.py").write_text(f"# A comment changes no id.\n{HABITS.read_text()}")
    bench = Bench(tmp_path, (edited, "HooksAndClosures"))
    assert bench.train(checkpoint, 60) == expected
    assert bench.news == ["resumed at 6"]


def test_the_time_of_a_run_counts_each_step_once_and_no_saving(tmp_path, monkeypatch):
    clock = [0.0]

    def taking(seconds, function):
        def slowed(*args, **kwargs):
            clock[0] += seconds
            return function(*args, **kwargs)

        return slowed

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(torch.Tensor, "backward", taking(10, torch.Tensor.backward))
    monkeypatch.setattr(Checkpointer, "_write", taking(7, Checkpointer._write))
    bench = Bench(tmp_path)
    bench.train(every=25)
    assert (list(bench.saved), bench.result.seconds) == ([3, 6, 9, 12], 120)
    bench.train(bench.saved[6], every=25)
    assert (list(bench.saved), bench.result.seconds) == ([9, 12], 120)
