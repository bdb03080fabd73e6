from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import raybench as rb

PROBE_EXAMPLES = 1024


def damping(run: rb.Run) -> float:
    return max(run.hp.eps_min, run.hp.eps0 * run.hp.eps_decay**run.epoch)


def conjugate_gradients(multiply: Callable[[Tensor], Tensor], b: Tensor, iterations: int = 50) -> Tensor:
    """Solve A·v = b from products with A. It converges only if A is positive definite."""
    v, residual, direction = torch.zeros_like(b), b, b
    for _ in range(iterations):
        energy = residual @ residual
        if energy <= 1e-28 * (b @ b):
            break
        product = multiply(direction)
        length = energy / (direction @ product)
        v, residual = v + length * direction, residual - length * product
        direction = residual + (residual @ residual) / energy * direction
    return v


def damped_residual(run: rb.Run) -> Tensor:
    """‖(H + εI)v − b‖ / max(1, ‖b‖) at the trained weights, in float64, b being a held-out gradient."""
    model = run.model.double()
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def gradient(of: Tensor) -> Tensor:
        parts = torch.autograd.grad(of, weights, create_graph=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    def loss(batch: rb.Batch) -> Tensor:
        x, y, _ = rb.map_tensors(lambda t: t.double() if t.is_floating_point() else t, batch)
        # The fused kernels for recurrence and attention have no second derivative.
        with torch.backends.cudnn.flags(enabled=False), sdpa_kernel(SDPBackend.MATH):
            return run.criterion(run.track.forward(model, x), y).mean()

    b = gradient(loss(run.val[:PROBE_EXAMPLES])).detach()
    slope = gradient(loss(run.train[:PROBE_EXAMPLES]))

    def multiply(v: Tensor) -> Tensor:
        parts = torch.autograd.grad(slope, weights, v, retain_graph=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts]) + damping(run) * v

    return (multiply(conjugate_gradients(multiply, b)) - b).norm() / b.norm().clamp(min=1)


class TikhonovDamping(rb.Intervention):
    """Minimise L + (ε/2)‖θ‖², with ε shrinking each epoch.

    In epoch k, ε = max(eps_min, eps0 · eps_decayᵏ). The claim is that the damping leaves the
    trained network's Hessian system solvable by conjugate gradients.
    """

    track = "tabular"
    space = {"eps0": [0.001, 0.01, 0.1], "eps_decay": [0.7], "eps_min": [1e-6]}
    predictions = [rb.Bound("conjugate gradients solve the damped system", damped_residual, at_most=1e-5)]

    def loss(self, run: rb.Run, batch: rb.Batch) -> Tensor:
        squared_norm = sum(weight.square().sum() for weight in run.model.parameters() if weight.requires_grad)
        return super().loss(run, batch) + damping(run) / 2 * squared_norm

    def self_check(self) -> None:
        factor, b = torch.randn(30, 30, dtype=torch.float64), torch.randn(30, dtype=torch.float64)
        matrix = factor @ factor.T / 30 + 0.5 * torch.eye(30)
        error = (conjugate_gradients(matrix.mv, b) - torch.linalg.solve(matrix, b)).norm()
        assert error < 1e-8, f"conjugate gradients miss a positive-definite system's solution by {error:.1e}"
