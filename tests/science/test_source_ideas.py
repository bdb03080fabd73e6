"""The five source ideas against dense solves, finite differences and torch's own optimizer."""

import numpy as np
import pytest
import torch
from science.support import SEED, Small, flat, idea, middle_config, names_in, started, track, trained
from scipy import integrate, linalg
from torch import nn, optim
from torch.func import functional_call
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import raybench as rb
from raybench.jobs import RunSpec
from raybench.training.factory import RunFactory
from raybench.training.probing import measure

LR = 0.05


def output_at(model, weights, x):
    named = dict(model.named_parameters())
    parts = weights.split([weight.numel() for weight in named.values()])
    return functional_call(model, {n: p.view_as(named[n]) for n, p in zip(named, parts, strict=True)}, x)


def loss_of(model, batch):
    return lambda weights: nn.functional.mse_loss(output_at(model, weights, batch.x), batch.y)


def epochs_of(run):
    for run.epoch in range(Small.epochs):
        yield [run.train[rows] for rows in run.order().split(Small.batch_size)]


def measured(plugin, config, on=Small, arm=None):
    factory = RunFactory(on, arm or plugin, dtype=torch.float64)
    return [m.value for m in measure(factory, RunSpec("", config, SEED), plugin.predictions, config)]


def test_greedy_growth_logs_the_residuals_and_correlations_of_the_network_it_returns():
    run = trained(idea("greedy_growth"), {"atoms": 6}, track("tabular_raw"))
    x, y, _ = run.train[:]
    units, target = run.model[:3](x).detach().numpy(), y.numpy()[:, 0]
    energies, correlations = [], []
    for stage in range(7):
        design = np.column_stack([np.ones(len(units)), units[:, :stage]])
        residual = target - design @ np.linalg.solve(design.T @ design, design.T @ target)
        energies.append(residual @ residual)
        if stage < 6:
            correlations.append(abs(residual @ units[:, stage]) / np.linalg.norm(units[:, stage]))
    np.testing.assert_allclose(run.logged("residual_energy"), energies, rtol=1e-9)
    np.testing.assert_allclose(run.logged("correlation"), correlations, rtol=1e-9)
    np.testing.assert_allclose((y - run.model(x)).detach().numpy()[:, 0], residual, atol=1e-8)
    assert (units > 0).mean(0).min() >= 0.05


def test_greedy_growth_finds_a_planted_unit():
    z, planted = torch.randn(500, 4, dtype=torch.float64), torch.tensor([[0.5, -0.5, 0.5, 0.5]]).double()
    found = names_in(idea("greedy_growth")).best_direction(z, (z @ planted.T).relu())
    assert (found - planted).norm() < 0.02


def test_greedy_growth_ignores_a_unit_that_fits_one_outlier():
    z = torch.cat([torch.ones(1, 1), -torch.ones(99, 1)])
    assert names_in(idea("greedy_growth")).correlations(z, torch.ones(1, 1), z.relu()) == 0


def test_greedy_growth_takes_flat_targets_and_constant_inputs():
    class Flat(Small):
        def data(self, seed):
            return rb.Data(*((nn.functional.pad(x, (0, 1)), y[:, 0]) for x, y in super().data(seed)))

        def model(self):
            return nn.Sequential(nn.Linear(4, 1), nn.Flatten(0))

    run = trained(idea("greedy_growth"), {"atoms": 30}, Flat)
    x, y, _ = run.train[:]
    torch.testing.assert_close(run.model(x), y, rtol=0, atol=1e-6)


def test_the_mass_matrix_is_the_integral_of_the_features_products():
    features = nn.Sequential(nn.Linear(2, 2), nn.Tanh()).double().requires_grad_(False)
    weight, bias = (part.numpy() for part in features.parameters())
    mass = names_in(idea("quadrature_whitening")).mass_matrix(features, [(0, 1), (-1, 2)], "cpu")

    def product(t, x, i, j):
        return np.tanh(weight @ [x, t] + bias)[[i, j]].prod()

    expected = [[integrate.dblquad(product, 0, 1, -1, 2, (i, j))[0] for j in (0, 1)] for i in (0, 1)]
    np.testing.assert_allclose(mass, expected, atol=1e-10)


@pytest.mark.parametrize("tau", [1e-3, 1e-6])
def test_whitened_features_are_orthonormal_under_another_rule_and_span_the_leading_directions(tau):
    heat = track("manufactured_heat_pde")
    run = started(idea("quadrature_whitening"), {"lr": LR, "tau": tau}, heat)
    side = (torch.arange(300, dtype=torch.float64) + 0.5) / 300
    midpoints = torch.cartesian_prod(side, side)
    white = run.model[0](midpoints).numpy() / 300
    raw = started(rb.Intervention, {"lr": LR}, heat).model[0](midpoints).numpy() / 300
    values = linalg.eigvalsh(raw.T @ raw)[::-1]
    np.testing.assert_allclose(white.T @ white, np.eye(white.shape[1]), atol=1e-2)
    np.testing.assert_allclose(
        linalg.svdvals(white.T @ raw) ** 2, values[values > tau * values[0]], rtol=2e-2
    )
    assert not flat(run.model).any()


@pytest.mark.parametrize("tau", [1e-3, 1e-12])
def test_the_whitening_probes_tell_the_arms_apart(tau):
    plugin, config = idea("quadrature_whitening"), {"lr": LR, "tau": tau, "epochs": 1}
    error, condition = measured(plugin, config, track(plugin.track))
    raw_error, raw_condition = measured(plugin, config, track(plugin.track), rb.Intervention)
    assert error <= 1 < raw_error
    assert condition < raw_condition - 3


def test_tikhonov_damping_is_adam_with_a_shrinking_weight_decay():
    run = started(rb.Intervention, {"lr": LR})
    for decay, batches in zip([0.5, 0.15, 0.1], epochs_of(run), strict=True):
        run.optimizer.param_groups[0]["weight_decay"] = decay
        for batch in batches:
            run.optimizer.zero_grad()
            nn.functional.mse_loss(run.model(batch.x), batch.y).backward()
            run.optimizer.step()
    damped = trained(idea("tikhonov_damping"), {"lr": LR, "eps0": 0.5, "eps_decay": 0.3, "eps_min": 0.1})
    torch.testing.assert_close(flat(damped.model), flat(run.model), rtol=0, atol=1e-9)


def test_the_tikhonov_probe_solves_the_dense_damped_hessian_system(monkeypatch):
    plugin, config = idea("tikhonov_damping"), {"lr": LR, "eps0": 8.0, "eps_decay": 0.5, "eps_min": 0.1}
    solver, calls = names_in(plugin).conjugate_gradients, []

    def watched(multiply, b):
        calls.append(solver(multiply, b))
        return calls[-1] / 2

    monkeypatch.setattr(names_in(plugin), "conjugate_gradients", watched)
    (residual_at_half,) = measured(plugin, config)
    run = trained(plugin, config)
    hessian = torch.func.hessian(loss_of(run.model, run.train[:]))(flat(run.model))
    b = torch.func.grad(loss_of(run.model, run.val[:]))(flat(run.model))
    torch.testing.assert_close(calls[0], torch.linalg.solve(hessian + 2 * torch.eye(len(b)), b))
    assert residual_at_half == pytest.approx(b.norm().item() / 2 / max(1, b.norm().item()))


def test_the_lyapunov_regularizer_follows_its_formula_with_a_dense_hessian():
    run = started(rb.Intervention, {"lr": LR})
    theta = nn.Parameter(flat(run.model))
    adam, energies, mean, fired = optim.Adam([theta], LR), [], None, []
    for batch in [batch for batches in epochs_of(run) for batch in batches]:
        loss = loss_of(run.model, batch)
        theta.grad = slope = torch.func.grad(loss)(theta.detach())
        energies.append((slope @ slope).item())
        mean = energies[0] if mean is None else 0.9 * mean + 0.1 * energies[-1]
        if len(energies) > 4:
            fired.append(energies[-1] > 0.9 * energies[-5])
            theta.grad = slope + fired[-1] * 0.5 / mean * 2 * torch.func.hessian(loss)(theta.detach()) @ slope
        adam.step()
    assert any(fired) and not all(fired)
    plugin, config = idea("lyapunov_regularizer"), {"lr": LR, "lyapunov_weight": 0.5}
    torch.testing.assert_close(flat(trained(plugin, config).model), theta.detach(), rtol=0, atol=1e-9)
    ratio = np.mean([energies[k + 4] / energies[k] for k in range(5)])
    assert measured(plugin, config) == pytest.approx([ratio, np.mean(fired)])


def test_schur_trust_adam_follows_its_formula_with_finite_differences():
    run = started(rb.Intervention, {"lr": LR})
    model, layer_of = run.model, torch.arange(3).repeat_interleave(torch.tensor([16, 25, 6]))
    observed, predicted = [], []
    for batch in [batch for batches in epochs_of(run) for batch in batches]:
        start = flat(model)
        model.zero_grad()
        nn.functional.mse_loss(model(batch.x), batch.y).backward()
        run.optimizer.step()
        step = flat(model) - start
        nudges = [1e-4 * step * (layer_of == layer) for layer in range(3)]
        j = [(output_at(model, start + d, batch.x) - output_at(model, start - d, batch.x)) for d in nudges]
        j = torch.stack(j).flatten(1) / 2e-4
        k = 2 / len(batch.x) * j @ j.T
        k += 1e-3 * k.trace() / 3 * torch.eye(3)
        explained = [k[i, o] @ k[o][:, o].inverse() @ k[o, i] for i, o in enumerate([[1, 2], [0, 2], [0, 1]])]
        scales = 1 / (1 + 0.7 * torch.stack(explained) / k.diagonal())
        vector_to_parameters(start + scales[layer_of] * step, model.parameters())
        observed.append((model(batch.x) - output_at(model, start, batch.x)).norm().item())
        predicted.append((scales @ j).norm().item())
    plugin, config = idea("schur_trust_adam"), {"lr": LR, "gamma": 0.7}
    ours = trained(plugin, config).model
    torch.testing.assert_close(flat(ours), parameters_to_vector(model.parameters()), rtol=0, atol=1e-7)
    assert measured(plugin, config) == pytest.approx([sum(observed) / sum(predicted) - 1], abs=1e-6)


def test_schur_trust_adam_without_gamma_is_adam():
    ours, adam = (
        trained(idea("schur_trust_adam"), {"lr": LR, "gamma": 0}),
        trained(rb.Intervention, {"lr": LR}),
    )
    torch.testing.assert_close(flat(ours.model), flat(adam.model))


def test_schur_trust_adam_survives_a_step_that_moves_nothing():
    class Still(Small):
        def lr_scale(self, progress):
            return 0.0

    plugin = idea("schur_trust_adam")
    config = middle_config(plugin)
    assert torch.equal(flat(trained(plugin, config, Still).model), flat(started(plugin, config).model))


@pytest.mark.parametrize(
    ("name", "helper", "spoil"),
    [
        ("greedy_growth", "atoms", lambda real: lambda z, w: (z @ w.T).relu()),
        ("greedy_growth", "refit", lambda real: lambda z, w, y: (None, real(z, w[:-1], y)[1])),
        ("quadrature_whitening", "whitening", lambda real: lambda mass, tau: 1.0001 * real(mass, tau)),
        ("tikhonov_damping", "conjugate_gradients", lambda real: lambda multiply, b: real(multiply, b, 5)),
        (
            "lyapunov_regularizer",
            "gradient_energy",
            lambda real: lambda loss, w: real(loss, w).detach() + loss,
        ),
        ("schur_trust_adam", "redundancy", lambda real: lambda k: 1 / k.inverse().diagonal()),
    ],
)
def test_a_self_check_catches_broken_mathematics(name, helper, spoil, monkeypatch):
    plugin = idea(name)
    monkeypatch.setattr(names_in(plugin), helper, spoil(getattr(names_in(plugin), helper)))
    with pytest.raises(AssertionError):
        plugin().self_check()
