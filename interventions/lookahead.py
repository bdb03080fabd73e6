import torch

import raybench as rb


class Lookahead(rb.Intervention):
    """Every few steps, move slow weights part of the way to the fast ones, and restart from there."""

    track = "tabular"
    space = {"sync_every": [5], "slow_step": rb.Grid([0.3, 0.5, 0.8], low=0, high=1)}

    def step(self, run: rb.Run, backward: rb.Backward) -> None:
        if run.step == 0:
            self.slow = [weight.detach().clone() for weight in run.model.parameters()]
        super().step(run, backward)
        if (run.step + 1) % run.hp.sync_every == 0 or run.step + 1 == run.steps:
            with torch.no_grad():
                for slow, fast in zip(self.slow, run.model.parameters(), strict=True):
                    fast.copy_(slow.lerp_(fast, run.hp.slow_step))
