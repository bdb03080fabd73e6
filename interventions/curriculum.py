import math
from collections.abc import Iterator

import torch
from torch import Tensor

import raybench as rb


@torch.no_grad()
def difficulty(run: rb.Run) -> Tensor:
    """Each training example's loss under the model as it stands."""
    run.model.eval()
    batches = (run.train[rows] for rows in torch.arange(len(run.train)).split(1024))
    losses = torch.cat([run.criterion(run.track.forward(run.model, batch.x), batch.y) for batch in batches])
    run.model.train()
    return losses.reshape(len(losses), -1).mean(1)


class Curriculum(rb.Intervention):
    """Train on the examples with the lowest loss, and admit all of them by half-way.

    The first epoch is an ordinary one, since an untrained model cannot tell easy from hard. Easy examples
    repeat to fill an epoch, so the steps and examples match the baseline's.
    """

    track = "tabular"
    space = {"easy_share": rb.Grid([0.25, 0.5, 0.75], low=0.01, high=1)}

    def batches(self, run: rb.Run) -> Iterator[rb.Batch]:
        order = run.order()
        share = run.hp.easy_share + (1 - run.hp.easy_share) * 2 * run.epoch / run.hp.epochs
        if run.epoch > 0 and share < 1:
            easiest = difficulty(run).argsort(stable=True)[: math.ceil(share * len(order))]
            order = easiest[order % len(easiest)]
        for rows in order.split(run.hp.batch_size):
            yield run.train[rows]
