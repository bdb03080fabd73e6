"""The arithmetic of slots. A slot is the place of one job: a share of a node's GPUs, or else one core."""

import math

PRECISION = 10_000
"""Ray counts resources in ten-thousandths."""


def default_share(gpus: float, workers: int | None) -> float:
    """A whole GPU for each trial, or less when more workers than GPUs were asked for."""
    if not gpus:
        return 0
    return PRECISION // math.ceil((workers or 1) / gpus) / PRECISION


def slots_on(cores: float, gpus: float, share: float) -> int:
    if not share:
        return int(cores)
    return int(gpus // share) if share > 1 else int(gpus) * (PRECISION // int(share * PRECISION))


def bundle(share: float) -> dict[str, float]:
    return {"GPU": share} if share else {"CPU": 1}
