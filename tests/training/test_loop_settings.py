"""Loader workers, streams, accumulation, bf16, compilation and --keep-trained, against the plain loop."""

import copy
import io
import os
import random
from dataclasses import replace
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from science.support import idea
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import IterableDataset

import raybench as rb
from raybench import lanes
from raybench.jobs import CheckpointNews, CheckpointPlan, RunSpec
from raybench.lanes.parity import difference
from raybench.plugins.loading import stack
from raybench.plugins.track_knobs import with_attributes
from raybench.training.checking import _first_that_trains
from raybench.training.checkpoints.checkpointer import Checkpointer
from raybench.training.context import JobContext, RunContext
from raybench.training.factory import RunFactory
from raybench.training.reference import train_run

CONFIG = {"lr": 0.03, "clip": 0.3, "rho": 0.1, "ema_decay": 0.8, "easy_share": 0.5, "mixup_alpha": 0.3}


def augmented(i):
    noise = torch.randn(3) + random.random() + np.random.rand()
    return torch.tensor([i % 2, i % 3, i % 5]) + 0.1 * noise, i % 2


class Augmented:
    def __len__(self):
        return 30

    def __getitem__(self, i):
        return augmented(i)


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return (augmented(random.randrange(30)) for _ in range(self.length))


class Pictures(rb.Track):
    task, steps, batch_size, eval_batch_size = "classification", 10, 8, 12

    def data(self, seed):
        return rb.Data(Augmented(), Augmented(), Augmented())

    def model(self):
        return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))

    def criterion(self, output, y):
        return cross_entropy(output, y, reduction="none")


class Streamed(Pictures):
    length = 36

    def data(self, seed):
        return rb.Data(Stream(self.length), *(list(islice(Stream(99), 20)) for _ in range(2)))


def result(track, arm=rb.Intervention, seed=1, **settings):
    factory = RunFactory(with_attributes(track, settings), arm)
    return replace(train_run(factory, RunSpec("", CONFIG, seed), score_test=True, curve=True), seconds=0)


def checked(track, arm=rb.Intervention, **settings):
    return _first_that_trains(RunFactory(with_attributes(track, settings), arm), [CONFIG], lambda: None)


class ReadsAhead(rb.Intervention):
    """Reads the rows of the next batch before the loop does, which changes their augmentation."""

    def step(self, run, backward):
        backward(run.train[run.order().split(8)[(run.position + 1) % 4]])
        run.optimizer.step()


@pytest.mark.parametrize(("track", "arm"), [(Pictures, ReadsAhead), (Streamed, rb.Intervention)])
def test_workers_change_no_batch_and_leave_no_process(track, arm):
    before = set(psutil.Process().children())
    assert result(track, arm, loader_workers=2) == result(track, arm)
    assert set(psutil.Process().children()) <= before


def test_workers_read_the_batches_after_the_first():
    class Readers(Augmented):
        def __getitem__(self, i):
            return os.getpid(), i

    batches = rb.Split(Readers(), torch.device("cpu"), workers=2).batches(torch.arange(30).split(8))
    readers = [batch.x[0].item() for batch in batches]
    assert readers[0] == os.getpid() and len(set(readers)) == 3


def test_both_arms_see_one_stream_whatever_they_draw():
    class Draws(rb.Intervention):
        def gradients(self, run):
            random.random(), np.random.rand(), torch.rand(1)

    plain = result(Streamed, length=10**12)
    assert result(Streamed, Draws, length=10**12) == plain and (plain.steps, plain.examples) == (10, 80)
    assert result(Streamed, seed=2, length=10**12).curves["train_loss"] != plain.curves["train_loss"]


def test_what_a_stream_cannot_do_is_refused():
    class Unseeded(Stream):
        def __iter__(self):
            return ((np.random.default_rng().random(3), 0) for _ in range(99))

    class Unpaired(Pictures):
        def data(self, seed):
            return rb.Data(Unseeded(0), Augmented(), Augmented())

    checked(Streamed)
    with pytest.raises(rb.InputError, match="two different first batches"):
        checked(Unpaired)
    with pytest.raises(rb.InputError, match="no known length"):
        checked(Streamed, epochs=2)
    with pytest.raises(rb.Unfit, match="are a stream"):
        checked(Streamed, idea("curriculum"))


class Killed(BaseException):
    pass


def resumed(factory, folder, step):
    """Return a run that was stopped once its checkpoint of `step` was saved, and what its resumption said."""
    news = []

    def hear(event):
        if isinstance(event, CheckpointNews):
            news.append((event.kind, event.step))
            if news[-1] == ("saved", step):
                raise Killed

    def attempt():
        saver = Checkpointer(CheckpointPlan(str(folder), 0), factory, RunContext("r", JobContext(send=hear)))
        wanted = {"score_test": True, "curve": True}
        return saver.around(lambda **given: train_run(factory, RunSpec("", CONFIG, 1), **wanted, **given))

    with pytest.raises(Killed):
        attempt()
    return replace(attempt(), seconds=0), news


@pytest.mark.parametrize(
    ("track", "settings"),
    [
        (Pictures, {"loader_workers": 2, "micro_batch_size": 3, "autocast": "bf16"}),
        (Streamed, {}),
        (Streamed, {"loader_workers": 1}),
        pytest.param(Pictures, {"compile": True}, marks=pytest.mark.slow),
    ],
)
def test_a_run_resumes_inside_an_epoch(track, settings, tmp_path):
    got, news = resumed(RunFactory(with_attributes(track, settings)), tmp_path, 6)
    assert ("resumed", 6) in news and "problem" not in dict(news)
    assert got == result(track, **settings)


class Padded(Pictures):
    def collate(self, examples):
        x, y = torch.stack([x for x, _ in examples]), torch.tensor([y for _, y in examples])
        return {"input": x[:, None].repeat(1, 3, 1)}, y[:, None].where(x > 0.5, -100)

    def counted(self, y):
        return y != -100

    def criterion(self, output, y):
        return cross_entropy(output.mT, y, reduction="none")


@pytest.mark.parametrize("track", [Pictures, Padded])
def test_micro_batches_give_the_whole_batchs_run(track):
    arm, sizes = stack([idea(name) for name in ("weight_ema", "sam", "clip")]), set()

    def forward(self, model, x):
        output = track.forward(self, model, x)
        sizes.update([len(output)] * model.training)
        return output

    checked(track, arm, micro_batch_size=3)
    assert not difference(
        result(track, arm, micro_batch_size=3, forward=forward), result(track, arm), 1e-5, 1e-4
    )
    assert sizes == {2, 3}


def test_a_loss_that_micro_batches_would_change_is_refused():
    class Hardest(rb.Intervention):
        def loss(self, run, batch):
            return run.criterion(run.model(batch.x), batch.y).max()

    checked(Pictures, Hardest)
    checked(Pictures, idea("mixup"), micro_batch_size=4)
    with pytest.raises(rb.Unfit, match="not a mean over examples"):
        checked(Pictures, Hardest, micro_batch_size=4)


@pytest.mark.parametrize("is_on", [lambda steps: steps > 6, lambda steps: 4 < steps < 7])
def test_a_loss_that_compares_examples_only_later_is_refused_then(is_on):
    class Later(rb.Intervention):
        taken = 0

        def gradients(self, run):
            self.taken += 1

        def loss(self, run, batch):
            spread = run.model(batch.x).mean(0).square().sum()
            return super().loss(run, batch) + is_on(self.taken) * spread

    checked(Pictures, Later, micro_batch_size=4)
    with pytest.raises(rb.Unfit, match="not a mean over examples"):
        result(Pictures, Later, micro_batch_size=4)


def test_testing_the_loss_leaves_no_trace(monkeypatch):
    class Remembers(rb.Intervention):
        def model(self, run, model):
            self.earlier, run.calls = torch.zeros(5000, 2), []
            return model.insert(1, nn.BatchNorm1d(8)).insert(2, nn.Dropout())

        def loss(self, run, batch):
            output = run.model(batch.x)
            run.calls.append(len(run.train[batch.index].y))
            run.log("calls", len(run.calls))
            pull = (output - self.earlier[batch.index]).square().mean()
            self.earlier[batch.index] += 0.1 * output.detach()
            return run.criterion(output, batch.y).mean() + pull

        def step(self, run, backward):
            backward(accumulate=run.step % 2 == 1)
            run.optimizer.step()

    arms, settings = (Remembers, idea("mixup")), {"seed": 8, "micro_batch_size": 4, "autocast": "bf16"}
    tested = [result(Pictures, arm, **settings) for arm in arms]
    monkeypatch.setattr("raybench.training.reference.check_splitting", lambda *_: None)
    assert tested == [result(Pictures, arm, **settings) for arm in arms]


def test_rounding_is_not_taken_for_a_loss_that_compares_examples():
    def forward(self, model, x):
        """A kernel whose rounding follows the size of the batch, before a layer that amplifies it."""
        return (model(x) * (1 + 2e-7 * (len(x) == 4)) * 1e6).sin()

    assert result(Pictures, micro_batch_size=4, forward=forward).status == "ok"


def test_a_model_with_room_for_one_example_is_not_refused():
    def forward(self, model, x):
        if len(x) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return model(x)

    checked(Pictures, micro_batch_size=1, forward=forward)


def test_bf16_is_the_type_of_every_forward_pass_and_not_of_the_weights():
    seen = set()

    def forward(self, model, x):
        seen.add((model.training, (output := model(x)).dtype, model[0].weight.dtype))
        return output

    mixed, full = result(Pictures, autocast="bf16", forward=forward), result(Pictures)
    assert seen == {(training, torch.bfloat16, torch.float32) for training in (True, False)}
    assert full.test_metric != mixed.test_metric == pytest.approx(full.test_metric, rel=0.02)


@pytest.mark.slow
def test_training_is_compiled_and_evaluation_is_not():
    def forward(self, model, x):
        return model(x) + 100 * torch.compiler.is_compiling()

    def criterion(self, output, y):
        assert (output.mean() > 50) == output.requires_grad
        return cross_entropy(output, y, reduction="none")

    arm = stack([idea("weight_ema"), idea("clip")])
    compiled = result(Pictures, arm, compile=True, forward=forward, criterion=criterion)
    assert compiled.test_metric == pytest.approx(result(Pictures, arm).test_metric, rel=1e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_backward_passes_that_a_compiler_traces_are_not_counted():
    traced = torch.compile(torch.tanh, backend="aot_eager")
    compiled = result(Pictures, forward=lambda self, model, x: traced(model(x)))
    assert compiled.backward_passes == compiled.steps == result(Pictures).backward_passes


@pytest.mark.parametrize(
    "setting", [{"autocast": "bf16"}, {"compile": True}, {"micro_batch_size": 2}, {"counted": Padded.counted}]
)
def test_lanes_refuse_what_they_do_not_reproduce(setting):
    found = lanes.qualify(RunFactory(with_attributes(Pictures, setting)), [CONFIG])
    assert not found.kernels and f"`{next(iter(setting))}`" in found.reason


class Tuned(Pictures):
    def data(self, seed):
        return rb.Data(*[(torch.randn(16, 3), torch.arange(16) % 2)] * 3)

    def model(self):
        return nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 4), nn.Linear(4, 2))


def test_only_weights_that_were_never_trained_are_left_out():
    class Freezing(rb.Intervention):
        def step(self, run, backward):
            super().step(run, backward)
            run.model[1].requires_grad_(False)
            run.model[0].bias.add_(1)

        def predictor(self, run):
            return copy.deepcopy(run.model).requires_grad_(False)

    factory, spec = RunFactory(Tuned, Freezing), RunSpec("", CONFIG, 1)
    factory.keep_weights = "trained"
    kept = torch.load(io.BytesIO(train_run(factory, spec, score_test=True).weights))
    assert list(kept) == ["0.bias", "1.weight", "1.bias", "2.weight", "2.bias"]
    factory.idea = rb.Intervention
    [kernel] = lanes.qualify(factory, [CONFIG]).kernels
    [got] = lanes.train_pack(factory, kernel, [spec], score_test=True, curve=False, tick=lambda: None)
    assert list(torch.load(io.BytesIO(got.weights))) == list(kept)[1:]


class WritesData(rb.Intervention):
    def gradients(self, run):
        run.model[0].bias.data.mul_(0.9)


class Prunes(rb.Intervention):
    def model(self, run, model):
        model[0].bias[0] = 0
        return model


class PredictsWithACopy(rb.Intervention):
    def predictor(self, run):
        twin = copy.deepcopy(run.model)
        twin[0].bias.mul_(2)
        return twin


@pytest.mark.parametrize("arm", [WritesData, Prunes, PredictsWithACopy])
def test_a_frozen_weight_that_changed_in_any_way_is_kept(arm):
    factory, spec = RunFactory(Tuned, arm), RunSpec("", CONFIG, 1)
    factory.keep_weights = "trained"
    results = [train_run(factory, spec, score_test=True)]
    if arm is WritesData:
        [kernel] = lanes.qualify(factory, [CONFIG]).kernels
        results += lanes.train_pack(factory, kernel, [spec], score_test=True, curve=False, tick=lambda: None)
    for got in results:
        assert list(torch.load(io.BytesIO(got.weights)))[:2] == ["0.bias", "1.weight"]
