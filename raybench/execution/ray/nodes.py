"""The node agents of a cluster. Each keeps the fork server of one node that trains."""

import codecs
import logging
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import ray
from ray.exceptions import RayTaskError, RuntimeEnvSetupError

from raybench.errors import RaybenchError
from raybench.execution import machine
from raybench.execution.ray.events import Events
from raybench.execution.ray.messages import Printed
from raybench.execution.ray.pool import actor_on
from raybench.execution.ray.task import node_name
from raybench.execution.sandbox import client
from raybench.execution.sandbox.fork_server import ForkServer
from raybench.protocol.comparison import Platform

log = logging.getLogger(__name__)

DEATHS_FORGIVEN = 5
NEEDED = {
    **{module: module for module in ("torch", "numpy", "psutil")},
    **dict.fromkeys(("pandas", "pyarrow", "fsspec"), "ray[tune]"),
}
"""The modules that a node needs, and what to install for each."""


@dataclass(frozen=True)
class Host:
    """What a node agent says of its node."""

    name: str
    fork_server: str
    platform: Platform


@ray.remote(num_cpus=0, max_concurrency=2)
class NodeAgent:
    """Owns a node's fork server, passes on what its jobs print, and cancels them."""

    def open(self, use_gpus: bool, any_framework: bool) -> Host | RaybenchError:
        missing = [module for module in NEEDED if not getattr(find_spec(module), "origin", None)]
        if missing:
            packages = " ".join(dict.fromkeys(f"'{NEEDED[module]}'" for module in missing))
            return RaybenchError(
                f"Cannot train on {node_name()}: it lacks {' and '.join(missing)}.",
                f"Run `pip install {packages}` there, in the environment that Ray runs in.",
            )
        self._output, writable_end = os.pipe()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._server = ForkServer(writable_end)
        return Host(
            node_name(),
            self._server.address,
            machine.platform(use_gpus=use_gpus, any_framework=any_framework),
        )

    def printed(self) -> str:
        """Wait for what the jobs print next. The call fails as soon as this actor or its node is lost."""
        return self._decoder.decode(os.read(self._output, 1 << 16))

    def cancel(self, ticket: int) -> None:
        client.cancel(self._server.address, ticket)


def cannot_start(where: str, reason: object) -> RaybenchError:
    """Return the error for a worker that would fail in the same way however often it was replaced."""
    return RaybenchError(
        f"A worker cannot start on {where}: {str(reason).strip().splitlines()[-1]}",
        "Give every node the same versions of Python, ray[tune] and torch.",
    )


class Nodes:
    """Starts an agent on each node when it is first needed, and sees that all nodes train alike."""

    def __init__(
        self, events: Events, on_gpus: bool, any_framework: bool, send: Callable[[object], None]
    ) -> None:
        self._events = events
        self._devices = on_gpus, any_framework
        self._send = send
        self._agents: dict[str, Any] = {}
        self._deaths: Counter[str] = Counter()
        self.first: Host | None = None
        self.ready: dict[str, Host] = {}

    @property
    def asked(self) -> bool:
        """Whether some node has been asked for its platform."""
        return bool(self.first or self._agents)

    def open(self, node: str) -> None:
        if node not in self._agents:
            log.info("Starting an agent on node %.8s", node)
            agent = self._agents[node] = actor_on(node, NodeAgent)
            self._events.when_done(agent.open.remote(*self._devices), self._opened, node, agent)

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

    def lose(self, node: str, reason: object) -> None:
        """Forget a node's agent, so that another is started if the node is needed again."""
        log.warning("Lost the agent on node %.8s: %s", node, reason)
        self._deaths[node] += 1
        if self._deaths[node] > DEATHS_FORGIVEN:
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
            self._admit(host)
            self.ready[node] = host
            log.info("Node %.8s is %s, with torch %s on %s", node, host.name, *host.platform[1::-1])
        self._follow(node, agent, "" if isinstance(host, Host) else host)

    def _admit(self, host: Host) -> None:
        if self.first is None:
            self.first = host
            self._send(host.platform)
        ours, theirs = self.first.platform, host.platform
        if ours != theirs:
            raise RaybenchError(
                f"The nodes would give different numbers: {self.first.name} trains with torch "
                f"{ours.torch_minor} on {ours.device}, and {host.name} with torch {theirs.torch_minor} on "
                f"{theirs.device}.",
                "Install the same build of torch on every node.",
            )

    def _follow(self, node: str, agent: Any, printed: str | BaseException) -> None:
        if node not in self._agents or self._agents[node] is not agent:
            return
        if isinstance(printed, BaseException):
            self.lose(node, printed)
            return
        self._send(Printed(printed))
        self._events.when_done(agent.printed.remote(), self._follow, node, agent)
