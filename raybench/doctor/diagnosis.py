"""Works out what a sweep would train on, by the rules that a sweep follows. It holds no slot."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from typing import Any

from raybench.analysis.fields import Json
from raybench.errors import RaybenchError
from raybench.execution import machine
from raybench.execution.ray import jobs_api
from raybench.execution.ray.addresses import is_jobs_api
from raybench.execution.ray.executor import Settings
from raybench.execution.ray.inventory import MEMORY_MONITOR, Inventory, NodeFacts, TakeInventory
from raybench.execution.ray.link import Link
from raybench.execution.ray.messages import ResourceRequest
from raybench.execution.ray.placement import Placement
from raybench.execution.ray.shares import checked_size, embedded_node, trial_size

WAITING = "No node that has what a slot needs is up, so a sweep would wait for one to join."


def diagnose(settings: Settings) -> Json:
    """Return the document of `raybench doctor --json`, less its `sweep`."""
    request = settings.request()
    if request.address and is_jobs_api(request.address):
        with closing(jobs_api.run_on_head(request.address, __name__, pickle.dumps(settings), {})) as answers:
            [document] = answers
        return document
    return diagnosis_of(request, _inventory(request))


def _inventory(request: ResourceRequest) -> Inventory:
    if not request.address:
        hardware = machine.hardware(any_framework=request.scripts)
        resources = embedded_node(request)
        facts = NodeFacts(hardware, resources["GPU"] > hardware.usable_gpus, has_memory_monitor=False)
        return Inventory([(resources, facts)])
    with closing(Link(request)) as link:
        link.send(TakeInventory())
        return link.until(lambda: link.inventory)


def diagnosis_of(request: ResourceRequest, inventory: Inventory) -> Json:
    """Return the document for these nodes. Its `errors` are those that would end a sweep."""
    errors: list[str] = []
    warnings: list[str] = []

    @contextmanager
    def noting_errors() -> Iterator[None]:
        try:
            yield
        except RaybenchError as error:
            errors.append(" ".join(str(error).split()))

    resources = [has for has, _ in inventory.nodes]
    size = trial_size(request, resources)
    with noting_errors():
        checked_size(request, resources)
    nodes = sorted(inventory.nodes, key=lambda node: -size.slots_in(node[0]))
    placements = []
    for facts in (facts for has, facts in nodes if size.slots_in(has)):
        with noting_errors():
            if isinstance(facts, RaybenchError):
                raise facts
            placements.append(placement := Placement(facts.hardware, request, size))
            if not facts.logical_gpus:
                placement.check_gpus()
            placements[0].check_alike(placement)
            warnings += [*placement.warnings(), *_warnings_about(facts, placements[0])]
    slots = sum(map(size.slots_in, resources))
    slots = 0 if errors else min(slots, request.workers or slots)
    return {
        "device": placements[0].platform.device if slots else None,
        "slots": slots,
        "gpus_per_trial": size.gpus,
        "cpus_per_trial": size.cores,
        "summary": "A sweep would be refused."
        if errors
        else placements[0].summary(slots)
        if slots
        else WAITING,
        "errors": list(dict.fromkeys(errors)),
        "warnings": list(dict.fromkeys(warnings)),
        "machines": [
            _machine(facts, size.slots_in(has)) for has, facts in nodes if isinstance(facts, NodeFacts)
        ],
    }


def _warnings_about(facts: NodeFacts, first: Placement) -> Iterator[str]:
    if facts.has_memory_monitor:
        yield (
            "Ray's memory monitor is on. When memory runs low it kills Ray's workers, and not the run that "
            f"took the memory. Start Ray on every node with {MEMORY_MONITOR}=0."
        )
    needs_compiler = (
        first.platform.has_compiler and first.platform.device == "cpu" and not first.request.scripts
    )
    if needs_compiler and not facts.hardware.platform().has_compiler:
        yield (
            f"{facts.hardware.name} has no working C compiler, and {first.hardware.name} has one, so lanes "
            "can fail. Install one there, or set CC=none on every node."
        )


def _machine(facts: NodeFacts, slots: int) -> Json:
    fields, obstacle = asdict(facts.hardware), facts.hardware.obstacle
    return fields | {
        "gpus": list(fields["gpus"]),
        "obstacle": obstacle and obstacle._asdict(),
        "slots": slots,
    }


def _on_head(payload: bytes, tell: Callable[[Any], None]) -> None:
    tell(diagnose(replace(pickle.loads(payload), cluster=True, address=None)))


if __name__ == "__main__":
    jobs_api.serve(_on_head)
