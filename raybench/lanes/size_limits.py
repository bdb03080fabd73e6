"""Size limits refuse the runs that are too large to record, or that lanes would not make faster."""

import math
from collections.abc import Sequence

import torch

from raybench.lanes.ir import Operation
from raybench.lanes.refusal import Refused
from raybench.training.factory import SeedData

MOST_OPERATIONS = 10_000_000
MOST_STORED_OPERATIONS = 2_000_000
"""A step that repeats an earlier one's operations stores none."""
MOST_BYTES = 128 << 20
"""For one lane's memory."""
PACK_BYTES = 512 << 20
MOST_MULTIPLY_ADDS = 200_000_000
"""For one step on a CPU. Past it the time goes to arithmetic, at which torch's libraries are better."""

LEFT_FACTOR = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}


def check_data(seed_data: SeedData) -> None:
    if any(split.uncounted_tensors is None for split in (seed_data.train, seed_data.val, seed_data.test)):
        raise Refused("the track's data is a Dataset, and lanes need tensors")
    check_memory(seed_data.tensor_bytes())


def check_memory(size: int) -> None:
    if size > MOST_BYTES:
        raise Refused(f"a run needs over {MOST_BYTES >> 20} MB, too much for lanes")


def check_operations(recorded: int, stored: int = 0) -> None:
    if recorded > MOST_OPERATIONS:
        raise Refused(f"a run takes over {MOST_OPERATIONS:,} operations, too many to record")
    if stored > MOST_STORED_OPERATIONS:
        raise Refused(f"a run has over {MOST_STORED_OPERATIONS:,} operations in steps that do not repeat")


def check_step(step: Sequence[Operation], steps: int, device: torch.device) -> None:
    check_operations(len(step) * steps)
    if device.type == "cpu" and sum(map(_multiply_adds, step)) > MOST_MULTIPLY_ADDS:
        raise Refused("a step is mostly arithmetic, which lanes would not make faster on a CPU")


def _multiply_adds(operation: Operation) -> int:
    name = operation.name.partition(".")[0]
    if name in LEFT_FACTOR:
        return math.prod(operation.results[0].shape) * operation.args[LEFT_FACTOR[name]].shape[-1]
    if name == "convolution":
        # Counted here for its two gradients as well.
        return 3 * math.prod(operation.results[0].shape) * math.prod(operation.args[1].shape[1:])
    return 0
