from torch import nn, optim

import raybench as rb


class SgdMomentum(rb.Intervention):
    """Stochastic gradient descent with heavy-ball momentum."""

    track = "tabular"
    space = {"momentum": [0.9]}

    def optimizer(self, run: rb.Run, model: nn.Module) -> optim.Optimizer:
        hp = run.hp
        return optim.SGD(model.parameters(), lr=hp.lr, momentum=hp.momentum, weight_decay=hp.weight_decay)
