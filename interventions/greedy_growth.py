from itertools import pairwise

import torch
from torch import Tensor, nn

import raybench as rb

CANDIDATES = 256
ASCENT_STEPS = 10
MIN_ACTIVE = 0.05


def atoms(z: Tensor, w: Tensor) -> Tensor:
    """A column relu(z·w) of unit norm for each row of w. One that is active on too few points is zero."""
    units = (z @ w.T).relu()
    return nn.functional.normalize(units, dim=0) * (units.count_nonzero(0) >= MIN_ACTIVE * len(z))


def correlations(z: Tensor, w: Tensor, residual: Tensor) -> Tensor:
    return (residual.T @ atoms(z, w)).norm(dim=0)


def best_direction(z: Tensor, residual: Tensor) -> Tensor:
    """The best of some random directions, improved by ascent on the sphere. A step that fails is halved."""
    candidates = nn.functional.normalize(torch.randn(CANDIDATES, z.shape[1], dtype=z.dtype))
    w, length = candidates[correlations(z, candidates, residual).argmax(), None], 0.5
    for _ in range(ASCENT_STEPS):
        score = correlations(z, w.requires_grad_(), residual)
        (slope,) = torch.autograd.grad(score, w)
        moved = nn.functional.normalize(w.detach() + length * nn.functional.normalize(slope))
        w, length = (moved, length) if correlations(z, moved, residual) > score else (w, length / 2)
    return w.detach()


def refit(z: Tensor, w: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The least-squares coefficients of all the units and, last, a constant; and the residual."""
    design = nn.functional.pad((z @ w.T).relu(), (0, 1), value=1.0)
    coefficients = torch.linalg.lstsq(design, y, driver="gelsd").solution
    return coefficients, y - design @ coefficients


def linear_layer(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], dtype=weight.dtype)
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


def residual_shares(run: rb.Run) -> list[float] | None:
    """‖r‖² before the first stage and after each, as a share of the first."""
    energies = run.logged("residual_energy")
    return [energy / energies[0] for energy in energies] if energies else None


def surplus_fall(run: rb.Run) -> list[float] | None:
    """Each stage's fall in ‖r‖², less its atom's squared correlation, as a share of the first ‖r‖²."""
    energies, found = run.logged("residual_energy"), run.logged("correlation")
    if not (energies and found):
        return None
    return [(old - new - c**2) / energies[0] for (old, new), c in zip(pairwise(energies), found, strict=True)]


def unexplained_residual(run: rb.Run) -> Tensor | None:
    """How far the trained network's own ‖r‖² lies from the last stage's, as a share of the first."""
    energies, train = run.logged("residual_energy"), run.train[:]
    return ((run.model(train.x) - train.y).square().sum() - energies[-1]) / energies[0] if energies else None


class GreedyGrowth(rb.Intervention):
    """Grow a one-layer ReLU network a unit at a time, refitting every coefficient by least squares.

    Each stage adds the normalised unit most correlated with the residual r, so ‖r‖² should fall by at
    least the square of that correlation.
    """

    track = "tabular"
    space = {"atoms": [16, 32, 64, 128]}
    predictions = [
        rb.Monotone("the residual falls at each stage", residual_shares, direction="down", tolerance=1e-9),
        rb.Bound("it falls by at least the squared correlation", surplus_fall, at_least=-1e-9),
        rb.Invariant("the trained network has the last residual", unexplained_residual, tolerance=1e-4),
    ]

    def model(self, run: rb.Run, model: nn.Module) -> nn.Module:
        x, y, _ = run.train[:1]
        real = all(isinstance(part, Tensor) and part.is_floating_point() for part in (x, y))
        if not (run.track.task == "regression" and real and x.ndim >= 2 and y.ndim <= 2):
            raise rb.Unfit("Greedy growth is least squares: it needs regression on vectors of real numbers.")
        return super().model(run, model)

    def fit(self, run: rb.Run) -> nn.Module:
        x, y, _ = run.train[:]
        # The solver that copes with dependent columns exists only on the CPU.
        inputs, targets = x.flatten(1).cpu().double(), y.reshape(len(y), -1).cpu().double()
        mean, std = inputs.mean(0), inputs.std(0).where(inputs.std(0) > 0, 1.0)
        z = nn.functional.pad((inputs - mean) / std, (0, 1), value=1.0)

        w = z.new_zeros(0, z.shape[1])
        coefficients, residual = refit(z, w, targets)
        run.log("residual_energy", residual.square().sum())
        for _stage in range(run.hp.atoms):
            w = torch.cat([w, best_direction(z, residual)])
            run.log("correlation", correlations(z, w[-1:], residual)[0])
            coefficients, residual = refit(z, w, targets)
            run.log("residual_energy", residual.square().sum())

        hidden = linear_layer(w[:, :-1] / std, w[:, -1] - w[:, :-1] @ (mean / std))
        readout = linear_layer(coefficients[:-1].T, coefficients[-1])
        network = nn.Sequential(nn.Flatten(), hidden, nn.ReLU(), readout)
        if run.track.forward(run.model, x[:2]).ndim == 1:
            network.append(nn.Flatten(0))
        return network.to(run.device, x.dtype)

    def self_check(self) -> None:
        z, w, y = (torch.randn(shape, dtype=torch.float64) for shape in [(200, 5), (8, 5), (200, 1)])
        assert torch.allclose(atoms(z, w), atoms(z, 1000 * w)), "an atom depends on the scale of its weights"
        overlap = correlations(z, w, refit(z, w, y)[1]).max()
        assert overlap < 1e-10, f"the refitted residual still overlaps an atom by {overlap:.1e}"
