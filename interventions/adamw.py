from torch import nn, optim

import raybench as rb


class AdamW(rb.Intervention):
    """Adam with weight decay applied to the weights, not through the gradient."""

    name = "adamw"
    track = "tabular"
    space = {"weight_decay": [0.0, 0.03, 0.1, 0.3, 1.0]}

    def optimizer(self, run: rb.Run, model: nn.Module) -> optim.Optimizer:
        return optim.AdamW(model.parameters(), lr=run.hp.lr, weight_decay=run.hp.weight_decay)
