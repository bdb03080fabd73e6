from typing import Any

import torch
from torch import nn, optim

import raybench as rb


class LionOptimizer(optim.Optimizer):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                momentum = self.state[weight]["momentum"]
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(group["lr"] * momentum.lerp(weight.grad, 0.1).sign())
                momentum.lerp_(weight.grad, 0.01)


class Lion(rb.Intervention):
    """Step by the sign of the momentum, with betas 0.9 and 0.99 and decoupled weight decay."""

    track = "tabular"
    space = {"weight_decay": [0.0, 0.3, 1.0, 3.0]}

    def optimizer(self, run: rb.Run, model: nn.Module) -> optim.Optimizer:
        return LionOptimizer(model.parameters(), {"lr": run.hp.lr, "weight_decay": run.hp.weight_decay})
