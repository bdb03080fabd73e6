"""Reserving unused seeds, and a share of the lake's error budget, for a replication."""

import random
import time
from collections import defaultdict
from collections.abc import Sequence

from raybench import ids
from raybench.inputs.comparisons import Planned, PlannedComparison
from raybench.lake import Lake
from raybench.protocol.design import Design


def replication_id(pairing: PlannedComparison, design: Design) -> str:
    return ids.replication_id(pairing.track.id, pairing.baseline.id, pairing.idea.id, pairing.plan, design)


def reserved(lake: Lake) -> dict[str, int]:
    granted = lake.scan("replications").filter(granted=True).sort("number", descending=True)
    return dict(granted.select("replication_id", "number").collect().iter_rows())


def last_number(lake: Lake, planned: Planned, design: Design) -> int:
    """Return the highest j that a sweep would be tested at."""
    if not design.replicate:
        return 1
    numbers = reserved(lake)
    keys = [replication_id(entry, design) for entry in planned if isinstance(entry, PlannedComparison)]
    new = sum(key not in numbers for key in keys)
    return max(numbers.values(), default=0) + new if new else max((numbers[key] for key in keys), default=1)


def reserve(lake: Lake, sweep_id: str, pairings: Sequence[PlannedComparison], design: Design) -> list[int]:
    """Return each comparison's number j in this lake: the one it was given before, or the next.

    Object stores have no locks. So a driver writes its claim and then reads: of two that claim one number, at
    least one sees the other, and moves on to a later one. On NFS each may miss the other, so there the
    lake decides as well.
    """
    names = {replication_id(pairing, design): pairing for pairing in pairings}

    def write(numbers: dict[str, int], *, granted: bool) -> None:
        rows = [
            {"replication_id": key, "number": number, "granted": granted}
            | {"track": names[key].track.name, "idea": names[key].idea.name}
            for key, number in numbers.items()
        ]
        lake.append("replications", rows, sweep_id)

    claimed, lost = False, set[int]()
    while names.keys() - (numbers := reserved(lake)).keys():
        missing = [key for key in names if key not in numbers]
        claims = defaultdict(set)
        for key, number in lake.scan("replications").select("replication_id", "number").collect().iter_rows():
            claims[number].add(key)
        alone = {
            min(keys): number for number, keys in claims.items() if len(keys) == 1 and number not in lost
        }
        ours = {key: alone[key] for key in missing if key in alone}
        lost |= {number for key, number in ours.items() if not lake.reserve(f"replication-{number}", key)}
        if undisputed := {key: number for key, number in ours.items() if number not in lost}:
            write(undisputed, granted=True)
        elif claimed:
            claimed = False
            time.sleep(random.SystemRandom().uniform(0, 0.2))
        else:
            claimed = True
            write(
                {key: number for number, key in enumerate(missing, max(claims, default=0) + 1)}, granted=False
            )
    return [numbers[replication_id(pairing, design)] for pairing in pairings]
