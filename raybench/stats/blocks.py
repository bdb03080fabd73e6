"""Cutting a fixed test set into blocks, whose spread measures the luck of that set."""

import math

import numpy as np

TEST_BLOCKS = 20


def block_positions(
    examples: int, targets: np.ndarray | None = None, *, classes: bool = False
) -> list[np.ndarray]:
    """Return the positions of the examples in each block.

    Blocks are contiguous, because neighbours in a time series share their luck and must not count as separate
    evidence. But a set that is sorted by class would give blocks of one class, on which AUC does not exist.
    There, block k is made of the k-th contiguous part of each class.

    `targets` has a row for each example. Whole numbers and one-hot rows count as classes if `classes` says
    so, or if there are few of them. Many would more likely be a count that grows with time.

    >>> [block.tolist() for block in block_positions(40, np.arange(40) // 20)[:2]]
    [[0, 20], [1, 21]]
    """
    order = np.arange(examples)
    if (
        targets is not None
        and len(targets) == examples
        and (labels := _labels(targets.reshape(examples, -1))) is not None
    ):
        sizes = np.diff([0, *np.flatnonzero(np.diff(labels)) + 1, examples])
        if (classes or len(sizes) <= TEST_BLOCKS) and len(sizes) == len(np.unique(labels)):
            share_of_its_class = np.concatenate([(np.arange(size) + 0.5) / size for size in sizes])
            order = share_of_its_class.argsort(kind="stable")
    return [np.sort(block) for block in np.array_split(order, min(TEST_BLOCKS, examples))]


def standard_error(blocks: np.ndarray) -> float:
    """Return the standard error of the mean of one value for each block. It is infinite below two blocks."""
    return float(blocks.std(ddof=1)) / math.sqrt(blocks.size) if blocks.size > 1 else math.inf


def _labels(targets: np.ndarray) -> np.ndarray | None:
    """Return each example's class, or None for targets that are neither whole numbers nor one-hot rows."""
    if not np.array_equal(targets, np.rint(targets)):
        return None
    if targets.shape[1] == 1:
        return targets[:, 0]
    return targets.argmax(1) if (targets >= 0).all() and (targets.sum(1) == 1).all() else None
