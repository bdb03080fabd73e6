"""Refuses a loss that micro-batches or ranks would change, such as one that compares a batch's examples."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from raybench.errors import Unfit
from raybench.plugins.data import Batch, map_tensors
from raybench.plugins.run import Run
from raybench.plugins.streams import global_states
from raybench.training.gradients import add_in_parts, even_parts, rows_of, size_of
from raybench.training.ranks import Group
from raybench.training.scoring import undisturbed
from raybench.training.state import SavedState
from raybench.training.weight_sample import WeightSample
from raybench.training.work import uncounted

TESTED_STEPS = 10
"""The loss is tested at up to this many steps of each run, since a term may be switched on at any time."""
TOLERANCES = {"cpu": 1e-3, "cuda": 1e-2}
"""As a share of the gradient's length. A GPU's convolutions round to TF32."""
NUDGE = 4e-6
"""A relative change of the weights that is a little larger than float32's rounding."""
COPIED_BYTES = 1 << 30


def check_splitting(run: Run, batch: Batch) -> None:
    """At some steps, compare the gradient of some rows with that of their two halves, and leave no trace.

    Dropout and batch statistics are switched off for it. A loss that still draws random numbers, as mixup
    does, cannot be compared with itself, and passes.
    """
    ranks, most = Group.rank.of if Group.rank else 1, run.track.micro_batch_size
    if ranks == 1 and not most:
        return
    # The stride is odd, so that it meets both kinds of step of an idea that alternates.
    if run.step % (max(3, math.ceil(run.steps / TESTED_STEPS)) | 1) and run.step != run.steps - 1:
        return
    size = size_of(batch)
    if (fitting := min(most or size, -(-size // ranks))) >= size:
        return
    is_changed = False
    # An error of the loss's own comes again in training. Here it may only lack memory or training mode.
    with _trial(run) as restore, suppress(Exception):
        is_changed = _halves_differ(run, rows_of(batch, slice(0, max(fitting, 4))), restore)
    if is_changed:
        how = f"over {ranks} ranks" if ranks > 1 else "into micro-batches"
        raise Unfit(
            f"At step {run.step} its loss is not a mean over examples, so splitting a batch {how} would "
            "change the gradient. Train it on whole batches in one process."
        )


@contextmanager
def _trial(run: Run) -> Iterator[Callable[[], Any]]:
    """Undo afterwards all that evaluating the loss does. It yields a function that undoes it so far."""
    splits, weights = [run.train, run._val], list(run.model.parameters())
    trained = {weight: weight.grad for weight in weights if weight.requires_grad}
    frozen = SavedState([weight for weight in weights if not weight.requires_grad], budget=COPIED_BYTES >> 4)
    own = SavedState([run], skip=[run.track, run.optimizer, *splits, *weights], budget=COPIED_BYTES)
    data = [split.uncounted_tensors for split in splits]
    others = SavedState([run.track, *splits], skip=[run.model, *data], tensors="none")

    def restore() -> bool:
        for weight in trained:
            weight.grad = None
        restored = [state.restore() for state in (frozen, own, others)]
        return all(restored)

    with undisturbed(run), uncounted(), run._work.same_pass(), torch.enable_grad():
        yield restore
    if not restore():
        raise Unfit(
            "Its loss writes to a tensor that is too large to copy, so it cannot be tested on split batches. "
            "Train it on whole batches in one process."
        )
    for weight, gradient in trained.items():
        weight.grad = gradient


def _halves_differ(run: Run, batch: Batch, restore: Callable[[], Any]) -> bool:
    weights = [weight for weight in run.model.parameters() if weight.requires_grad]
    count, before = size_of(batch), _draws(run)

    def gradient(most: int) -> Tensor:
        restore()
        vars(run.track)["autocast"] = None
        for module in run.model.modules():
            # cuDNN has no backward pass in evaluation mode.
            module.training = isinstance(module, nn.RNNBase)
        copy = map_tensors(lambda x: x.detach().clone().requires_grad_(x.requires_grad), batch)
        add_in_parts(run, copy, even_parts(range(count), most), retain_graph=True)
        dense = [torch.zeros_like(w) if w.grad is None else w.grad.to_dense() for w in weights]
        return WeightSample(dense).values()

    whole = gradient(count)
    if _draws(run) != before:
        return False
    gap, precision = torch.dist(whole, gradient(-(-count // 2))), _precision(weights)
    if not gap > max(TOLERANCES[run.device.type], 8 * precision) * whole.norm():
        return False
    # Rounding alone can tip a ReLU, or be all that is left of a perfect fit. Then a nudge does as much.
    for seed, sign in ((0, 1), (0, -1), (1, 1), (1, -1)):
        with _nudged(weights, sign * max(NUDGE, precision), seed):
            if not gap > 4 * torch.dist(whole, gradient(count)):
                return False
    return True


def _precision(weights: Sequence[Tensor]) -> float:
    return max(torch.finfo(weight.dtype).eps for weight in weights)


@contextmanager
def _nudged(weights: Sequence[Tensor], share: float, seed: int) -> Iterator[None]:
    """Change each weight by a share of itself, up or down at random, for a while."""
    values, generator = [w.data.to("cpu", copy=True) for w in weights], torch.Generator().manual_seed(seed)
    try:
        for weight, value in zip(weights, values, strict=True):
            signs = torch.randn(value.shape, generator=generator, device="cpu").sign()
            weight.data.copy_(value * (1 + share * signs))
        yield
    finally:
        for weight, value in zip(weights, values, strict=True):
            weight.data.copy_(value)


def _draws(run: Run) -> list[Any]:
    states = [run.generator.get_state()]
    states += [torch.cuda.get_rng_state(run.device)] if run.device.type == "cuda" else []
    return [global_states(), *(state.tolist() for state in states)]
