"""The config for a cross-check: the losing arm at the winner's weight decay and step size."""

import math

from raybench.plugins.space import Config
from raybench.protocol.grids import rounded
from raybench.protocol.needs import Asking
from raybench.protocol.plan import Plan
from raybench.protocol.tuning import Search, Tried

TOLERANCE = 0.003
"""Update norms this near, as a log ratio, are the same step size."""
ATTEMPTS = 5
LARGEST_JUMP = math.log(10)


def matched_config(loser: Search, winner: Search, plan: Plan) -> Asking[Config]:
    theirs = winner.best
    shared = {"weight_decay", *plan.inherited}
    if not _within_reach(theirs.config.get("weight_decay", 0.0), loser):
        shared.remove("weight_decay")
    config = {knob: value for knob, value in loser.best.config.items() if knob not in shared}
    config |= {knob: value for knob, value in theirs.config.items() if knob in shared}
    if theirs.update_norm is None:
        return {**config, "lr": theirs.config["lr"]}

    # The norm is near a power of the rate, so on log scales a secant finds it in a step or two.
    def points(tried: list[Tried]) -> list[tuple[float, float]]:
        assert theirs.update_norm is not None
        return [
            (t.config["lr"], math.log(t.update_norm / theirs.update_norm)) for t in tried if t.update_norm
        ]

    known = points([t for t in loser.tried.values() if {**t.config, "lr": config["lr"]} == config])
    for _ in range(ATTEMPTS):
        known.sort(key=lambda point: abs(point[1]))
        if known and abs(known[0][1]) <= TOLERANCE:
            break
        rate = _next_rate(known) if known else config["lr"]
        if rate in dict(known) or not (found := points((yield from loser.score([{**config, "lr": rate}])))):
            break
        known += found
    return {**config, "lr": min(known, key=lambda point: abs(point[1]))[0]} if known else config


def _within_reach(weight_decay: float, loser: Search) -> bool:
    """A decoupled decay of 1 would cripple a loser that adds it to the gradient, and so check nothing."""
    tried = [item.config.get("weight_decay", 0.0) for item in loser.tried.values()]
    return weight_decay <= max(tried) or loser.best.config.get("weight_decay", 0.0) == max(tried)


def _next_rate(nearest_first: list[tuple[float, float]]) -> float:
    rate, miss = nearest_first[0]
    slope = 1.0
    if len(nearest_first) > 1:
        other_rate, other_miss = nearest_first[1]
        slope = min(max((other_miss - miss) / math.log(other_rate / rate), 0.3), 2.0)
    return rounded(rate * math.exp(min(max(-miss / slope, -LARGEST_JUMP), LARGEST_JUMP)))
