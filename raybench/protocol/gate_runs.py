"""Turns the counts of runs that the gate's rule wants into needs, on seeds that nothing else uses."""

from collections.abc import Mapping
from typing import NamedTuple

from raybench.ids import digest
from raybench.protocol.comparison import Phase
from raybench.protocol.gate import Judging, Ruling
from raybench.protocol.needs import Asking, Need
from raybench.protocol.outcome import ROLES, Role

FIRST_GATE_SEED, BLOCK, BLOCKS = 1_100_000_000, 16, 62_500_000
FIRST_TOTAL_SEEDS: Mapping[Role, int] = {"baseline": 2_100_000_000, "idea": 2_110_000_000}
"""The seeds of the start and of the incumbent when the total gain is measured. No decision uses them."""


class Fetched(NamedTuple):
    """The score of each run of both arms, and the last error of each arm that had one."""

    scores: dict[Role, list[float | None]]
    errors: dict[Role, str]


def own_seeds(line: str, faced: int, arm_id: str) -> range:
    """Return the seeds of an arm that challenges incumbent number `faced`, which is -1 for the start.

    They are drawn by a hash. So a gate that is run again meets the same ones, with nothing to reserve, and no
    edit inherits the luck of its parent's.
    """
    first = FIRST_GATE_SEED + BLOCK * (int(digest("gate", line, faced, arm_id), 16) % BLOCKS)
    return range(first, first + BLOCK)


def rule_steps(judging: Judging, seeds: Mapping[Role, range], fetched: Fetched) -> Asking[Ruling]:
    """Ask for what a rule wants beyond the scores that `fetched` has already, and add the answers to it."""
    try:
        wanted = next(judging)
        while True:
            counts = {"baseline": wanted.incumbent, "idea": wanted.candidate}
            yield from _fetch("tune", {role: seeds[role][: counts[role]] for role in ROLES}, fetched)
            wanted = judging.send((list(fetched.scores["idea"]), list(fetched.scores["baseline"])))
    except StopIteration as stop:
        return stop.value


def total_steps(runs: int, *, in_turn: bool) -> Asking[Fetched]:
    """Ask for runs of the start, as the baseline, and of the incumbent, on seeds that chose nothing."""
    fetched = Fetched({role: [] for role in ROLES}, {})
    for count in range(1 if in_turn else runs, runs + 1):
        seeds = {role: range(first, first + count) for role, first in FIRST_TOTAL_SEEDS.items()}
        yield from _fetch("confirm", seeds, fetched)
    return fetched


def _fetch(phase: Phase, seeds: Mapping[Role, range], fetched: Fetched) -> Asking[None]:
    """Each run is a need of its own, so that one that fails does not take the others' scores with it."""
    runs = [(role, seed) for role in ROLES for seed in seeds[role][len(fetched.scores[role]) :]]
    needs = [Need(role, phase, {}, range(seed, seed + 1)) for role, seed in runs]
    for (role, _), answer in zip(runs, (yield needs) if needs else (), strict=True):
        fetched.scores[role] += answer.metrics
        if answer.error:
            fetched.errors[role] = answer.error
