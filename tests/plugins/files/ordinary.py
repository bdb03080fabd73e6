"""Ordinary idioms and ordinary mistakes. A mistake's comment marks the line at which its error must point."""

import argparse
import copy

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

import raybench as rb


class Signs(rb.Track):
    """41 examples in batches of 8, so that an epoch ends with a lone one."""

    task, epochs, batch_size, grid = "classification", 2, 8, {"lr": [0.01]}

    def data(self, seed):
        return rb.Data(*((x, (x[:, 0] > 0).long()) for x in torch.randn(3, 41, 4)))

    def model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))

    def criterion(self, output, y):
        return cross_entropy(output, y, reduction="none")


class LazySigns(Signs):
    def model(self):
        return nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.LazyLinear(2))


class LazyNorm(Signs):
    batch_size = 7

    def model(self):
        return nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(2))


class LazyHead(rb.Intervention):
    def model(self, run, model):
        return nn.Sequential(model, nn.LazyLinear(2))


class SecondOrder(rb.Intervention):
    def optimizer(self, run, model):
        return torch.optim.LBFGS(model.parameters(), lr=run.hp.lr, max_iter=2)


class PassesTheClosure(SecondOrder):
    def step(self, run, backward):
        run.optimizer.step(backward)


class Averaged(rb.Intervention):
    def model(self, run, model):
        self.average = torch.optim.swa_utils.AveragedModel(model)
        return model

    def step(self, run, backward):
        super().step(run, backward)
        self.average.update_parameters(run.model)

    def predictor(self, run):
        return self.average


class Slopes(Signs):
    """Its output is the gradient of the network by its input, as in a physics-informed model."""

    def forward(self, model, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)[0]


class Sentences(Signs):
    eval_batch_size = 8

    def data(self, seed):
        words = [[torch.randint(5, (2 + k,)) for k in range(20)] for _ in range(3)]
        return rb.Data(*([(sentence, sentence) for sentence in split] for split in words))

    def collate(self, examples):
        padded = pad_sequence([x for x, _ in examples], batch_first=True, padding_value=-100)
        return padded.clamp(min=0), padded

    def model(self):
        return nn.Embedding(5, 5)

    def criterion(self, output, y):  # Sentences
        return cross_entropy(output.mT, y, reduction="none")


class CountedSentences(Sentences):
    def counted(self, y):
        return y != -100


class Bags(Signs):
    def data(self, seed):
        return [((x > 0).long(), y) for x, y in super().data(seed)]

    def model(self):
        return nn.EmbeddingBag(2, 2, sparse=True)

    def optimizer(self, run, model):
        return torch.optim.SGD(model.parameters(), run.hp.lr)


class BagsUnderAdam(Bags):
    def optimizer(self, run, model):  # BagsUnderAdam
        return torch.optim.Adam(model.parameters())


class Clips(rb.Intervention):
    def gradients(self, run):
        nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)  # Clips


class NeedsGradients(Signs):
    def metric(self, output, y):
        return torch.autograd.grad(output.sum(), output)[0][:, 0]  # NeedsGradients


class MeanLoss(Signs):
    def criterion(self, output, y):  # MeanLoss
        return cross_entropy(output, y)


class NoModel(Signs):
    def model(self):  # NoModel
        nn.Linear(4, 2)


class TwoSplits(Signs):
    def data(self, seed):  # TwoSplits
        return super().data(seed)[:2]


class NamedSplits(Signs):
    def data(self, seed):  # NamedSplits
        return super().data(seed)._asdict()


class OneSplit(Signs):
    def data(self, seed):  # OneSplit
        return super().data(seed).train


class Doubles(Signs):
    def data(self, seed):  # Doubles
        return [(x.double(), y) for x, y in super().data(seed)]


class UnseenClass(Signs):
    def data(self, seed):
        train, val, (x, y) = super().data(seed)
        return train, val, (x, y + 2)

    def criterion(self, output, y):
        return cross_entropy(output, y, reduction="none")  # UnseenClass


class ListOfMetrics(Signs):
    def further_metrics(self, output, y):  # ListOfMetrics
        return [output[:, 0]]


class NoSummary(Signs):
    def summarise(self, scores):  # NoSummary
        scores.mean()


class Broadcasts(Signs):
    def criterion(self, output, y):
        return (output[:, :1] - y).square()


class NoScale(rb.Intervention):
    def lr_scale(self, run, progress):  # NoScale
        pass


class ModelInPlace(rb.Intervention):
    def model(self, run, model):  # ModelInPlace
        model.append(nn.Tanh())


class WrongWidth(rb.Intervention):
    def model(self, run, model):  # WrongWidth
        return nn.Linear(5, 2)


class UnreachedLazy(rb.Intervention):
    def model(self, run, model):  # UnreachedLazy
        model[0].spare = nn.LazyLinear(3)
        return model


class LoneExample(rb.Intervention):
    def model(self, run, model):  # LoneExample
        return nn.Sequential(nn.BatchNorm1d(4), model)


class WithScheduler(rb.Intervention):
    def optimizer(self, run, model):  # WithScheduler
        optimizer = super().optimizer(run, model)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)


class NoClosure(SecondOrder):
    def step(self, run, backward):
        run.optimizer.step()  # NoClosure


class LossOfEach(rb.Intervention):
    def loss(self, run, batch):  # LossOfEach
        return run.criterion(run.model(batch.x), batch.y)


class Detached(rb.Intervention):
    def loss(self, run, batch):  # Detached
        return super().loss(run, batch).detach()


class OwnBackward(rb.Intervention):
    def loss(self, run, batch):  # OwnBackward
        (loss := super().loss(run, batch)).backward()
        return loss


class Unpacks(rb.Intervention):
    def loss(self, run, batch):
        x, y = batch  # Unpacks
        return cross_entropy(run.model(x), y)


class Pairs(rb.Intervention):
    def batches(self, run):  # Pairs
        return (batch[:2] for batch in super().batches(run))


class NoBatches(rb.Intervention):
    def batches(self, run):  # NoBatches
        super().batches(run)


class StateAsPredictor(rb.Intervention):
    def predictor(self, run):  # StateAsPredictor
        return run.model.state_dict()


class CountsSteps(rb.Intervention):  # CountsSteps
    def __init__(self):
        self.step = 0


class LogsAVector(rb.Intervention):
    def gradients(self, run):
        run.log("gradient", run.model[0].bias.grad)  # LogsAVector


class ParsesFlags(rb.Intervention):
    def gradients(self, run):
        parser = argparse.ArgumentParser()
        parser.add_argument("needed")
        parser.parse_args([])  # ParsesFlags


class FailsLate(rb.Intervention):
    def lr_scale(self, run, progress):
        return 1.0 if progress < 0.8 else self.floor


class BadProbe(rb.Intervention):
    predictions = [rb.Bound("small", lambda run: run.model.head.weight.norm(), at_most=1)]


class TrainsACopy(rb.Intervention):
    space = {"learning_rate": [0.1, 0.2]}

    def optimizer(self, run, model):
        return torch.optim.SGD(copy.deepcopy(model).parameters(), lr=run.hp.lr)
