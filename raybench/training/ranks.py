"""What the ranks of a data-parallel run exchange.

Every rank runs the whole loop, with every hook, on the same global batch. They differ only inside
`backward`, where each takes its own rows and the gradients are then averaged. So all hold the same state
between steps, and an idea stays single-model code.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, distributed

from raybench.errors import Unfit
from raybench.plugins.run import Run
from raybench.plugins.streams import own_stream, stream_seed

BUCKET_BYTES = 32 << 20
"""Tensors are exchanged in flat copies of about this size."""
BATCH_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Rank(NamedTuple):
    """This process's place among those of its run."""

    number: int
    of: int

    def rows(self, size: int) -> range:
        """Return this rank's rows of a batch. The first rank always has some."""
        return range(*(-(-size * k // self.of) for k in (self.number, self.number + 1)))


class Group:
    """Holds the rank of this process while it is in a process group."""

    rank: ClassVar[Rank | None] = None


@contextmanager
def joined(rank: Rank, meeting_file: Path, device: str) -> Iterator[None]:
    """Form torch's default process group with the other ranks, which are all on this machine."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = "lo0" if sys.platform == "darwin" else "lo"
    # NCCL refuses ranks that share a GPU.
    use_nccl = device == "cuda" and torch.cuda.device_count() >= rank.of
    store = distributed.FileStore(str(meeting_file), rank.of)
    backend = "cpu:gloo,cuda:nccl" if use_nccl else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank.number, world_size=rank.of)
    Group.rank = rank
    try:
        yield
    finally:
        Group.rank = None


def leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def own_draws(run: Run, rank: Rank) -> Iterator[None]:
    """Give this rank random streams of its own, so that dropout differs between the shards of a batch."""
    seed = stream_seed(int(torch.randint(1 << 62, (), device="cpu")), f"rank/{rank.number}")
    shared = run.generator.get_state()
    run.generator.manual_seed(stream_seed(seed, "idea"))
    with own_stream(seed, run.device):
        yield
    run.generator.set_state(shared)


@torch.no_grad()
def exchange(run: Run, rank: Rank, loss: Tensor) -> None:
    """Average the gradients and the loss in place, and take the first rank's batch statistics."""
    optimized = (weight for group in run.optimizer.param_groups for weight in group["params"])
    weights = [w for w in dict.fromkeys([*run.model.parameters(), *optimized]) if w.requires_grad]
    # A weight that no rank used keeps no gradient, so that the optimizer passes it over as in one process.
    flags = [run.stopped, *(weight.grad is not None for weight in weights)]
    distributed.all_reduce(counts := torch.tensor(flags, dtype=torch.int32, device="cpu"))
    stopped, *used = counts.tolist()
    if 0 < stopped < rank.of:
        raise disagreement("whether to stop")
    gradients = []
    for weight in (weight for weight, users in zip(weights, used, strict=True) if users):
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        if weight.grad.is_sparse:
            raise Unfit("Sparse gradients cannot be averaged over several ranks. Use sparse=False.")
        gradients.append(weight.grad)

    def average(flat: Tensor) -> None:
        distributed.all_reduce(flat)
        flat /= rank.of

    _in_buckets(average, [loss, *gradients])
    # No other buffer is taken over, since one rank's may hold what it alone knows of its rows.
    named = run.model.named_buffers()
    buffers = [buffer for name, buffer in named if name.rpartition(".")[2] in BATCH_STATISTICS]
    _in_buckets(partial(distributed.broadcast, src=0), buffers, keep=rank.number == 0)


def _in_buckets(collective: Callable[[Tensor], Any], tensors: Sequence[Tensor], keep: bool = False) -> None:
    """Apply a collective to flat copies of the tensors, and write the result back unless they `keep`."""
    for bucket in _buckets(tensors):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        parts = flat.split([tensor.numel() for tensor in bucket])
        for tensor, part in () if keep else zip(bucket, parts, strict=True):
            # An expanded buffer, such as a model's position ids, is a constant that cannot be written to.
            if all(stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
                tensor.data.copy_(part.view(tensor.shape))


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    for kind in dict.fromkeys((tensor.dtype, tensor.device) for tensor in tensors):
        bucket, size = [], 0
        for tensor in (tensor for tensor in tensors if (tensor.dtype, tensor.device) == kind):
            bucket.append(tensor)
            if (size := size + tensor.nbytes) >= BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
        if bucket:
            yield bucket


def disagreement(subject: str) -> Unfit:
    """Return the refusal of an arm whose ranks do not hold the same state."""
    return Unfit(
        f"Its ranks came to disagree on {subject}. Each sees only its own rows in `loss` and in the "
        "model's forward pass, so nothing from there can be kept. Train it in one process."
    )
