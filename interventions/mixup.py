import torch
from torch import Tensor

import raybench as rb


class Mixup(rb.Intervention):
    """Train on blends of two examples, with the blend of their losses."""

    track = "vision"
    space = {"mixup_alpha": [0.03, 0.1, 0.3]}

    def loss(self, run: rb.Run, batch: rb.Batch) -> Tensor:
        if not (isinstance(batch.x, Tensor) and batch.x.is_floating_point()):
            raise rb.Unfit("Mixup blends inputs, so it needs one tensor of real numbers, not tokens.")
        alpha = torch.tensor(run.hp.mixup_alpha, dtype=torch.float64)
        share = torch.distributions.Beta(alpha, alpha).sample()
        # The batch is already shuffled, so each example's neighbour is a random partner.
        partner = rb.map_tensors(lambda tensor: tensor.roll(1, 0), batch)
        x = share * batch.x + (1 - share) * partner.x
        own, other = super().loss(run, batch._replace(x=x)), super().loss(run, partner._replace(x=x))
        return share.to(own.dtype) * own + (1 - share).to(own.dtype) * other
