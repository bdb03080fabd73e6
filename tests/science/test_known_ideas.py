"""Each well-known idea against the same thing written out as a plain loop, in float64."""

import copy

import numpy as np
import pytest
import torch
from science.support import SEED, Small, flat, idea, names_in, started, track, trained
from torch import nn, optim
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import raybench as rb
from raybench.training.factory import RunFactory

LR = 0.05


def plain():
    """The initial model and the batches that every arm is given."""
    run = started(rb.Intervention, {"lr": LR})
    batches = []
    for run.epoch in range(Small.epochs):
        batches += [run.train[rows] for rows in run.order().split(Small.batch_size)]
    return run.model, batches


def backward(model, batch):
    model.zero_grad()
    nn.functional.mse_loss(model(batch.x), batch.y).backward()
    return parameters_to_vector([weight.grad for weight in model.parameters()])


def assert_reaches(name, config, model):
    run = trained(idea(name), {"lr": LR, **config})
    torch.testing.assert_close(flat(run.idea.predictor(run)), flat(model), rtol=0, atol=1e-9)


def test_clip():
    model, batches = plain()
    adam = optim.Adam(model.parameters(), LR)
    for batch in batches:
        norm = backward(model, batch).norm()
        for weight in model.parameters():
            weight.grad *= min(1, 0.5 / (norm + 1e-6))
        adam.step()
    assert_reaches("clip", {"clip": 0.5}, model)


def test_tuned_adam():
    model, batches = plain()
    first = second = 0
    for t, batch in enumerate(batches, start=1):
        g, rate = backward(model, batch), LR * min(1, t / (0.4 * len(batches)))
        shrunk = flat(model) * (1 - rate * 0.3)
        g = g * min(1, 0.5 / (g.norm() + 1e-6)) + 0.01 * shrunk
        first, second = 0.8 * first + 0.2 * g, 0.95 * second + 0.05 * g**2
        update = first / (1 - 0.8**t) / ((second / (1 - 0.95**t)).sqrt() + 1e-3)
        vector_to_parameters(shrunk - rate * update, model.parameters())
    config = {"one_minus_beta1": 0.2, "one_minus_beta2": 0.05, "epsilon": 1e-3, "warmup": 0.4, "clip": 0.5}
    assert_reaches("tuned_adam", {**config, "decoupled_decay": 0.3, "weight_decay": 0.01}, model)


def test_weight_ema():
    model, batches = plain()
    adam = optim.Adam(model.parameters(), LR)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    average.update_parameters(model)
    for batch in batches:
        backward(model, batch)
        adam.step()
        average.update_parameters(model)
    assert_reaches("weight_ema", {"ema_decay": 0.8}, average)


def test_adamw():
    model, batches = plain()
    first = second = 0
    for t, batch in enumerate(batches, start=1):
        g = backward(model, batch)
        first, second = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g**2
        update = first / (1 - 0.9**t) / ((second / (1 - 0.999**t)).sqrt() + 1e-8)
        vector_to_parameters(flat(model) - LR * (update + 0.3 * flat(model)), model.parameters())
    assert_reaches("adamw", {"weight_decay": 0.3}, model)


def test_sgd_momentum():
    model, batches = plain()
    velocity = 0
    for batch in batches:
        velocity = 0.8 * velocity + backward(model, batch) + 0.1 * flat(model)
        vector_to_parameters(flat(model) - LR * velocity, model.parameters())
    assert_reaches("sgd_momentum", {"momentum": 0.8, "weight_decay": 0.1}, model)


def test_lion():
    model, batches = plain()
    momentum = 0
    for batch in batches:
        g = backward(model, batch)
        update = (0.9 * momentum + 0.1 * g).sign() + 0.3 * flat(model)
        momentum = 0.99 * momentum + 0.01 * g
        vector_to_parameters(flat(model) - LR * update, model.parameters())
    assert_reaches("lion", {"weight_decay": 0.3}, model)


@pytest.mark.skipif(not hasattr(optim, "Muon"), reason="torch has Muon from 2.9")
@pytest.mark.parametrize("shape", [(6, 16), (16, 6)])
def test_muon_follows_torchs_own_to_the_precision_of_its_bfloat16(shape):
    start = torch.randn(shape)
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    optimizers = [
        names_in(idea("muon")).MuonOptimizer([ours], {"lr": LR, "weight_decay": 0.1}),
        optim.Muon([theirs], lr=LR, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(10):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.02 * (theirs - start).norm()


@pytest.mark.parametrize(
    ("name", "hidden"),
    [("vision", ["2"]), ("language", ["qkv.1", "merge", "mlp.1", "mlp.3"])],
)
def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(name, hidden):
    run = started(idea("muon"), {"lr": LR}, track(name))
    names = {weight: name for name, weight in run.model.named_parameters()}
    muon, adamw = ([names[weight] for weight in group["params"]] for group in run.optimizer.param_groups)
    assert muon == [f"{layer}.weight" for layer in hidden]
    assert sorted(muon + adamw) == sorted(names.values())


def test_sam():
    model, batches = plain()
    adam = optim.Adam(model.parameters(), LR)
    for batch in batches:
        g, uphill = backward(model, batch), copy.deepcopy(model)
        vector_to_parameters(flat(model) + 0.2 * g / g.norm(), uphill.parameters())
        backward(uphill, batch)
        for weight, moved in zip(model.parameters(), uphill.parameters(), strict=True):
            weight.grad = moved.grad
        adam.step()
    assert_reaches("sam", {"rho": 0.2}, model)


def test_lookahead():
    model, batches = plain()
    adam, slow = optim.Adam(model.parameters(), LR), flat(model)
    for start in range(0, len(batches), 4):
        for batch in batches[start : start + 4]:
            backward(model, batch)
            adam.step()
        slow = slow + 0.3 * (flat(model) - slow)
        vector_to_parameters(slow.clone(), model.parameters())
    assert_reaches("lookahead", {"sync_every": 4, "slow_step": 0.3}, model)


def test_warmup_multiplies_the_tracks_schedule():
    run = started(idea("warmup"), {"lr": LR, "warmup": 0.1}, track("tabular"))
    steps = np.arange(run.steps)
    scales = [run.idea.lr_scale(run, run.step / run.steps) for run.step in steps]
    expected = np.interp(steps, [-1, 31], [0, 1]) * np.cos(np.pi * steps / 640) ** 2
    np.testing.assert_allclose(scales, expected, atol=1e-12)


@pytest.mark.parametrize(("epoch", "admitted"), [(0, 24), (1, 15), (2, 18), (4, 24), (7, 24)])
def test_curriculum_admits_the_easiest_examples_first(epoch, admitted):
    run = started(idea("curriculum"), {"lr": LR, "easy_share": 0.5, "epochs": 8})
    x, y, _ = run.train[:]
    ranked = (run.model(x) - y).abs().flatten().argsort().tolist()
    run.epoch = epoch
    rows = torch.cat([batch.index for batch in run.idea.batches(run)]).tolist()
    assert len(rows) == 24
    assert set(rows) == set(ranked[:admitted])
    assert run.model.training


def test_mixup_is_cross_entropy_on_blended_images_and_labels():
    run = started(idea("mixup"), {"lr": LR, "mixup_alpha": 2.0}, track("vision"))
    batch, inputs = run.train[:16], []
    run.model.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    loss = run.idea.loss(run, batch)
    partner = [15, *range(15)]
    gap = batch.x - batch.x[partner]
    share = ((inputs[0] - batch.x[partner]) * gap).sum() / gap.square().sum()
    labels = nn.functional.one_hot(batch.y, 10).double()
    output = run.model(torch.lerp(batch.x[partner], batch.x, share))
    assert 0.01 < share < 0.99
    torch.testing.assert_close(loss, nn.functional.cross_entropy(output, labels[partner].lerp(labels, share)))


@pytest.mark.parametrize("name", ["vision", "language"])
def test_label_smoothing_is_torchs_own(name):
    run = started(idea("label_smoothing"), {"lr": LR, "smoothing": 0.2}, track(name))
    batch = run.train[:16]
    logits = run.model(batch.x).flatten(0, -2)
    expected = nn.functional.cross_entropy(logits, batch.y.flatten(), label_smoothing=0.2)
    torch.testing.assert_close(run.idea.loss(run, batch), expected)


def test_gelu_keeps_the_weights_and_swaps_the_activations():
    run = started(idea("gelu"), {"lr": LR}, track("tabular"))
    first, _, second, _, last = started(rb.Intervention, {"lr": LR}, track("tabular")).model
    x, gelu = run.train[:8].x, nn.functional.gelu
    torch.testing.assert_close(run.model(x), last(gelu(second(gelu(first(x))))))


def test_dropout_acts_after_each_hidden_activation_and_only_in_training():
    run = started(idea("dropout"), {"lr": LR, "dropout": 0.25})
    original = RunFactory(Small, dtype=torch.float64).initial_model(SEED)
    x, inputs = torch.randn(4000, 3, dtype=torch.float64), []
    torch.testing.assert_close(run.model.eval()(x), original(x))
    for layer in (run.model[2], run.model[4]):
        layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    run.model.train()(x)
    assert [(hidden == 0).double().mean().item() for hidden in inputs] == pytest.approx([0.25] * 2, abs=0.02)
