import torch
from torch import Tensor

import raybench as rb


class Sam(rb.Intervention):
    """Sharpness-aware minimisation: use the gradient found a distance rho uphill."""

    track = "vision"
    space = {"rho": [0.03, 0.1, 0.3]}

    def step(self, run: rb.Run, backward: rb.Backward) -> None:
        @torch.no_grad()
        def backward_uphill(batch: rb.Batch | None = None, *, accumulate: bool = False) -> Tensor:
            if accumulate:
                raise rb.Unfit("SAM takes two passes over one batch, so it cannot add to earlier gradients.")
            loss = backward(batch)
            slopes = {weight: weight.grad for weight in run.model.parameters() if weight.grad is not None}
            reach = run.hp.rho / (torch.nn.utils.get_total_norm(slopes.values()) + 1e-12)
            start = [weight.clone() for weight in slopes]
            for weight, slope in slopes.items():
                weight.add_(reach * slope)
            backward(batch)
            for weight, value in zip(slopes, start, strict=True):
                weight.copy_(value)
            return loss

        # Handing on a new `backward`, and not stepping here, lets other ideas stack inside this one.
        super().step(run, backward_uphill)
