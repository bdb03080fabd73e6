"""Kinds of code that users write. Each must match the reference loop in lanes, or fall back.

One that falls back marks the line that the reason must name with `# blamed`.
"""

import copy
import math
import random
from collections import deque

import numpy as np
import torch
from lanes_tracks import Cnn, Gru, Lstm, Mlp, Transformer
from torch import nn, optim
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, parameters_to_vector, vector_to_parameters

import raybench as rb

GETS_LANES, FALLS_BACK = [], []


def gets_lanes(idea):
    GETS_LANES.append(idea)
    return idea


def falls_back(idea):
    FALLS_BACK.append(idea)
    return idea


class Kind(rb.Intervention):
    """Every kind may read `run.hp.knob`, which is between 0 and 1."""

    on = Mlp


def weights(run):
    return list(run.model.parameters())


for track in (Mlp, Cnn, Gru, Lstm, Transformer):
    gets_lanes(type(f"{track.__name__}Baseline", (Kind,), {"on": track}))


def torch_optimizer(make, **settings):
    def optimizer(self, run, model):
        matrices = [w for w in model.parameters() if w.ndim == 2 or make.__name__ != "Muon"]
        return make(matrices, lr=run.hp.lr, weight_decay=run.hp.weight_decay, **settings)

    return type(make.__name__ + "".join(map(str.title, settings)), (Kind,), {"optimizer": optimizer})


gets_lanes(torch_optimizer(optim.SGD, momentum=0.9, nesterov=True))
gets_lanes(torch_optimizer(optim.AdamW))
gets_lanes(torch_optimizer(optim.Adam, amsgrad=True))
gets_lanes(torch_optimizer(optim.Adam, fused=True))
gets_lanes(torch_optimizer(optim.RMSprop, foreach=True))
gets_lanes(torch_optimizer(optim.NAdam))
gets_lanes(torch_optimizer(optim.RAdam))
if hasattr(optim, "Muon"):  # From torch 2.9.
    gets_lanes(torch_optimizer(optim.Muon))


class ByRule(optim.Optimizer):
    def __init__(self, model, run, rule):
        super().__init__(model.parameters(), {"lr": run.hp.lr})
        self.rule = rule

    def step(self):
        for weight in self.param_groups[0]["params"]:
            update = self.rule(weight.data, weight.grad.data, self.state[weight])
            weight.data.add_(update, alpha=-self.param_groups[0]["lr"])


class Rule(Kind):
    def optimizer(self, run, model):
        return ByRule(model, run, self.rule)


@gets_lanes
class Lion(Rule):
    def rule(self, weight, gradient, state):
        momentum = state.setdefault("momentum", torch.zeros_like(weight))
        state["momentum"] = 0.99 * momentum + 0.01 * gradient
        return (0.9 * momentum + 0.1 * gradient).sign()


@gets_lanes
class Lamb(Rule):
    def rule(self, weight, gradient, state):
        square = state.setdefault("square", torch.zeros_like(weight))
        update = gradient / (square.mul_(0.9).addcmul_(gradient, gradient, value=0.1).sqrt() + 1e-6)
        return update * torch.where(update.norm() > 0, weight.norm() / update.norm(), 1.0)


@gets_lanes
class Adafactor(Rule):
    def rule(self, weight, gradient, state):
        square = gradient.square().reshape(len(weight), -1) + 1e-8
        factored = square.mean(1, keepdim=True) * square.mean(0) / square.mean()
        update = gradient * factored.rsqrt().view_as(weight)
        return update / update.square().mean().sqrt().clamp(min=1)


@gets_lanes
class OrthogonalisedBySvd(Rule):
    def rule(self, weight, gradient, state):
        if weight.ndim < 2:
            return gradient
        u, s, vh = torch.linalg.svd(gradient, full_matrices=False)
        return u * (s / (s + 0.1)) @ vh


@gets_lanes
class TwoOptimizers(Kind):
    def optimizer(self, run, model):
        head = optim.SGD(model[-1].parameters(), lr=run.hp.lr * run.hp.knob)
        return [optim.Adam(model[:-1].parameters(), lr=run.hp.lr, betas=(run.hp.knob, 0.99)), head]


@gets_lanes
class GlobalNormClipping(Kind):
    def gradients(self, run):
        run.log("norm", clip_grad_norm_(weights(run), run.hp.knob))
        clip_grad_value_(weights(run), run.hp.knob / 2)


@gets_lanes
class GradientCentralisation(Kind):
    on = Cnn

    def gradients(self, run):
        for weight in weights(run):
            if weight.ndim > 1:
                weight.grad -= weight.grad.mean(tuple(range(1, weight.ndim)), keepdim=True)


@gets_lanes
class GradientNoise(Kind):
    def gradients(self, run):
        for weight in weights(run):
            own = torch.randn(weight.shape, generator=run.generator, device=run.device)
            weight.grad += (own + torch.randn_like(weight)) * run.hp.knob / (1 + run.step) ** 0.55


@gets_lanes
class Sam(Kind):
    def step(self, run, backward):
        backward()
        slope = parameters_to_vector(weight.grad for weight in weights(run))
        start = parameters_to_vector(weights(run)).detach()
        vector_to_parameters(start + run.hp.knob * slope / slope.norm(), weights(run))
        backward()
        vector_to_parameters(start, weights(run))
        run.optimizer.step()


@gets_lanes
class Lookahead(Kind):
    def step(self, run, backward):
        if run.step == 0:
            self.slow = [weight.detach().clone() for weight in weights(run)]
        super().step(run, backward)
        if run.step % 5 == 4:
            for slow, weight in zip(self.slow, weights(run), strict=True):
                weight.data = slow.lerp_(weight.data, run.hp.knob).clone()


@gets_lanes
class Accumulation(Kind):
    def step(self, run, backward):
        backward()
        backward(run.train[torch.randint(len(run.train), (4,))], accumulate=True)
        run.optimizer.step()


@gets_lanes
class AveragedWeights(Kind):
    def model(self, run, model):
        self.average = copy.deepcopy(model)
        return model

    def step(self, run, backward):
        super().step(run, backward)
        for mean, weight in zip(self.average.parameters(), weights(run), strict=True):
            mean.data.mul_(run.hp.knob).add_(weight.data, alpha=1 - run.hp.knob)

    def predictor(self, run):
        return self.average


@gets_lanes
class PredictorThatUndoes(Kind):
    calls = 0

    def predictor(self, run):
        self.calls += 1
        saved = copy.deepcopy(run.model.state_dict())
        with torch.no_grad():
            for weight in weights(run):
                weight += torch.randn_like(weight) * 0.01 * self.calls
        yield run.model
        run.model.load_state_dict(saved)


@gets_lanes
class Schedule(Kind):
    def lr_scale(self, run, progress):
        return min(progress / run.hp.knob + 0.1, math.exp(-run.hp.knob * progress))


@gets_lanes
class PenaltyByEpoch(Kind):
    def loss(self, run, batch):
        return super().loss(run, batch) + run.hp.knob**run.epoch * sum(w.abs().mean() for w in weights(run))


@gets_lanes
class StartsLate(Kind):
    calls = 0

    def loss(self, run, batch):
        self.calls += 1
        loss = super().loss(run, batch)
        return loss if self.calls < run.steps - 1 else loss.sqrt() * self.calls


@gets_lanes
class HistoryList(Kind):
    def model(self, run, model):
        self.history = deque(maxlen=3)
        return model

    def loss(self, run, batch):
        loss = super().loss(run, batch)
        self.history.append(loss.detach())
        return loss / torch.stack(list(self.history)).mean()


@gets_lanes
class ItemInArithmetic(Kind):
    mean, history = 1.0, ()

    def loss(self, run, batch):
        loss = super().loss(run, batch)
        self.mean = run.hp.knob * self.mean + (1 - run.hp.knob) * loss.item()
        self.history = (*self.history, self.mean)
        run.log("mean", self.mean)
        run.log("epoch", run.epoch)
        return loss / self.mean**0.5 * torch.tensor(self.history).mean()


@gets_lanes
class DoubleBackward(Kind):
    def loss(self, run, batch):
        loss = super().loss(run, batch)
        slopes = torch.autograd.grad(loss, weights(run), create_graph=True)
        return loss + run.hp.knob * sum(slope.square().sum() for slope in slopes)


@gets_lanes
class OwnBackwardCall(Kind):
    def loss(self, run, batch):
        x = batch.x.clone().requires_grad_()
        super().loss(run, batch._replace(x=x)).backward(inputs=[x])
        return super().loss(run, batch._replace(x=batch.x + 0.1 * run.hp.knob * x.grad.sign()))


@gets_lanes
class FunctionTransforms(Kind):
    def loss(self, run, batch):
        slopes = torch.func.vmap(torch.func.grad(lambda x: run.model(x).sum()))(batch.x)
        _, change = torch.func.jvp(run.model, (batch.x,), (torch.ones_like(batch.x),))
        return super().loss(run, batch) + run.hp.knob * (slopes.square().mean() + change.square().mean())


@gets_lanes
class Dropout(Kind):
    def model(self, run, model):
        return nn.Sequential(*model[:2], nn.Dropout(run.hp.knob), *model[2:])


@gets_lanes
class Mixup(Kind):
    on = Cnn

    def loss(self, run, batch):
        share = torch.distributions.Beta(run.hp.knob, run.hp.knob).sample()
        partner = torch.randperm(len(batch.x))
        output = run.model(share * batch.x + (1 - share) * batch.x[partner])
        return share * F.cross_entropy(output, batch.y) + (1 - share) * F.cross_entropy(
            output, batch.y[partner]
        )


@gets_lanes
class FocalLossWithSmoothing(Kind):
    on = Gru

    def loss(self, run, batch):
        output = run.model(batch.x)
        chance = (output.softmax(1) * F.one_hot(batch.y, 3).float()).sum(1)
        each = F.cross_entropy(output, batch.y, reduction="none", label_smoothing=0.1)
        return ((1 - chance) ** run.hp.knob * each).mean()


@gets_lanes
class HardestExamples(Kind):
    def batches(self, run):
        with torch.inference_mode():
            everything = run.train[:]
            losses = run.criterion(run.model(everything.x).to(torch.float64), everything.y)
        for rows in losses.clone().topk(32).indices.split(8):
            yield run.train[rows]


@gets_lanes
class OwnInitialisation(Kind):
    def model(self, run, model):
        nn.init.orthogonal_(model[0].weight, gain=1 + run.hp.knob)
        nn.init.normal_(model[2].weight, std=0.3, generator=run.generator)
        nn.init.zeros_(model[4].bias)
        model[2].weight.data /= model[:3](run.train[:].x).std().item()
        model[0].bias.requires_grad_(False)
        return model


@gets_lanes
class SpectralNorm(Kind):
    def model(self, run, model):
        nn.utils.parametrizations.spectral_norm(model[2])
        nn.utils.parametrizations.weight_norm(model[0])
        return model


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 8).round() / 8

    @staticmethod
    def backward(ctx, slope):
        return slope


@gets_lanes
class CustomFunctionAndHooks(Kind):
    def model(self, run, model):
        model[1].register_forward_hook(lambda module, inputs, output: Rounded.apply(output))
        model[0].weight.register_hook(lambda slope: slope * run.hp.knob)
        return model


@gets_lanes
class MaskedWrites(Kind):
    def gradients(self, run):
        for weight in weights(run):
            weight.grad[weight.grad.abs() < 0.01 * run.hp.knob] = 0
            weight.grad[0] = run.hp.knob


@gets_lanes
class FixedRandomProjection(Kind):
    def loss(self, run, batch):
        mix = torch.from_numpy(np.random.default_rng(run.step).normal(size=(5, 5))).to(batch.x)
        noise = torch.empty(5).normal_(generator=torch.Generator().manual_seed(run.epoch)).to(batch.x)
        return super().loss(run, batch._replace(x=batch.x + 0.1 * (batch.x @ mix + noise)))


@gets_lanes
class StopsOnSchedule(Kind):
    def step(self, run, backward):
        super().step(run, backward)
        run.log("val", run.criterion(run.model(run.val[:].x), run.val[:].y).mean())
        if run.step > run.steps * run.hp.knob:
            run.stop()


@gets_lanes
class SkipsLossesThatAreNotFinite(Kind):
    def step(self, run, backward):
        if backward().isfinite():
            run.optimizer.step()


@gets_lanes
class Distillation(Kind):
    def model(self, run, model):
        with torch.no_grad():
            self.teacher = copy.deepcopy(model).requires_grad_(False)
            self.teacher[0].weight.copy_(torch.linspace(-1, 1, 60).view(12, 5))
        return model

    def loss(self, run, batch):
        output = run.model(batch.x)
        return F.smooth_l1_loss(output, batch.y) + run.hp.knob * F.mse_loss(output, self.teacher(batch.x))


@falls_back
class NumpyGlobalGenerator(Kind):
    def loss(self, run, batch):
        scale = np.random.beta(2, 2)  # blamed
        return super().loss(run, batch) * scale


@falls_back
class PythonGlobalGeneratorLate(Kind):
    def step(self, run, backward):
        if run.step < run.steps - 1 or random.random() < 0.999:  # blamed
            super().step(run, backward)


@falls_back
class GlobalGeneratorInPredictor(Kind):
    def predictor(self, run):
        run.model[4].bias.data += random.gauss(0, 1)  # blamed
        return run.model


@falls_back
class GeneratorFromTheSeed(Kind):
    def loss(self, run, batch):
        return super().loss(run, batch) * np.random.default_rng(run.seed).random()  # blamed


@falls_back
class SeedByTheBackDoor(Kind):
    def loss(self, run, batch):  # blamed
        late = run.step == run.steps - 1
        return super().loss(run, batch) * (1 + late * run.generator.initial_seed() % 97)


@falls_back
class Reseeds(Kind):
    def loss(self, run, batch):
        torch.manual_seed(run.step)
        return super().loss(run, batch) * torch.rand(())  # blamed


@falls_back
class BranchOnItem(Kind):
    def step(self, run, backward):
        if backward().item() > run.hp.knob:  # blamed
            run.optimizer.step()


@falls_back
class BranchOnTensor(Kind):
    def step(self, run, backward):
        if run.batch.x.sum() > 0:  # blamed
            super().step(run, backward)


@falls_back
class SwallowsTheRefusal(Kind):
    def loss(self, run, batch):
        loss = super().loss(run, batch)
        try:
            return loss / float(loss.detach())  # blamed
        except Exception:
            return loss


@falls_back
class MathOfItem(Kind):
    def loss(self, run, batch):
        loss = super().loss(run, batch)
        return loss * math.exp(-loss.item())  # blamed


@falls_back
class ThroughNumpy(Kind):
    def loss(self, run, batch):
        return super().loss(run, batch) * np.median(batch.y.abs().cpu().numpy())  # blamed


@falls_back
class TensorFromListOfTensors(Kind):
    def gradients(self, run):
        norms = torch.tensor([weight.grad.norm() for weight in weights(run)])  # blamed
        weights(run)[0].grad /= norms.max()


@falls_back
class ShapeFromData(Kind):
    def loss(self, run, batch):
        each = run.criterion(run.model(batch.x), batch.y)
        return each[each >= each.mean()].mean()  # blamed


@falls_back
class TrackValueInPython(Kind):
    def loss(self, run, batch):
        return super().loss(run, batch) * math.sqrt(run.track.scale)  # blamed


@falls_back
class CatchesASolversError(Kind):
    def gradients(self, run):
        slope = run.model[0].weight.grad
        try:
            slope /= torch.linalg.cholesky(slope.T @ slope - torch.eye(5)).sum()  # blamed
        except torch.linalg.LinAlgError:
            slope /= 2


@falls_back
class TorchAdafactor(Kind):
    def optimizer(self, run, model):
        return optim.Adafactor(model.parameters(), lr=run.hp.lr)

    def step(self, run, backward):
        backward()
        run.optimizer.step()  # blamed


@falls_back
class StateSharedBetweenRuns(Kind):
    runs = []

    def loss(self, run, batch):  # blamed
        if run.step == 0:
            self.runs.append(None)
        return super().loss(run, batch) * len(self.runs)


@falls_back
class Fit(Kind):
    def fit(self, run):  # blamed
        return run.model
