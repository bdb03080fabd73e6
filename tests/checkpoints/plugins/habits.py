"""Ideas that keep state in each of the ways that people do."""

import copy
import itertools
import random
from collections import deque

import numpy as np
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations

import raybench as rb

CALLS = {"loss": 0}


class Scheduled(rb.Intervention):
    def optimizer(self, run, model):
        optimizer = optim.SGD(model.parameters(), run.hp.lr, momentum=0.9)
        self.scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        self.average = optim.swa_utils.AveragedModel(model)
        return optimizer

    def step(self, run, backward):
        super().step(run, backward)
        self.scheduler.step()
        self.average.update_parameters(run.model)

    def predictor(self, run):
        return self.average


class SwitchesOptimizer(rb.Intervention):
    def step(self, run, backward):
        if run.step == 2:
            run.optimizer = optim.RMSprop(run.model.parameters(), run.hp.lr / 10)
            run.optimizer.extra_steps = 1
        for _ in range(1 + getattr(run.optimizer, "extra_steps", 0)):
            super().step(run, backward)


class KeyedByAddress(rb.Intervention):
    def gradients(self, run):
        if run.step == 0:
            self.twin, self.sums = copy.deepcopy(run.model), {}
        for weight, twin in zip(run.model.parameters(), self.twin.parameters(), strict=True):
            for key in (id(weight), id(twin), weight.data_ptr(), (weight,)):
                self.sums[key] = self.sums.get(key, 0) + weight.grad
                weight.grad += 0.1 * self.sums[key]


class KeepsViews(rb.Intervention):
    def step(self, run, backward):
        if run.step == 0:
            self.live = run.model.state_dict()
            self.as_numpy = run.model[0].bias.detach().numpy()
            self.flat = torch.zeros(8)
            self.half, self.table = self.flat[4:], np.zeros((2, 3))
            self.column = self.table[:, 1]
        super().step(run, backward)
        self.half += 0.01
        self.column += 0.01
        self.as_numpy += self.table.sum()
        self.live["4.weight"].mul_(1 - self.flat.sum())


class HooksAndClosures(rb.Intervention):
    def model(self, run, model):
        seen = 0

        def drift(module, inputs, output):
            nonlocal seen
            seen += module.training
            return output + 0.01 * seen

        model[0].register_forward_hook(drift)
        self.handles = [model[4].register_forward_hook(lambda _, __, y, k=k: y * k) for k in (0.9, 0.8)]
        return model

    def step(self, run, backward):
        if run.step == 1:
            scales = [1.0]
            self.shrink = lambda: scales.append(scales[-1] * 0.9)
            run.model[6].register_forward_pre_hook(lambda _, inputs: inputs[0] * scales[-1])
            run.model[4].weight.register_hook(lambda gradient: gradient + 0.01 * scales[-1])
        if run.step in (2, 9):
            self.handles.pop().remove()
        if run.step > 1:
            self.shrink()
        super().step(run, backward)


class EveryGenerator(rb.Intervention):
    calls = 0

    def __init__(self):
        self.own = np.random.default_rng(1), random.Random(2)
        self.counter, self.cycle = itertools.count(), itertools.cycle([1, 2, 4])
        self.recent = deque(maxlen=3)

    def loss(self, run, batch):
        CALLS["loss"] += 1
        type(self).calls += 2
        draws = [random.random(), np.random.rand(), torch.rand(()), torch.rand((), generator=run.generator)]
        draws += [generator.random() for generator in self.own]
        self.recent.append(sum(draws) + next(self.counter) + next(self.cycle) + CALLS["loss"] + self.calls)
        run.log("weight", sum(self.recent))
        self.last_loss = super().loss(run, batch)
        return self.last_loss * sum(self.recent)


class Grows(rb.Intervention):
    def model(self, run, model):
        parametrizations.weight_norm(model[4])
        model[0].requires_grad_(False)
        return model

    def step(self, run, backward):
        if run.step == 2:
            run.model[0].requires_grad_(True)
            run.model.append(nn.Linear(1, 1))
            run.optimizer.add_param_group({"params": run.model[-1].parameters()})
            self.teacher = copy.deepcopy(run.model).eval()
        super().step(run, backward)
        run.model[6].bias.data = run.model[6].bias.data * 0.9

    def loss(self, run, batch):
        if run.step > 2:
            batch = batch._replace(y=(batch.y + self.teacher(batch.x).detach()) / 2)
        return super().loss(run, batch)


class Accumulates(rb.Intervention):
    def step(self, run, backward):
        backward(accumulate=run.step % 3 > 0)
        if run.step % 3 == 2:
            run.optimizer.step()


class ShrinksItsBatch(rb.Intervention):
    def gradients(self, run):
        if run.step in (0, 4):
            run.hp.batch_size //= 2


class ChangesItsSplit(rb.Intervention):
    def gradients(self, run):
        if run.step in (1, 4):
            x, y, _ = run.train[: len(run.train) - 4]
            run.train = rb.Split((x.flip(1), y), run.device)


class EditsFrozenWeights(rb.Intervention):
    def gradients(self, run):
        run.model[2].weight.data[7, 1234] += 0.5


class NoisyBatches(rb.Intervention):
    def batches(self, run):
        for batch in super().batches(run):
            yield batch._replace(x=batch.x + 0.1 * torch.randn_like(batch.x))


class ListedBatches(rb.Intervention):
    def batches(self, run):
        return [run.train[rows] for rows in torch.randperm(len(run.train)).split(8)]


class PeeksBetweenBatches(rb.Intervention):
    """What its generator reads at the second batch shows only in the last."""

    def batches(self, run):
        for position, batch in enumerate(super().batches(run)):
            if position == 1:
                shift = run.model[6].bias.item()
            yield batch._replace(x=batch.x + shift) if position == 3 else batch


class SharesWithItsBatches(rb.Intervention):
    def batches(self, run):
        losses = self.losses = []
        for position, batch in enumerate(super().batches(run)):
            yield batch._replace(x=batch.x + sum(losses)) if position == 3 else batch

    def step(self, run, backward):
        self.losses.append(backward().item())
        run.optimizer.step()


class KeepsAGenerator(rb.Intervention):
    def __init__(self):
        self.weights = (1 / k for k in itertools.count(1))

    def loss(self, run, batch):
        return super().loss(run, batch) * next(self.weights)


class KeepsAGraph(rb.Intervention):
    def loss(self, run, batch):
        if run.step == 0:
            self.first = run.model[6].bias.clone()
        return super().loss(run, batch) + (self.first - 1).square().sum()


class Fits(rb.Intervention):
    def fit(self, run):
        return run.model


class KeepsFiles(rb.Intervention):
    def gradients(self, run):
        (run.folder / "steps").write_text(str(run.step))
