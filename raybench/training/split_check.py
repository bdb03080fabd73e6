"""Refuses a loss that micro-batches or ranks would change, such as one that compares a batch's examples."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raybench.errors import Unfit
from raybench.plugins.run import Run
from raybench.training.gradients import add_in_parts, even_parts, rows_of, size_of
from raybench.training.ranks import Group
from raybench.training.state import SavedState

TOLERANCES = {"cpu": 1e-3, "cuda": 1e-2}
"""As a share of the gradient's length. A GPU's convolutions round to TF32."""
COPIED_BYTES = 64 << 20


def check_splitting(run: Run) -> None:
    """Compare the gradient of some rows of a batch with that of their two halves. It spoils the run.

    Dropout and batch statistics are switched off for it. A loss that still draws random numbers, as mixup
    does, cannot be compared with itself, and passes.
    """
    ranks = Group.rank.of if Group.rank else 1
    fitting = min(run.track.micro_batch_size or run.hp.batch_size, -(-run.hp.batch_size // ranks))
    if fitting >= run.hp.batch_size:
        return
    batch = next(iter(run.idea.batches(run)))
    if (count := min(size_of(batch), max(fitting, 4))) < 2:
        return
    batch = rows_of(batch, slice(0, count))
    vars(run.track)["autocast"] = None
    for module in run.model.modules():
        module.training = isinstance(module, nn.RNNBase)  # cuDNN has no backward pass in evaluation mode.
    before, state = _draws(run), SavedState([run.idea, run.model], tensors="untrained", budget=COPIED_BYTES)
    found: list[Tensor] = []
    weights = [weight for weight in run.model.parameters() if weight.requires_grad]
    for most in (count, -(-count // 2)):
        state.restore()
        run.model.zero_grad()
        add_in_parts(run, batch, even_parts(range(count), most))
        if _draws(run) != before or not weights:
            return
        found.append(torch.cat([_gradient(weight) for weight in weights]))
    whole, halves = found
    tolerance = max(TOLERANCES[run.device.type], 8 * torch.finfo(whole.dtype).eps)
    if torch.dist(whole, halves) > tolerance * whole.norm():
        how = f"over {ranks} ranks" if ranks > 1 else "into micro-batches"
        raise Unfit(
            f"Its loss is not a mean over examples, so splitting a batch {how} would change the gradient. "
            "Train it on whole batches in one process."
        )


def _gradient(weight: Tensor) -> Tensor:
    return (torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()).flatten()


def _draws(run: Run) -> list[Any]:
    states = [torch.get_rng_state(), run.generator.get_state()]
    states += [torch.cuda.get_rng_state(run.device)] if run.device.type == "cuda" else []
    _, key, *rest = np.random.get_state()
    return [random.getstate(), np.asarray(key).tobytes(), rest, *(state.tolist() for state in states)]
