"""Finds what the cluster has to offer, and how much of it each trial gets."""

from collections import Counter

import ray
from ray.util.placement_group import PlacementGroup

from raybench.errors import InputError
from raybench.execution.ray.messages import ResourceRequest
from raybench.execution.ray.shares import bundle, default_share, slots_on


def _live_nodes() -> dict[str, dict[str, float]]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def slots_by_node(share: float) -> dict[str, int]:
    """Return how many trials each live node could hold."""
    return {
        node: slots_on(has.get("CPU", 0), has.get("GPU", 0), share) for node, has in _live_nodes().items()
    }


def choose_share(request: ResourceRequest) -> float:
    """Return how many GPUs each trial gets, or 0 for a core instead."""
    nodes = _live_nodes().values()
    gpus = [node.get("GPU", 0) for node in nodes]
    if request.gpus_per_trial is None:
        return default_share(sum(gpus), request.workers)
    # Of a cluster that has scaled down to its head, only the user knows what the autoscaler can add.
    scaled_down = not any(node.get("CPU") or node.get("GPU") for node in nodes)
    if request.gpus_per_trial > (most := max(gpus)) and not scaled_down:
        where = "no node of the cluster has more than" if request.address else "this machine's torch can use"
        raise InputError(
            f"--gpus-per-trial is {request.gpus_per_trial:g}, but {where} {most:g} GPU{'s' * (most != 1)}.",
            f"Give at most {most:g}." if most else "Leave it out to train on CPUs.",
        )
    return request.gpus_per_trial


def block_all_but(count: int, share: float, capacity: int) -> list[PlacementGroup]:
    """Reserve all but `count` free shares, which are left evenly spread over the GPUs.

    Ray fills one GPU with fractions before it starts on the next. Remove the returned groups once the trials
    have taken the gaps.
    """
    placed: list[tuple[int, PlacementGroup]] = []
    on_node: Counter[str] = Counter()
    for _ in range(capacity):
        group = ray.util.placement_group([bundle(share)])
        if not group.wait(timeout_seconds=1):
            ray.util.remove_placement_group(group)
            break
        node = ray.util.placement_group_table(group)["bundles_to_node_id"][0]
        placed.append((on_node[node] % slots_on(0, 1, share), group))
        on_node[node] += 1
    groups = [group for _, group in sorted(placed, key=lambda pair: pair[0])]
    for gap in groups[:count]:
        ray.util.remove_placement_group(gap)
    return groups[count:]
