"""Ordinary ideas that come close to a guard, and must pass it."""

import copy

import torch
from torch import nn
from waves import centred, moments

import raybench as rb


class MeanTeacher(rb.Intervention):
    def model(self, run, model):
        self.teacher = copy.deepcopy(model).requires_grad_(False)
        return model

    def loss(self, run, batch):
        noisy = batch.x + 0.1 * torch.randn_like(batch.x)
        return super().loss(run, batch) + (run.model(noisy) - self.teacher(batch.x)).square().mean()

    def step(self, run, backward):
        super().step(run, backward)
        for slow, fast in zip(self.teacher.parameters(), run.model.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.2)


class TorchAveraging(rb.Intervention):
    def step(self, run, backward):
        if run.step == 0:
            self.average = torch.optim.swa_utils.AveragedModel(run.model)
        super().step(run, backward)
        self.average.update_parameters(run.model)

    def predictor(self, run):
        return self.average


class Preconditioner(rb.Intervention):
    def model(self, run, model):
        x = centred(run.train[:].x - moments()[0])
        self.inverse = torch.linalg.inv(x.T @ x / len(x))
        return model

    def gradients(self, run):
        run.model[0].weight.grad = run.model[0].weight.grad @ self.inverse


class FisherScaling(rb.Intervention):
    def model(self, run, model):
        losses = [super(FisherScaling, self).loss(run, run.train[k : k + 8]) for k in (0, 8, 16)]
        self.scale = sum(torch.autograd.grad(loss, model[0].weight)[0].square() for loss in losses) + 1
        return model

    def gradients(self, run):
        run.model[0].weight.grad /= self.scale


class BatchNorm(rb.Intervention):
    def model(self, run, model):
        return nn.Sequential(model[0], nn.BatchNorm1d(8), *model[1:])


class Accumulation(rb.Intervention):
    def step(self, run, backward):
        for k, part in enumerate(zip(*(tensor.chunk(4) for tensor in run.batch), strict=True)):
            backward(rb.Batch(*part), accumulate=k > 0)
        run.optimizer.step()


class _Sampled(nn.Module):
    def __init__(self, generator):
        super().__init__()
        self.generator = generator

    def forward(self, x):
        noise = torch.randn(x.shape, generator=self.generator, dtype=x.dtype)
        return nn.functional.dropout(x, 0.2, training=True) + 0.1 * noise


class MonteCarloDropout(rb.Intervention):
    def model(self, run, model):
        return nn.Sequential(*model[:2], _Sampled(run.generator), _Sampled(torch.Generator()), model[2])


class _Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner

    def step(self):
        self.inner.step()


class WrappedOptimizer(rb.Intervention):
    def optimizer(self, run, model):
        return _Wrapper(super().optimizer(run, model))


class OptimizerForEachLayer(rb.Intervention):
    def optimizer(self, run, model):
        self.head = torch.optim.SGD(model[2].parameters(), lr=run.hp.lr)
        return super().optimizer(run, model[0])

    def step(self, run, backward):
        super().step(run, backward)
        self.head.step()


class AdversarialTraining(rb.Intervention):
    def loss(self, run, batch):
        x = batch.x
        for _ in range(3):
            x = x.detach().requires_grad_()
            x = x + 0.02 * torch.autograd.grad(super().loss(run, batch._replace(x=x)), x)[0].sign()
        return super().loss(run, batch._replace(x=x.detach()))


class RungeKutta(rb.Intervention):
    def step(self, run, backward):
        weights = list(run.model.parameters())
        start, total = [w.detach().clone() for w in weights], [torch.zeros_like(w) for w in weights]
        for share, reach in ((1, 0.5), (2, 0.5), (2, 1.0), (1, 0.0)):
            backward(run.batch._replace(x=run.batch.x.clone()))
            for weight, origin, slope in zip(weights, start, total, strict=True):
                slope += share / 6 * weight.grad
                weight.data.copy_(origin - reach * run.hp.lr * weight.grad)
        for weight, slope in zip(weights, total, strict=True):
            weight.grad = slope
        run.optimizer.step()


class WarmsUpFirst(rb.Intervention):
    def lr_scale(self, run, progress):
        return 0.1 + 3 * progress if progress < 0.3 else super().lr_scale(run, progress)
