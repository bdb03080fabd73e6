from typing import Any

import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_

import raybench as rb


class TunedAdam(rb.Intervention):
    """Adam with its usual knobs searched: both betas, epsilon, decoupled decay, warm-up and clipping."""

    track = "tabular"
    # The rate and the decay that goes through the gradient keep the track's grid.
    space = {
        "one_minus_beta1": rb.LogRange(0.02, 0.5),
        "one_minus_beta2": rb.LogRange(0.001, 0.2),
        "epsilon": rb.LogRange(1e-9, 1e-4),
        "decoupled_decay": rb.LogRange(0.001, 1.0),
        "warmup": rb.Range(0.0, 0.2),
        "clip": rb.LogRange(0.3, 30.0),
    }

    def optimizer(self, run: rb.Run, model: nn.Module) -> optim.Optimizer:
        hp = run.hp
        betas = (1 - hp.one_minus_beta1, 1 - hp.one_minus_beta2)
        adam = optim.Adam(model.parameters(), hp.lr, betas, hp.epsilon, hp.weight_decay)

        @torch.no_grad()
        def decay(*_: Any) -> None:
            for group in adam.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        weight.mul_(1 - group["lr"] * hp.decoupled_decay)

        adam.register_step_pre_hook(decay)
        return adam

    def lr_scale(self, run: rb.Run, progress: float) -> float:
        ramp = (run.step + 1) / max(run.hp.warmup * run.steps, 1)
        return min(ramp, 1.0) * super().lr_scale(run, progress)

    def gradients(self, run: rb.Run) -> None:
        super().gradients(run)
        clip_grad_norm_(run.model.parameters(), run.hp.clip)
