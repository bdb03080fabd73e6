from typing import Any

import torch
from torch import Tensor, nn, optim

import raybench as rb


def orthogonalised(matrix: Tensor) -> Tensor:
    """Five Newton–Schulz steps, which bring the singular values near 1 and keep the singular vectors."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


class MuonOptimizer(optim.Optimizer):
    """Unlike `torch.optim.Muon`, it takes convolution kernels and keeps the weights' precision."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                momentum = self.state[weight]["momentum"].lerp_(weight.grad, 0.05)
                update = orthogonalised(weight.grad.lerp(momentum, 0.95).flatten(1))
                # Scaled to the size of an AdamW update, so that one rate serves both optimizers.
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(group["lr"] * 0.2 * max(update.shape) ** 0.5 * update.reshape(weight.shape))


class Muon(rb.Intervention):
    """Orthogonalised Nesterov momentum for the hidden weight matrices, and AdamW for the rest."""

    track = "language"
    space = {"weight_decay": [0.0, 0.1, 0.3, 1.0]}

    def optimizer(self, run: rb.Run, model: nn.Module) -> list[optim.Optimizer]:
        embeddings = {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)}
        matrices = [weight for weight in model.parameters() if weight.ndim >= 2]
        hidden = [weight for weight in matrices[1:-1] if weight not in embeddings]
        if not hidden:
            raise rb.Unfit("Muon needs a weight matrix between the model's first and last.")
        rest = [weight for weight in model.parameters() if weight not in set(hidden)]
        settings = {"lr": run.hp.lr, "weight_decay": run.hp.weight_decay}
        return [MuonOptimizer(hidden, settings), optim.AdamW(rest, **settings)]
