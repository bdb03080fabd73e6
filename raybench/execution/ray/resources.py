"""Finds what the cluster has to offer, and how much of it each trial gets."""

from collections import Counter

import ray
from ray.util.placement_group import PlacementGroup

from raybench.execution.ray.messages import ResourceRequest
from raybench.execution.ray.shares import TrialSize, checked_size


def live_nodes() -> dict[str, dict[str, float]]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def slots_by_node(size: TrialSize) -> dict[str, int]:
    """Return how many trials each live node could hold."""
    return {node: size.slots_in(has) for node, has in live_nodes().items()}


def choose_size(request: ResourceRequest) -> TrialSize:
    """Return what each trial gets, and refuse more than any node has."""
    return checked_size(request, list(live_nodes().values()))


def block_all_but(count: int, size: TrialSize, capacity: int) -> list[PlacementGroup]:
    """Reserve all but `count` free shares, which are left evenly spread over the GPUs.

    Ray fills one GPU with fractions before it starts on the next. Remove the returned groups once the trials
    have taken the gaps.
    """
    placed: list[tuple[int, PlacementGroup]] = []
    on_node: Counter[str] = Counter()
    for _ in range(capacity):
        group = ray.util.placement_group([size.bundle])
        if not group.wait(timeout_seconds=1):
            ray.util.remove_placement_group(group)
            break
        node = ray.util.placement_group_table(group)["bundles_to_node_id"][0]
        placed.append((on_node[node] % size._replace(cores=0).slots_on(0, 1), group))
        on_node[node] += 1
    groups = [group for _, group in sorted(placed, key=lambda pair: pair[0])]
    for gap in groups[:count]:
        ray.util.remove_placement_group(gap)
    return groups[count:]
