"""The node agents of a cluster. Each keeps the fork server of one node that trains."""

import codecs
import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raybench.errors import RaybenchError
from raybench.execution.ray.events import Events
from raybench.execution.ray.inventory import Inventory, NodeFacts, facts_here
from raybench.execution.ray.messages import Printed, ResourceRequest
from raybench.execution.ray.placement import Placement
from raybench.execution.ray.pool import actor_on
from raybench.execution.ray.resources import live_nodes
from raybench.execution.ray.shares import TrialSize
from raybench.execution.ray.task import node_name
from raybench.execution.sandbox import client
from raybench.execution.sandbox.fork_server import ForkServer

log = logging.getLogger(__name__)

DEATHS_FORGIVEN = 5
SECONDS_TO_FORGET = 3600
"""An agent's death is forgotten after this long, so that a sweep of days can outlast many."""
SECONDS_TO_DESCRIBE = 180


@dataclass(frozen=True)
class Host:
    """What a node agent says of its node."""

    fork_server: str
    facts: NodeFacts


@ray.remote(num_cpus=0, max_concurrency=16)
class NodeAgent:
    """Owns a node's fork server, passes on what its jobs print, cancels them, and reaches their files."""

    def open(self, any_framework: bool) -> Host | RaybenchError:
        if isinstance(facts := facts_here(node_name(), any_framework), RaybenchError):
            return facts
        self._output, writable_end = os.pipe()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._server = ForkServer(writable_end, scripts=any_framework)
        return Host(self._server.address, facts)

    def printed(self) -> str:
        """Wait for what the jobs print next. The call fails as soon as this actor or its node is lost."""
        return self._decoder.decode(os.read(self._output, 1 << 16))

    def cancel(self, ticket: int) -> None:
        client.cancel(self._server.address, ticket)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


def cannot_start(where: str, reason: object) -> RaybenchError:
    """Return the error for a worker that would fail in the same way however often it was replaced."""
    return RaybenchError(
        f"A worker cannot start on {where}: {str(reason).strip().splitlines()[-1]}",
        "Give every node the same versions of Python, ray[tune] and torch.",
    )


class Nodes:
    """Starts an agent on each node when it is first needed, and sees that all nodes train alike."""

    def __init__(
        self, events: Events, request: ResourceRequest, size: TrialSize, send: Callable[[object], None]
    ) -> None:
        self._events = events
        self._request = request
        self._size = size
        self._send = send
        self._agents: dict[str, Any] = {}
        self._deaths: dict[str, list[float]] = {}
        self.first: Placement | None = None
        self.ready: dict[str, Host] = {}

    @property
    def asked(self) -> bool:
        """Whether some node has been asked for its platform."""
        return bool(self.first or self._agents)

    def open(self, node: str) -> None:
        if node not in self._agents:
            log.info("Starting an agent on node %.8s", node)
            agent = self._agents[node] = actor_on(node, NodeAgent)
            self._events.when_done(agent.open.remote(self._request.scripts), self._opened, node, agent)

    def close(self, node: str) -> None:
        self.ready.pop(node, None)
        if agent := self._agents.pop(node, None):
            ray.kill(agent)

    def keep_only(self, nodes: set[str]) -> None:
        for node in self._agents.keys() - nodes:
            self.close(node)

    def cancel(self, node: str, ticket: int) -> None:
        if node in self.ready:
            self._agents[node].cancel.remote(ticket)

    def caller(self, node: str) -> Callable[..., Any]:
        """Return a function that calls its first argument on a node, with the others, and waits for that."""
        agent = self._agents[node]
        return lambda *call: ray.get(agent.call.remote(*call))

    def lose(self, node: str, reason: object) -> None:
        """Forget a node's agent, so that another is started if the node is needed again."""
        log.warning("Lost the agent on node %.8s: %s", node, reason)
        now = time.monotonic()
        recent = (death for death in self._deaths.get(node, ()) if now - death < SECONDS_TO_FORGET)
        self._deaths[node] = [*recent, now]
        if len(self._deaths[node]) > DEATHS_FORGIVEN:
            raise RaybenchError(
                f"raybench's process on node {node[:8]} keeps dying: {reason}",
                "Check that node's memory, and Ray's logs there. The same command again resumes.",
            )
        self.close(node)

    def _opened(self, node: str, agent: Any, host: Host | BaseException) -> None:
        if isinstance(host, RaybenchError):
            raise host
        if getattr(host, "actor_init_failed", False) or isinstance(host, RayTaskError | RuntimeEnvSetupError):
            raise cannot_start(f"node {node[:8]}", host)
        if isinstance(host, Host) and self._agents.get(node) is agent:
            self._admit(host.facts)
            self.ready[node] = host
            log.info("Node %.8s has %s", node, host.facts.hardware)
        self._follow(node, agent, "" if isinstance(host, Host) else host)

    def _admit(self, facts: NodeFacts) -> None:
        placement = Placement(facts.hardware, self._request, self._size)
        if not facts.logical_gpus:
            placement.check_gpus()
        if self.first is None:
            self.first = placement
            self._send(placement)
        self.first.check_alike(placement)

    def _follow(self, node: str, agent: Any, printed: str | BaseException) -> None:
        if node not in self._agents or self._agents[node] is not agent:
            return
        if isinstance(printed, BaseException):
            self.lose(node, printed)
            return
        self._send(Printed(printed))
        self._events.when_done(agent.printed.remote(), self._follow, node, agent)


@ray.remote(num_cpus=0)
def _describe(any_framework: bool) -> NodeFacts | RaybenchError:
    return facts_here(node_name(), any_framework)


def take_inventory(request: ResourceRequest) -> Inventory:
    """Have every node that could train describe itself. A node with no free core answers too."""
    nodes = {node: has for node, has in live_nodes().items() if has.get("CPU") or has.get("GPU")}
    calls = [
        _describe.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(
            request.scripts
        )
        for node in nodes
    ]
    ray.wait(calls, num_returns=len(calls), timeout=SECONDS_TO_DESCRIBE)

    def answer(node: str, call: ray.ObjectRef) -> NodeFacts | RaybenchError:
        try:
            return ray.get(call, timeout=1)
        except RayError as error:
            return cannot_start(f"node {node[:8]}", error)

    return Inventory([(nodes[node], answer(node, call)) for node, call in zip(nodes, calls, strict=True)])
