import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

import raybench as rb

NODES = 24

Box = Sequence[tuple[float, float]]


def gauss_legendre(domain: Box) -> tuple[Tensor, Tensor]:
    """The points and weights of the product rule with `NODES` nodes along each side of a box."""
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(NODES))
    points = torch.cartesian_prod(*(low + (high - low) * (nodes + 1) / 2 for low, high in domain))
    factors = torch.cartesian_prod(*(weights * (high - low) / 2 for low, high in domain))
    return points.reshape(len(points), -1), factors.reshape(len(points), -1).prod(1)


def mass_matrix(features: nn.Module, domain: Box, device: torch.device) -> Tensor:
    """M = ΦᵀWΦ, the integrals of the features' products, for a module in float64."""
    points, weights = (part.to(device) for part in gauss_legendre(domain))
    phi = features(points)
    return phi.T @ (weights.unsqueeze(1) * phi)


def whitening(mass: Tensor, tau: float) -> Tensor:
    """T = UΛ^(−½) over the eigenvalues above tau times the largest, so that TᵀMT = I."""
    values, vectors = torch.linalg.eigh(mass)
    kept = values > tau * values[-1]
    return vectors[:, kept] * values[kept].rsqrt()


def scaled_error(mass: Tensor, tau: float) -> Tensor:
    """max|M − I| over the rounding allowed, which grows as smaller eigenvalues are kept."""
    return (mass - torch.eye(len(mass), device=mass.device)).abs().max() / max(1e-8, 1e-14 / tau)


class Whitened(nn.Module):
    """The features ΦT. They are formed in float64, since T magnifies rounding by up to 1/√tau."""

    def __init__(self, features: nn.Module, domain: Box, tau: float, device: torch.device) -> None:
        super().__init__()
        self.features = copy.deepcopy(features).double()
        self.transform = nn.Buffer(whitening(mass_matrix(self.features, domain, device), tau))

    def forward(self, x: Tensor) -> Tensor:
        return (self.features(x.double()) @ self.transform).to(x.dtype)


def frozen_features(model: nn.Module) -> nn.Module:
    if not (isinstance(model, nn.Sequential) and isinstance(model[-1], nn.Linear)):
        raise rb.Unfit("Whitening needs an nn.Sequential of frozen features and a linear readout.")
    if any(weight.requires_grad for weight in model[:-1].parameters()):
        raise rb.Unfit("Whitening needs frozen features, but this model trains more than its readout.")
    return model[:-1]


def domain_of(track: rb.Track) -> Box:
    domain = getattr(track, "domain", ())
    if not 1 <= len(domain) <= 3:
        raise rb.Unfit("Quadrature needs the track's `domain`: (low, high) for each of at most three inputs.")
    return domain


def identity_error(run: rb.Run) -> Tensor:
    mass = mass_matrix(frozen_features(run.model).double(), domain_of(run.track), run.device)
    return scaled_error(mass, run.hp.tau)


def log_condition(run: rb.Run) -> Tensor:
    """log₁₀ of the condition number of the features' Gram matrix on the training points."""
    return 2 * torch.linalg.cond(frozen_features(run.model).double()(run.train[:].x.double())).log10()


class QuadratureWhitening(rb.Intervention):
    """Make frozen features orthonormal over the domain, by quadrature, and train their readout from zero.

    Directions whose eigenvalue is below tau times the largest are dropped.
    """

    track = "manufactured_heat_pde"
    space = {"tau": rb.Grid([1e-12, 1e-9, 1e-6, 1e-3], low=1e-12, high=0.1)}
    predictions = [
        rb.Invariant("the trained features are orthonormal", identity_error, tolerance=1.0),
        rb.Contrast("their Gram matrix is better conditioned", log_condition, direction="lower"),
    ]

    def model(self, run: rb.Run, model: nn.Module) -> nn.Module:
        model = super().model(run, model)
        whitened = Whitened(frozen_features(model), domain_of(run.track), run.hp.tau, run.device)
        *_, original = model.children()
        outputs, has_bias = len(original.get_parameter("weight")), original.bias is not None
        readout = nn.Linear(whitened.transform.shape[1], outputs, bias=has_bias)
        for weight in readout.parameters():
            nn.init.zeros_(weight)
        return nn.Sequential(whitened, readout)

    def self_check(self) -> None:
        domain, cpu = [(0.0, 1.0), (-1.0, 2.0)], torch.device("cpu")
        features = nn.Sequential(nn.Linear(2, 40), nn.Tanh()).requires_grad_(False)
        for tau in (1e-3, 1e-6, 1e-9, 1e-12):
            error = scaled_error(mass_matrix(Whitened(features, domain, tau, cpu), domain, cpu), tau)
            assert error <= 1, f"at tau = {tau}, max|TᵀMT − I| is {error:.1f} times the rounding allowed"
