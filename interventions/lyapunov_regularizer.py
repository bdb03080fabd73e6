from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import raybench as rb

HORIZON = 4
CONTRACTION = 0.9
"""V should shrink by this factor over `HORIZON` steps."""
MEMORY = 0.9
"""The factor of V's running mean."""


@contextmanager
def twice_differentiable() -> Iterator[None]:
    """The fused kernels for recurrence and attention have no second derivative."""
    with torch.backends.cudnn.flags(enabled=False), sdpa_kernel(SDPBackend.MATH):
        yield


def gradient_energy(loss: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """V = ‖∇L‖², itself differentiable."""
    trained = [weight for weight in weights if weight.requires_grad]
    slopes = torch.autograd.grad(loss, trained, create_graph=True, materialize_grads=True)
    return torch.stack([slope.square().sum() for slope in slopes]).sum()


def energy_before_step(run: rb.Run) -> Generator[None, None, Tensor]:
    loss = run.criterion(run.track.forward(run.model, run.batch.x), run.batch.y).mean()
    energy = gradient_energy(loss, list(run.model.parameters())).detach()
    yield
    return energy


def mean_ratio(energies: np.ndarray) -> float:
    return float(np.mean(energies[HORIZON:] / energies[:-HORIZON]))


def violation_rate(energies: np.ndarray) -> float:
    return float(np.mean(energies[HORIZON:] > CONTRACTION * energies[:-HORIZON]))


class LyapunovRegularizer(rb.Intervention):
    """Penalise steps at which the gradient's energy has failed to contract.

    With V = ‖∇L‖² and V̄ its running mean, the loss at step k is L + λ·relu(V_k − 0.9·V_{k−4}) / V̄_k.
    Only V_k is differentiated.
    """

    track = "dynamics"
    space = {"lyapunov_weight": [0.0002, 0.002, 0.02]}
    predictions = [
        rb.Bound(
            "the gradient's energy contracts on average",
            energy_before_step,
            each_step=True,
            reduce=mean_ratio,
            at_most=CONTRACTION,
        ),
        rb.Contrast(
            "fewer steps violate the contraction",
            energy_before_step,
            each_step=True,
            reduce=violation_rate,
            direction="lower",
        ),
    ]

    def __init__(self) -> None:
        super().__init__()
        # By step, since another idea in the stack may evaluate the loss twice in one.
        self.energies: dict[int, Tensor] = {}
        self.mean_energy = torch.zeros(())

    def loss(self, run: rb.Run, batch: rb.Batch) -> Tensor:
        with twice_differentiable():
            loss = super().loss(run, batch)
        energy = gradient_energy(loss, list(run.model.parameters()))
        if run.step not in self.energies:
            earlier = self.mean_energy if self.energies else energy.detach()
            self.mean_energy = MEMORY * earlier + (1 - MEMORY) * energy.detach()
            self.energies[run.step] = energy.detach()
        if run.step - HORIZON not in self.energies:
            return loss
        excess = (energy - CONTRACTION * self.energies[run.step - HORIZON]).relu()
        return loss + run.hp.lyapunov_weight * excess / self.mean_energy.clamp(min=1e-30)

    def self_check(self) -> None:
        x = torch.randn(16, 3, dtype=torch.float64)
        weight = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
        agrees = torch.autograd.gradcheck(
            lambda w: gradient_energy((x @ w).tanh().square().mean(), [w]), weight, raise_exception=False
        )
        assert agrees, "the gradient of ‖∇L‖² differs from its finite differences"
