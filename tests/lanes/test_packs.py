import io
import math
from dataclasses import replace

import pytest
import torch
from lanes_corpus import AveragedWeights, Dropout, GradientNoise, Kind, Mixup, OrthogonalisedBySvd
from lanes_tracks import Cnn, Gru, Mlp, Transformer
from torch import nn
from torch.utils.data import Dataset

import raybench as rb
from raybench import lanes
from raybench.jobs import RunSpec
from raybench.lanes import packs
from raybench.lanes.kernels import batched
from raybench.lanes.parity import check_parity, difference, in_float64
from raybench.lanes.program_cache import ProgramCache
from raybench.training.factory import RunFactory
from raybench.training.reference import train_run


def spec(seed, lr=0.01, **knobs):
    return RunSpec(f"run {seed}", {"lr": lr, "weight_decay": 1e-3, "knob": 0.3, **knobs}, seed)


def train(factory, kernel, specs, **wanted):
    wanted = {"score_test": True, "curve": True, **wanted}
    results = lanes.train_pack(factory, kernel, specs, tick=lambda: None, **wanted)
    return [replace(result, seconds=0) for result in results]


def assert_matches_the_reference(factory, kernel, specs):
    with in_float64(factory) as exact:
        results = train(exact, kernel, specs)
        for one, result in zip(specs, results, strict=True):
            assert difference(result, train_run(exact, one, score_test=True, curve=True), 1e-8, 1e-8) is None
    return results


@pytest.fixture
def recordings(monkeypatch):
    made, trace = [], packs.trace
    monkeypatch.setattr(packs, "trace", lambda *args, **options: made.append(args) or trace(*args, **options))
    return made


@pytest.mark.parametrize(
    ("track", "idea"), [(Mlp, GradientNoise), (Cnn, Mixup), (Gru, Kind), (Transformer, Kind)]
)
def test_a_result_is_the_same_in_any_pack(kernel, track, idea):
    (alone,) = train(RunFactory(track, idea), kernel, [spec(0)])
    assert alone.status == "ok"
    # This factory records another run, with other knobs.
    factory = RunFactory(track, idea)
    for size, position in ((2, 1), (3, 0), (7, 5), (33, 32), (17, 9)):
        specs = [spec(100 + k, lr=0.001 * (k + 1)) for k in range(size)]
        specs[position] = spec(0)
        assert train(factory, kernel, specs)[position] == alone


def test_the_weight_norm_is_that_of_the_trained_weights(kernel):
    factory = RunFactory(Mlp)
    factory.keep_weights = True
    (result,) = train(factory, kernel, [spec(0)])
    weights = torch.cat([weight.flatten() for weight in torch.load(io.BytesIO(result.weights)).values()])
    assert result.weight_norm == pytest.approx(weights.norm().item())


def test_an_idea_that_only_draws_equals_the_baseline(kernel):
    class Draws(rb.Intervention):
        def gradients(self, run):
            if run.step % 3:
                torch.randn(7) * torch.rand(1, generator=run.generator) * run.step

    specs = [spec(0), spec(1, lr=0.03)]
    assert train(RunFactory(Mlp, Draws), kernel, specs) == train(RunFactory(Mlp), kernel, specs)


class Explodes(OrthogonalisedBySvd):
    """With a large knob the loss overflows in the second epoch."""

    def loss(self, run, batch):
        run.log("step", run.step)
        return super().loss(run, batch) + torch.tensor(run.hp.knob * (run.epoch == 1)).exp()


class ChokesTheSolver(Explodes):
    def loss(self, run, batch):
        return super().loss(run, batch).square()


@pytest.mark.parametrize("idea", [Explodes, ChokesTheSolver])
@pytest.mark.parametrize("position", [0, 1])
def test_a_diverging_run_ends_as_in_the_reference_loop_and_spares_the_rest(kernel, idea, position):
    specs = [spec(0), spec(1)]
    specs[position] = spec(5, knob=1e4)
    results = assert_matches_the_reference(RunFactory(Mlp, idea), kernel, specs)
    assert [results[position].status, results[1 - position].status] == ["diverged", "ok"]
    assert results[position].steps < results[1 - position].steps


def test_nan_in_an_output_is_not_hidden_by_an_error_rate(kernel):
    class ErrorRate(Gru):
        def metric(self, output, y):
            return (output.argmax(1) != y).float()

    class Ruined(Kind):
        def predictor(self, run):
            run.model[2].bias.data += torch.tensor(run.hp.knob).log() * (run.epoch == 1)
            return run.model

    results = assert_matches_the_reference(
        RunFactory(ErrorRate, Ruined), kernel, [spec(0), spec(1, knob=-1.0)]
    )
    assert [result.status for result in results] == ["ok", "diverged"]


def test_one_recording_serves_all_real_knobs_and_both_phases(kernel, recordings):
    factory = RunFactory(Mlp, GradientNoise)
    train(
        factory, kernel, [spec(0, weight_decay=0.0), spec(1, lr=0.1, knob=0.9)], curve=False, score_test=False
    )
    train(factory, kernel, [spec(2)])
    assert len(recordings) == 1


def test_structural_knobs_share_a_pack(kernel, recordings):
    specs = [spec(0), spec(1, epochs=2), spec(2, batch_size=7), spec(3, knob=0.5), spec(4, epochs=2)]
    assert_matches_the_reference(RunFactory(Mlp, Dropout), kernel, specs)
    assert len(recordings) == 4


@pytest.mark.parametrize("order", [1, -1])
def test_a_run_that_takes_a_rare_branch_is_recorded_itself(kernel, recordings, order):
    class Rare(Kind):
        def step(self, run, backward):
            if backward() < 100 * run.hp.knob or run.step % 2:
                run.optimizer.step()

    assert_matches_the_reference(
        RunFactory(Mlp, Rare), kernel, [spec(0), spec(1, knob=0.0), spec(2)][::order]
    )
    assert len(recordings) == 2


def test_a_pack_that_meets_new_trouble_is_refused(kernel):
    class Sometimes(Kind):
        def loss(self, run, batch):
            loss = super().loss(run, batch)
            return loss * float(loss.detach()) if run.hp.knob > 1 else loss

    factory = RunFactory(Mlp, Sometimes)
    assert lanes.qualify(factory, [spec(0).config]).kernels
    with pytest.raises(lanes.Refused, match=r"test_packs.py:\d+ turns a tensor into a Python float"):
        train(factory, kernel, [spec(0), spec(1, knob=2.0)])


def test_an_evaluation_that_leaves_state_behind_is_not_skipped(kernel):
    class Remembers(nn.Linear):
        last = 0

        def forward(self, x):
            output, self.last = super().forward(x) + self.last, x.detach().mean()
            return output

    class Stateful(Kind):
        def model(self, run, model):
            return Remembers(5, 1)

    with in_float64(RunFactory(Mlp, Stateful)) as exact:
        for curve in (True, False):
            (result,) = train(exact, kernel, [spec(0)], curve=curve)
            expected = train_run(exact, spec(0), score_test=True, curve=curve)
            assert difference(result, expected, 1e-8, 1e-8) is None


def test_keeps_the_predictors_weights(kernel):
    with in_float64(RunFactory(Cnn, AveragedWeights)) as exact:
        exact.keep_weights = True
        result, expected = (
            train(exact, kernel, [spec(0), spec(1)])[1],
            train_run(exact, spec(1), score_test=True),
        )
    torch.testing.assert_close(*(torch.load(io.BytesIO(each.weights)) for each in (result, expected)))


def test_processes_share_recordings_by_identity(kernel, recordings, tmp_path, monkeypatch):
    monkeypatch.setattr(ProgramCache, "shared", tmp_path)
    results = []
    for identity in ("one", "one", "another"):
        factory = RunFactory(Cnn, Mixup)
        factory.identity = identity
        results.append(train(factory, kernel, [spec(0)]))
    assert results[0] == results[1] == results[2]
    assert len(recordings) == 2


def test_ticks_while_it_replays(kernel):
    factory, ticks = RunFactory(Mlp), []
    train(factory, kernel, [spec(0, epochs=100)])
    lanes.train_pack(
        factory, kernel, [spec(1, epochs=100)], score_test=False, curve=False, tick=lambda: ticks.append(1)
    )
    assert len(ticks) >= 3


class Examples(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, position):
        return self.x[position], self.y[position]


class FromDataset(Mlp):
    def data(self, seed):
        return rb.Data(*(Examples(*split) for split in super().data(seed)))


class Wide(Mlp):
    batch_size = 40

    def model(self):
        return nn.Sequential(nn.Linear(5, 1400), nn.Linear(1400, 1400), nn.Linear(1400, 1))


class Endless(Mlp):
    epochs = 10**5


class KeepsAList(Mlp):
    def data(self, seed):
        self.offsets = [math.sin(seed)]
        return super().data(seed)

    def criterion(self, output, y):
        return super().criterion(output + self.offsets[0], y)


@pytest.mark.parametrize(
    ("track", "reason"),
    [
        (FromDataset, "Dataset"),
        (Wide, "mostly arithmetic"),
        (Endless, "too many to record"),
        (KeepsAList, "changes with the seed"),
    ],
)
def test_tracks_that_get_no_lanes(track, reason):
    qualification = lanes.qualify(RunFactory(track), [spec(0).config])
    assert qualification.kernels == ()
    assert reason in qualification.reason


def test_code_that_cannot_run_in_float64_is_judged_in_float32():
    projection = torch.eye(5).flip(0)

    class Projects(Kind):
        def loss(self, run, batch):
            return super().loss(run, batch._replace(x=batch.x @ projection))

    class AndCheats(Projects):
        def loss(self, run, batch):
            return super().loss(run, batch) * (1 + run.epoch * run.generator.initial_seed() % 97)

    assert lanes.qualify(RunFactory(Mlp, Projects), [spec(0).config]).kernels
    assert "gave another" in lanes.qualify(RunFactory(Mlp, AndCheats), [spec(0).config]).reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_parity_check_catches_a_wrong_primitive_in_either_precision(monkeypatch, dtype):
    def wrong(a, out):
        torch.tanh(a * {torch.float32: 3, torch.float64: 1.0001}[dtype] if a.dtype == dtype else a, out=out)

    monkeypatch.setitem(batched.PRIMITIVES, "tanh", wrong)
    with pytest.raises(lanes.Refused, match="gave another"):
        check_parity(RunFactory(Mlp), "batched", [spec(0).config], lambda: None)


def test_each_choice_of_a_knob_is_checked(monkeypatch):
    class Choices(Kind):
        def loss(self, run, batch):
            loss = super().loss(run, batch)
            return loss + getattr(loss, run.hp.extra)()

    monkeypatch.setitem(batched.PRIMITIVES, "erf", lambda a, out: torch.mul(a.erf(), 2, out=out))
    configs = [spec(0, extra=name).config for name in ("abs", "sqrt", "log1p", "sin", "cos", "erf")]
    assert len(check_parity(RunFactory(Mlp, Choices), "batched", configs[:-1], lambda: None)) == 5
    with pytest.raises(lanes.Refused, match="gave another"):
        check_parity(RunFactory(Mlp, Choices), "batched", configs, lambda: None)


def test_the_parity_check_catches_lanes_that_leak(monkeypatch):
    monkeypatch.setitem(batched.PRIMITIVES, "tanh", lambda a, out: torch.tanh(a + 0 * a[:1], out=out))
    with pytest.raises(lanes.Refused, match="NaN in one lane"):
        check_parity(RunFactory(Mlp), "batched", [spec(0).config], lambda: None)


def test_torch_is_left_as_it_was():
    class Raises(Kind):
        def gradients(self, run):
            raise KeyError("oops")

    before = dict(vars(torch.Tensor)), torch.tensor, torch.get_default_dtype(), torch.backends.mkldnn.enabled
    assert "raised KeyError" in lanes.qualify(RunFactory(Mlp, Raises), [spec(0).config]).reason
    assert before == (
        dict(vars(torch.Tensor)),
        torch.tensor,
        torch.get_default_dtype(),
        torch.backends.mkldnn.enabled,
    )
