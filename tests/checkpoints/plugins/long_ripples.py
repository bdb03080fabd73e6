import ripples
import torch

import raybench as rb


class LongRipples(ripples.Ripples):
    """Forty steps to an epoch."""

    def data(self, seed):
        x = torch.randn(384, 3)
        y = x.sum(1, keepdim=True).sin()
        return rb.Data(*zip(x.split([320, 32, 32]), y.split([320, 32, 32]), strict=True))
