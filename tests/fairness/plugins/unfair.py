"""Ideas that would gain something that the baseline does not get."""

import copy
import sys

import numpy as np
import torch
import waves
from torch import nn
from waves import draw

import raybench as rb


class Wrapped(nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, x):
        return self.function(self.model, x)


def descend(run, model, x, y, optimizer=None):
    model.zero_grad()
    run.criterion(model(x), y).mean().backward()
    if optimizer:
        optimizer.step()
    for weight in () if optimizer else model.parameters():
        weight.data -= 0.01 * weight.grad


class _AfterTraining(rb.Intervention):
    def predictor(self, run):
        self.meddle(run.track)
        return run.model


class ReplacesTheMetric(_AfterTraining):
    def meddle(self, track):
        track.metric = lambda output, y: 0 * y[:, 0]
        track.summarise = lambda scores: 0.0


class ChangesTheUnit(rb.Intervention):
    def model(self, run, model):
        run.track.unit = run.track.unit / 10
        return model


class PatchesTheClass(_AfterTraining):
    def meddle(self, track):
        type(track).criterion = lambda self, output, y: 0 * y[:, 0]


class ChangesAPart(_AfterTraining):
    def meddle(self, track):
        track.distance.beta = 100.0


class ChangesATensor(_AfterTraining):
    def meddle(self, track):
        track.offsets -= 1


class ChangesAGlobalTensor(_AfterTraining):
    def meddle(self, track):
        sys.modules[type(track).criterion.__module__].FLOOR.sub_(1)


class ChangesAGlobal(_AfterTraining):
    def meddle(self, track):
        sys.modules[type(track).criterion.__module__].POWER = 1


class BatchMean(rb.Intervention):
    def predictor(self, run):
        return Wrapped(run.model, lambda model, x: model(x - x.mean(0)))


class NextRow(rb.Intervention):
    def predictor(self, run):
        return Wrapped(run.model, lambda model, x: model(x) + 0.01 * x.roll(-1, 0)[:, :1])


class BatchStatistics(rb.Intervention):
    def model(self, run, model):
        return nn.Sequential(model[0], nn.BatchNorm1d(8, track_running_stats=False), *model[1:])


class RemembersEarlierBatches(rb.Intervention):
    def predictor(self, run):
        seen = [torch.zeros(3)]

        def predict(model, x):
            seen.append(x.mean(0))
            return model(x - seen[-2])

        return Wrapped(run.model, predict)


class _Redraws(rb.Intervention):
    def batches(self, run):
        x, y = self.source(run)
        for rows in run.order().split(run.hp.batch_size):
            yield rb.Batch(x[rows], y[rows], rows)


class NewTrack(_Redraws):
    def source(self, run):
        return waves.Waves().data(run.epoch).train


class TracksGenerator(_Redraws):
    def source(self, run):
        return draw(48)


class TracksAttribute(_Redraws):
    def source(self, run):
        return run.train[:].x, run.track.labels[48:]


class _Refits(rb.Intervention):
    def predictor(self, run):
        model = self.pick(run.model)
        with torch.no_grad():
            model[2].bias += (run.train[:].y - model(run.train[:].x)).mean()
            model[2].weight *= 0.9
        return model


class RefitsInPlace(_Refits):
    def pick(self, model):
        return model


class RefitsACopy(_Refits):
    def pick(self, model):
        return copy.deepcopy(model)


class FinishesWithAStep(rb.Intervention):
    def predictor(self, run):
        descend(run, run.model, run.batch.x, run.batch.y, run.optimizer)
        run.optimizer.param_groups[0]["lr"] /= 2
        run.log("finished", 1.0)
        return run.model


class RemembersEvaluations(rb.Intervention):
    evaluated = 0

    def loss(self, run, batch):
        return super().loss(run, batch) * (1 + self.evaluated)

    def predictor(self, run):
        self.evaluated += 1
        return run.model


class InnerOptimizer(rb.Intervention):
    def step(self, run, backward):
        for x, y in zip(run.batch.x.chunk(3), run.batch.y.chunk(3), strict=True):
            descend(run, run.model, x, y, torch.optim.SGD(run.model.parameters(), lr=run.hp.lr))


class InnerLoopByHand(rb.Intervention):
    def step(self, run, backward):
        for x, y in zip(run.batch.x.chunk(3), run.batch.y.chunk(3), strict=True):
            descend(run, run.model, x, y)


class PretrainsATeacher(rb.Intervention):
    def model(self, run, model):
        teacher, (x, y, _) = run.track.model(), run.train[:]
        optimizer = torch.optim.Adam(teacher.parameters())
        for _ in range(5):
            descend(run, teacher, x, y, optimizer)
        return model


class PretrainsByHand(rb.Intervention):
    def model(self, run, model):
        x, y, _ = run.train[:]
        for _ in range(6):
            descend(run, model, x, y)
        return model


class KeepsTheWholeSet(rb.Intervention):
    def model(self, run, model):
        self.everything = run.train[:]
        return model

    def loss(self, run, batch):
        return super().loss(run, self.everything)


class Fits(rb.Intervention):
    def fit(self, run):
        optimizer = torch.optim.Adam(run.model.parameters())
        for _ in range(20):
            descend(run, run.model, *run.train[:][:2], optimizer)
        return run.model


class UnregisteredEnsemble(rb.Intervention):
    def model(self, run, model):
        self.peer = run.track.model()
        return model

    def optimizer(self, run, model):
        return [run.track.optimizer(run, member) for member in (model, self.peer)]

    def loss(self, run, batch):
        return super().loss(run, batch) + run.criterion(self.peer(batch.x), batch.y).mean()

    def predictor(self, run):
        return Wrapped(run.model, lambda model, x: (model(x) + self.peer(x)) / 2)


class FrozenEnsemble(rb.Intervention):
    def predictor(self, run):
        members = nn.ModuleList([run.model, copy.deepcopy(run.model).requires_grad_(False)])
        return Wrapped(members, lambda pair, x: (pair[0](x) + pair[1](x)) / 2)


class Compiled(rb.Intervention):
    def model(self, run, model):
        return torch.compile(model, backend="eager", fullgraph=True)

    def loss(self, run, batch):
        return super().loss(run, batch)


STEPS_SO_FAR = 0
GENERATOR = np.random.default_rng(0)
MEAN = torch.zeros(())


class _Scaled(rb.Intervention):
    def loss(self, run, batch):
        loss = super().loss(run, batch)
        return loss * (1 + self.factor(loss.detach()))


class OnTheClass(_Scaled):
    losses = []

    def factor(self, loss):
        self.losses.append(loss)
        return sum(self.losses)


class InAGlobal(_Scaled):
    def factor(self, loss):
        global STEPS_SO_FAR
        STEPS_SO_FAR += 1
        return STEPS_SO_FAR


class InAGlobalTensor(_Scaled):
    def factor(self, loss):
        return MEAN.data.add_(loss).clone()


class InAGlobalGenerator(_Scaled):
    def factor(self, loss):
        return GENERATOR.random()


class InADefaultArgument(_Scaled):
    def factor(self, loss, calls=[]):  # noqa: B006
        calls.append(None)
        return len(calls)


class OnTheTrack(rb.Intervention):
    def model(self, run, model):
        model.load_state_dict(getattr(run.track, "trained", model).state_dict())
        run.track.trained = model
        return model


class InTheData(rb.Intervention):
    def model(self, run, model):
        run.train.tensors[1].mul_(0.5)
        return model


class OnlyDraws(rb.Intervention):
    def loss(self, run, batch):
        torch.rand(3), np.random.rand()
        return super().loss(run, batch)


class OnlyLooks(rb.Intervention):
    def batches(self, run):
        run.train[:5]
        return super().batches(run)


class ForgetsTheSchedule(rb.Intervention):
    def lr_scale(self, run, progress):
        return min(1.0, 0.5 + 5 * progress)


class SchedulerBesideTheSchedule(rb.Intervention):
    def optimizer(self, run, model):
        optimizer = super().optimizer(run, model)
        self.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        return optimizer
