import raybench as rb


class Warmup(rb.Intervention):
    """Raise the learning rate linearly over the first part of training."""

    track = "language"
    space = {"warmup": rb.Grid([0.03, 0.1, 0.3], low=0, high=1)}

    def lr_scale(self, run: rb.Run, progress: float) -> float:
        ramp = (run.step + 1) / max(run.hp.warmup * run.steps, 1)
        return min(ramp, 1.0) * super().lr_scale(run, progress)
