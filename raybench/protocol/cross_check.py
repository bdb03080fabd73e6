"""The matched configs of a cross-check: the losing arm at the winner's step size and weight decay."""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from raybench.plugins.space import Config, canonical
from raybench.protocol.grids import rounded
from raybench.protocol.needs import Asking
from raybench.protocol.plan import Plan
from raybench.protocol.tuning import Search, Tried

ATTEMPTS = 5
LARGEST_JUMP = math.log(10)
ROUNDS = 4
SHARE_LEFT = 0.05
"""The share of the gap in the weights' norm that a match may leave."""
PROGRESS = 0.8
"""The search stops when a round leaves more than this share of the gap, since decay cannot close it."""


class SecantSearch(NamedTuple):
    """The settings of a search for the value of a knob that gives a norm its target.

    The norm is roughly a power of the knob, so the secant method on log scales converges in a few steps.
    """

    knob: str
    norm: Callable[[Tried], float | None]
    tolerance: float
    """Two norms whose log ratio is this small count as equal."""
    power: float
    """The power that is assumed until two points have measured it."""
    powers: tuple[float, float]
    """The range to which a measured power is held."""


RATE = SecantSearch("lr", attrgetter("update_norm"), 0.003, 1.0, (0.3, 2.0))
DECAY = SecantSearch("weight_decay", attrgetter("weight_norm"), 1e-4, -0.3, (-1.0, -0.001))


def most_tunings(plan: Plan) -> int:
    """Return the largest number of configs that matching one loser can score."""
    return 1 + ATTEMPTS + plan.may_decay * (1 + ROUNDS * (2 * ATTEMPTS + 1))


def at_winners_step(loser: Search, winner: Search, plan: Plan) -> Asking[Config]:
    """Return a config with the winner's weight decay, and a rate that makes the loser's steps as long."""
    theirs = winner.best
    shared = {"weight_decay", *plan.inherited}
    if not _within_reach(theirs.config.get("weight_decay", 0.0), loser):
        shared.remove("weight_decay")
    config = {knob: value for knob, value in loser.best.config.items() if knob not in shared}
    config |= {knob: value for knob, value in theirs.config.items() if knob in shared}
    if theirs.update_norm is None:
        return {**config, "lr": theirs.config["lr"]}
    return (yield from _secant_search(RATE, loser, config, theirs))


def at_winners_weights(loser: Search, winner: Search, config: Config) -> Asking[Config]:
    """Return `config` with the weight decay that leaves the loser's weights as large as the winner's.

    An idea can decay the weights by itself, as a penalty in its loss does, and no knob then shows how much.
    """
    theirs = winner.best

    def miss_at(config: Config) -> Asking[float]:
        [ours] = yield from loser.score([config])
        if not (ours.weight_norm and theirs.weight_norm):
            return math.nan
        return math.log(ours.weight_norm / theirs.weight_norm)

    miss = yield from miss_at(config)
    search = DECAY._replace(tolerance=max(DECAY.tolerance, SHARE_LEFT * abs(miss)))
    # Each knob moves the other's norm a little, so the two searches alternate.
    for _ in range(ROUNDS):
        # Zero has no logarithm, so more decay than none starts at the least that an arm tried.
        decay = config["weight_decay"] or (miss > 0 and _least_decay(loser, winner))
        if not (decay and abs(miss) > search.tolerance):
            break
        decayed = yield from _secant_search(search, loser, {**config, "weight_decay": decay}, theirs)
        matched = yield from _secant_search(RATE, loser, decayed, theirs)
        left = yield from miss_at(matched)
        if not abs(left) < PROGRESS * abs(miss):
            break
        config, miss = matched, left
    return config


def _least_decay(*searches: Search) -> float:
    decays = (item.config.get("weight_decay") for search in searches for item in search.tried.values())
    return min(filter(None, decays), default=0.0)


def _secant_search(search: SecantSearch, loser: Search, config: Config, theirs: Tried) -> Asking[Config]:
    """Return `config` with the value of one knob that brought the loser's norm nearest the winner's."""
    if not (target := search.norm(theirs)):
        return config

    def points(tried: list[Tried]) -> list[tuple[float, float]]:
        norms = ((item.config[search.knob], search.norm(item)) for item in tried)
        return [(value, math.log(norm / target)) for value, norm in norms if value and norm]

    knob = search.knob
    known = points(
        [t for t in loser.tried.values() if canonical({**t.config, knob: config[knob]}) == canonical(config)]
    )
    for _ in range(ATTEMPTS):
        known.sort(key=lambda point: abs(point[1]))
        if known and abs(known[0][1]) <= search.tolerance:
            break
        value = _next_value(search, known) if known else config[knob]
        if value in dict(known) or not (found := points((yield from loser.score([{**config, knob: value}])))):
            break
        known += found
    return {**config, knob: min(known, key=lambda point: abs(point[1]))[0]} if known else config


def _within_reach(weight_decay: float, loser: Search) -> bool:
    """Return whether the loser can bear this decay. AdamW's decay of 1 would cripple plain Adam."""
    tried = [item.config.get("weight_decay", 0.0) for item in loser.tried.values()]
    return weight_decay <= max(tried) or loser.best.config.get("weight_decay", 0.0) == max(tried)


def _next_value(search: SecantSearch, nearest_first: list[tuple[float, float]]) -> float:
    value, miss = nearest_first[0]
    power = search.power
    if len(nearest_first) > 1:
        other_value, other_miss = nearest_first[1]
        power = min(
            max((other_miss - miss) / math.log(other_value / value), search.powers[0]), search.powers[1]
        )
    return rounded(value * math.exp(min(max(-miss / power, -LARGEST_JUMP), LARGEST_JUMP)))
