"""A track and some ideas for the tests of several ranks."""

import os
import signal
from pathlib import Path

import torch
from torch import distributed, nn

import raybench as rb


class Gated(nn.Module):
    """One layer serves only rare inputs, so a rank may not use it, and another is never used."""

    def __init__(self, noisy):
        super().__init__()
        noise = [nn.BatchNorm1d(8), nn.Dropout(0.3)] * noisy
        self.layers = nn.Sequential(nn.Linear(3, 8), *noise, nn.Tanh(), nn.Linear(8, 1))
        self.rare, self.idle = nn.Linear(3, 1), nn.Linear(3, 1)

    def forward(self, x):
        rare = x[:, :1] > 1.2
        return self.layers(x) + self.rare(x) * rare if rare.any() else self.layers(x)


class Sharded(rb.Track):
    """With 29 examples, batches of 7 split unevenly, and the last has one row."""

    steps, batch_size, noisy = 12, 7, False
    grid = {"lr": [0.03], "weight_decay": [0.01]}

    def data(self, seed):
        return rb.Data(*[(x := torch.randn(29, 3), x.sum(1).sin()) for _ in range(3)])

    def model(self):
        return Gated(self.noisy)

    def criterion(self, output, y):
        return (output[:, 0] - y) ** 2


class Counts(rb.Intervention):
    def loss(self, run, batch):
        run.log("rows", len(batch.y))
        run.log("threads", torch.get_num_threads())
        return super().loss(run, batch)


class Hardest(rb.Intervention):
    def loss(self, run, batch):
        return run.criterion(run.model(batch.x), batch.y).max()


class Remembers(rb.Intervention):
    def model(self, run, model):
        self.earlier = torch.zeros(len(run.train))
        return model

    def loss(self, run, batch):
        output = run.model(batch.x)
        pull = (output[:, 0] - self.earlier[batch.index]).square().mean()
        self.earlier[batch.index] = output[:, 0].detach()
        return run.criterion(output, batch.y).mean() + pull


class VisitsInABuffer(rb.Intervention):
    """With an even batch, each rank's counts have the same sum."""

    def model(self, run, model):
        run.hp.batch_size = 8
        self.keep(run, model, torch.zeros(len(run.train)))
        return model

    def keep(self, run, model, visits):
        model.register_buffer("visits", visits)

    def note(self, run, rows):
        run.model.visits[rows] += 1

    def loss(self, run, batch):
        self.note(run, batch.index)
        return super().loss(run, batch)


class VisitsInAWeight(VisitsInABuffer):
    def keep(self, run, model, visits):
        model.visits = nn.Parameter(visits, requires_grad=False)


class VisitsOnTheModel(VisitsInABuffer):
    def keep(self, run, model, visits):
        model.visits = visits


class VisitsOnTheRun(VisitsInABuffer):
    def keep(self, run, model, visits):
        run.visits = set()

    def note(self, run, rows):
        run.visits.update(rows.tolist())


VISITS = {}


class VisitsInAGlobal(VisitsInABuffer):
    def note(self, run, rows):
        VISITS.update(dict.fromkeys(rows.tolist(), True))


class StopsInItsLoss(rb.Intervention):
    def loss(self, run, batch):
        if len(batch.y) == 3:
            run.stop()
        return super().loss(run, batch)


class Solves(rb.Intervention):
    def fit(self, run):
        return run.model


class Dies(rb.Intervention):
    """The second rank ends at step 5, unless the file `mark` shows that it has done so before."""

    def step(self, run, backward):
        if distributed.get_rank() == 1 and run.step == 5 and not Path(run.hp.mark).exists():
            Path(run.hp.mark).touch()
            if run.hp.how == "error":
                raise ValueError("only here")
            os._exit(3) if run.hp.how == "exit" else os.kill(os.getpid(), signal.SIGKILL)
        super().step(run, backward)
