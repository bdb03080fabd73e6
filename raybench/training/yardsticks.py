"""What a constant predictor and a linear model score on a track.

Both stand in for the model's output and are fitted to the track's own loss, so they need to know nothing
of the task: on squared error they are the mean and ridge regression, on cross-entropy the class
frequencies and logistic regression.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raybench.plugins.data import Batch, Split, map_tensors, tensors_in
from raybench.plugins.track import Track, counted_losses
from raybench.training.examples import batch_scores
from raybench.training.factory import RunFactory
from raybench.training.meter import finite

MAX_EXAMPLES = 10_000
MAX_VALUES = 4_000_000
"""A split with more examples or more numbers than these is sampled."""
MAX_COMPONENTS = 256
"""Wider features are reduced to this many principal components."""
RIDGES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-6, 1e-9)
"""Tried in this order, until the validation split stops improving."""
ITERATIONS = 40

Link = Callable[[Tensor], Tensor]


def yardstick_scores(factory: RunFactory, seed: int) -> tuple[float | None, float | None]:
    """The test metric of the best constant and of a linear model, each None where it means nothing."""
    seed_data = factory.seed_data(seed)
    constant = linear = None
    # A track's loss and metric were written for its own model, and may refuse these in any way.
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            problem = _Problem.of(
                seed_data.track, factory.initial_model(seed), seed_data.train, seed_data.val, seed_data.test
            )
            bias = problem.best_constant()
            constant = problem.score(bias, problem.test)
            linear = problem.linear_score(bias)
    except Exception:
        pass
    return finite(constant), finite(linear)


@dataclass(frozen=True)
class _Problem:
    track: Track
    train: Batch
    val: Batch
    test: Batch
    output: Tensor
    """What the track's model gives for a few examples: the shape and type to imitate."""
    link: Link

    @classmethod
    def of(cls, track: Track, model: torch.nn.Module, *splits: Split) -> "_Problem":
        few = splits[0][:8]
        with torch.no_grad():
            output = track.forward(model.eval(), few.x)
        if not (isinstance(output, Tensor) and output.is_floating_point() and len(output) == len(few.index)):
            raise TypeError("the model does not give one tensor of numbers for each example")
        values = sum(tensor.numel() for tensor in tensors_in((few, output))) / len(output)
        size = max(2, min(MAX_EXAMPLES, int(MAX_VALUES / values)))
        train, val, test = (_sample(split, size) for split in splits)
        return cls(track, train, val, test, output, _link(track, output, few.y))

    def _as_output(self, raw: Tensor, batch: Batch) -> Tensor:
        full = raw.to(self.output.dtype).expand(len(batch.index), *self.output.shape[1:])
        return self.link(full.contiguous())

    def loss(self, raw: Tensor) -> Tensor:
        return counted_losses(self.track, self._as_output(raw, self.train), self.train.y).double().mean()

    @torch.no_grad()
    def score(self, raw: Tensor, batch: Batch) -> float:
        return float(
            self.track.summarise(batch_scores(self.track, self._as_output(raw, batch), batch).metric)
        )

    def best_constant(self) -> Tensor:
        bias = torch.zeros_like(self.output[0], dtype=torch.float64, requires_grad=True)
        _minimise(lambda: self.loss(bias), [bias])
        if self.loss(2 * bias + bias.sign()) < self.loss(bias) - 0.5 * self.loss(bias).abs() - 1e-3:
            raise ValueError("the loss has no minimum over free outputs")
        return bias.detach()

    def linear_score(self, constant: Tensor) -> float | None:
        """Features of shape (examples, F) predict the whole output; (examples, T, F), each of T positions."""
        features: list[Any] = [self.track.linear_features(b.x) for b in (self.train, self.val, self.test)]
        if features[0] is None:
            return None
        (train, val, test), variances = _principal_components(features)
        shape = self.output.shape[train.ndim - 1 :]
        if len(variances) * shape.numel() > MAX_VALUES:
            return None
        weight = train.new_zeros(len(variances), shape.numel())
        shift = train.new_zeros(shape, requires_grad=True)

        def predict(x: Tensor, weight: Tensor) -> Tensor:
            return (x @ weight).reshape(*x.shape[:-1], *shape) + shift + constant

        def penalised(whitened: Tensor, scale: Tensor, ridge: float) -> Tensor:
            weight = whitened * scale
            return self.loss(predict(train, weight)) + ridge * weight.square().mean(1).sum()

        sign = 1 if self.track.lower_is_better else -1
        best, chosen = math.inf, None
        for ridge in RIDGES:
            # In these coordinates a squared loss is a round bowl, however the features are correlated.
            scale = (variances + ridge).rsqrt().unsqueeze(1)
            whitened = (weight / scale).requires_grad_()
            _minimise(partial(penalised, whitened, scale, ridge), [whitened, shift])
            weight = whitened.detach() * scale
            held_out = sign * self.score(predict(val, weight), self.val)
            if not held_out <= best:
                break
            best, chosen = held_out, self.score(predict(test, weight), self.test)
        return chosen


def _sample(split: Split, size: int) -> Batch:
    if len(split) <= size:
        return split[:]
    stride = len(split) // size
    return split[torch.arange(size) * len(split) // size + torch.randint(stride, (size,))]


def _link(track: Track, output: Tensor, y: Any) -> Link:
    """The model's last non-linearity, where its loss relies on one: NLL of free outputs has no minimum."""
    for axis in {1, output.ndim - 1} if output.ndim > 1 else ():
        if output.shape[axis] > 1 and output.logsumexp(axis).abs().max() < 1e-4:
            return partial(torch.log_softmax, dim=axis)
        if output.shape[axis] > 1 and output.min() >= 0 and (output.sum(axis) - 1).abs().max() < 1e-4:
            return partial(torch.softmax, dim=axis)
    # On the CPU, where a refusal is an exception and not a failed device assertion.
    for outside, link in ((2.0, torch.sigmoid), (-1.0, torch.nn.functional.softplus)):
        if not _accepts(track, torch.full_like(output, outside, device="cpu"), y):
            return link if _accepts(track, torch.full_like(output, 0.5, device="cpu"), y) else _same
    return _same


def _same(raw: Tensor) -> Tensor:
    return raw


def _accepts(track: Track, output: Tensor, y: Any) -> bool:
    try:
        return bool(track.criterion(output, map_tensors(Tensor.cpu, y)).isfinite().all())
    except Exception:
        return False


def _principal_components(features: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Each split's features, standardised and rotated as the first split's are, and their variances."""
    rows = features[0].double().flatten(0, -2)
    mean, spread = rows.mean(0), rows.std(0)
    spread = torch.where(spread > 0, spread, math.inf)
    rows = (rows - mean) / spread
    if rows.shape[1] > MAX_COMPONENTS:
        axes = torch.svd_lowrank(rows, q=min(MAX_COMPONENTS, len(rows)))[2]
    else:
        axes = torch.linalg.eigh(rows.T @ rows).eigenvectors
    return [((x.double() - mean) / spread) @ axes for x in features], (rows @ axes).square().mean(0)


def _minimise(objective: Callable[[], Tensor], variables: list[Tensor]) -> None:
    optimizer = torch.optim.LBFGS(
        variables,
        max_iter=ITERATIONS,
        history_size=10,
        tolerance_grad=0,
        line_search_fn="strong_wolfe",
        tolerance_change=1e-9,
    )
    with torch.enable_grad():
        unit = abs(objective().item()) or 1.0

        def closure() -> Tensor:
            optimizer.zero_grad()
            loss = objective() / unit
            loss.backward()
            return loss

        optimizer.step(closure)
