import copy

import torch
from torch import nn

import raybench as rb


class WeightEma(rb.Intervention):
    """Evaluate an exponential moving average of the weights."""

    track = "tabular"
    space = {"ema_decay": rb.Grid([0.8, 0.9, 0.97], low=0, high=0.9999)}

    def step(self, run: rb.Run, backward: rb.Backward) -> None:
        if run.step == 0:
            self.average = copy.deepcopy(run.model)
        super().step(run, backward)
        with torch.no_grad():
            for average, weight in zip(self.average.parameters(), run.model.parameters(), strict=True):
                average.lerp_(weight, 1 - run.hp.ema_decay)
            for kept, buffer in zip(self.average.buffers(), run.model.buffers(), strict=True):
                kept.copy_(buffer)

    def predictor(self, run: rb.Run) -> nn.Module:
        return self.average
