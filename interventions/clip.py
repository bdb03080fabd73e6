from torch.nn.utils import clip_grad_norm_

import raybench as rb


class Clip(rb.Intervention):
    """Clip the global gradient norm."""

    track = "tabular"
    space = {"clip": [0.3, 1.0, 3.0]}

    def gradients(self, run: rb.Run) -> None:
        super().gradients(run)
        clip_grad_norm_(run.model.parameters(), run.hp.clip)
