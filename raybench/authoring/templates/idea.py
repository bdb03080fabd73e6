# raybench check my_idea.py    a few seconds: does it load, act and repeat?
# raybench sweep my_idea.py    the verdict

import torch

import raybench as rb


class MyIdea(rb.Intervention):
    """Add noise to the inputs in training."""

    track = "tabular"
    space = {"noise": [0.03, 0.1, 0.3]}  # its own knobs; the learning rate is tuned as well

    # The other hooks are model, optimizer, lr_scale, batches, gradients, step, predictor and fit.
    def loss(self, run: rb.Run, batch: rb.Batch) -> torch.Tensor:
        noisy = batch.x + run.hp.noise * torch.randn_like(batch.x)
        return super().loss(run, batch._replace(x=noisy))
