"""What the cluster has to offer, and reserving a part of it."""

from collections import Counter
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from raybench.errors import InputError
from raybench.execution.messages import Booking
from raybench.execution.shares import bundle, default_share, slots_on

Resources = dict[str, float]


def live_nodes() -> dict[str, Resources]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def slots_by_node(share: float) -> dict[str, int]:
    return {node: slots_on(has.get("CPU", 0), has.get("GPU", 0), share) for node, has in live_nodes().items()}


def choose_share(booking: Booking) -> float:
    """How many GPUs each trial gets: 0 for a core instead."""
    gpus = [node.get("GPU", 0) for node in live_nodes().values()]
    most = max([*gpus, *(node.get("GPU", 0) for node in _autoscalers_node_types(booking))])
    if booking.gpus_per_trial is None:
        return default_share(sum(gpus), booking.workers) or min(most, 1)
    if booking.gpus_per_trial > most:
        where = "no node of the cluster has more than" if booking.address else "this machine's torch can use"
        raise InputError(
            f"--gpus-per-trial is {booking.gpus_per_trial:g}, but {where} {most:g} GPU{'s' * (most != 1)}.",
            f"Give at most {most:g}." if most else "Leave it out to train on CPUs.",
        )
    return booking.gpus_per_trial


def _autoscalers_node_types(booking: Booking) -> list[Resources]:
    """A cluster that has scaled down to its head may still be able to add nodes with GPUs."""
    config: Any = ray._private.state.state.get_cluster_config() if booking.address else None
    return [dict(group.resources) for group in config.node_group_configs if group.max_count] if config else []


def is_placed(group: PlacementGroup) -> bool:
    return ray.util.placement_group_table(group)["state"] == "CREATED"


def reserve(count: int, share: float) -> list[PlacementGroup]:
    return [ray.util.placement_group([bundle(share)]) for _ in range(count)]


def reserve_evenly(count: int, share: float, capacity: int) -> list[PlacementGroup]:
    """Ray fills one GPU with fractions before it starts on the next. So fill all, and keep some on each."""
    placed: list[tuple[int, PlacementGroup]] = []
    on_node: Counter[str] = Counter()
    for _ in range(capacity):
        [group] = reserve(1, share)
        if not group.wait(timeout_seconds=1):
            ray.util.remove_placement_group(group)
            break
        node = ray.util.placement_group_table(group)["bundles_to_node_id"][0]
        placed.append((on_node[node] % slots_on(0, 1, share), group))
        on_node[node] += 1
    groups = [group for _, group in sorted(placed, key=lambda pair: pair[0])]
    for spare in groups[count:]:
        ray.util.remove_placement_group(spare)
    return groups[:count] + reserve(count - len(groups), share)
