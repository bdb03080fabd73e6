from torch import Tensor

import raybench as rb


class LabelSmoothing(rb.Intervention):
    """Spread a share of each label evenly over all classes."""

    track = "vision"
    space = {"smoothing": rb.Grid([0.01, 0.03, 0.1], low=0, high=1)}

    def loss(self, run: rb.Run, batch: rb.Batch) -> Tensor:
        if run.track.task != "classification":
            raise rb.Unfit(f"Label smoothing needs classes, and this track's task is {run.track.task}.")
        logits = run.track.forward(run.model, batch.x)
        classes = -1 if logits.shape[:-1] == batch.y.shape else 1
        if logits.ndim < 2 or logits.shape[classes] < 2:
            raise rb.Unfit("Label smoothing needs one logit for each class.")
        uniform = -logits.log_softmax(classes).mean()
        return (1 - run.hp.smoothing) * run.criterion(logits, batch.y).mean() + run.hp.smoothing * uniform
