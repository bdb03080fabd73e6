"""The nurseries of a cluster: one on each node that trains."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayTaskError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raybench.errors import RaybenchError
from raybench.execution.actors import Host, Keeper
from raybench.execution.events import Events
from raybench.protocol.comparison import Platform

DEATHS_FORGIVEN = 5


def raise_if_unable(outcome: object, where: str) -> None:
    """A worker that was lost can be replaced. One that cannot start would fail in the same way for ever."""
    if isinstance(outcome, RaybenchError):
        raise outcome
    failed_to_start = getattr(outcome, "actor_init_failed", False)
    if failed_to_start or isinstance(outcome, RayTaskError | RuntimeEnvSetupError):
        reason = str(outcome).strip().splitlines()[-1]
        raise RaybenchError(
            f"A worker cannot start on {where}: {reason}",
            "Give every node the same versions of Python, ray[tune] and torch.",
        )


class Hosts:
    def __init__(
        self, events: Events, on_gpus: bool, announce: Callable[[Platform], None], lost: Callable[[str], None]
    ) -> None:
        self._events = events
        self._on_gpus = on_gpus
        self._announce = announce
        self._lost = lost
        self._keepers: dict[str, Any] = {}
        self._deaths: Counter[str] = Counter()
        self._first: Host | None = None
        self.ready: dict[str, Host] = {}

    @property
    def announced(self) -> bool:
        return self._first is not None

    @property
    def asked(self) -> bool:
        return self.announced or bool(self._keepers)

    def open(self, node: str) -> None:
        if node not in self._keepers:
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            keeper = self._keepers[node] = Keeper.options(scheduling_strategy=there).remote()  # type: ignore[attr-defined]
            self._events.when_done(keeper.open.remote(self._on_gpus), self._opened, node, keeper)

    def keep_only(self, nodes: set[str]) -> None:
        for node in self._keepers.keys() - nodes:
            self.ready.pop(node, None)
            ray.kill(self._keepers.pop(node))

    def _opened(self, node: str, keeper: Any, host: Host | BaseException) -> None:
        raise_if_unable(host, f"node {node[:8]}")
        if not isinstance(host, Host) or self._keepers.get(node) is not keeper:
            self._ended(node, keeper, host)
            return
        if self._first is None:
            self._first = host
            self._announce(host.platform)
        ours, theirs = self._first.platform, host.platform
        if ours != theirs:
            raise RaybenchError(
                f"The nodes would give different numbers: {self._first.name} trains with torch "
                f"{ours.torch_minor} on {ours.device}, and {host.name} with torch {theirs.torch_minor} on "
                f"{theirs.device}.",
                "Install the same build of torch on every node.",
            )
        self.ready[node] = host
        self._events.when_done(self._keepers[node].stay.remote(), self._ended, node, keeper)

    def _ended(self, node: str, keeper: Any, reason: object) -> None:
        if self._keepers.get(node) is not keeper:
            return
        self._deaths[node] += 1
        if self._deaths[node] > DEATHS_FORGIVEN:
            raise RaybenchError(
                f"raybench's process on node {node[:8]} keeps dying: {reason}",
                "Check that node's memory, and Ray's logs there. The same command again resumes.",
            )
        self.keep_only(self._keepers.keys() - {node})
        self._lost(node)
