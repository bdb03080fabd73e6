"""The Ray driver: the one process of a sweep that starts or joins Ray."""

import logging
import logging.handlers
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from raybench.errors import RaybenchError
from raybench.execution.ray import compat
from raybench.execution.ray.inventory import TakeInventory
from raybench.execution.ray.messages import ResourceRequest
from raybench.processes import lasting_objects


class Parent:
    """The Ray driver's connection to the process that runs the sweep."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()

    def receive(self) -> object:
        return self._connection.recv()

    def send(self, message: object) -> None:
        with self._lock, suppress(OSError):
            self._connection.send(message)

    def give_up(self, error: RaybenchError) -> NoReturn:
        self.send(error)
        os._exit(1)

    def or_give_up(self, action: Callable[[], object]) -> None:
        """Run one of the Ray driver's endless loops. If it raises, tell the sweep why."""
        try:
            action()
        except RaybenchError as error:
            self.give_up(error)
        except BaseException:
            self.give_up(
                RaybenchError(
                    f"Ray failed:\n{traceback.format_exc(limit=-4).strip()}",
                    "Run the same command again: it resumes from the lake.",
                )
            )

    def in_thread(self, action: Callable[[], object]) -> None:
        threading.Thread(target=self.or_give_up, args=(action,), daemon=True).start()


def drive(parent: Parent) -> None:
    """Start or join Ray when the sweep asks for it, and then run its jobs."""
    # Tune copies these into the environment of every trial, on every node.
    for variable in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[variable]
    to_parent: Any = SimpleNamespace(put_nowait=parent.send)
    logging.getLogger("raybench").addHandler(logging.handlers.QueueHandler(to_parent))
    logging.getLogger("raybench").setLevel(logging.DEBUG)
    request = parent.receive()
    assert isinstance(request, ResourceRequest)
    with lasting_objects():
        if not request.address:
            compat.import_tune_alone()
        from raybench.execution.ray import dispatcher, nodes, startup

    order = parent.receive()
    if request.address:
        startup.attach(request.address, parent.give_up, parent.in_thread)
    else:
        startup.start_embedded(request, Path.cwd())
    if isinstance(order, TakeInventory):
        parent.send(nodes.take_inventory(request))
        parent.receive()  # Ending before the sweep's process says so would count as a failure.
    else:
        dispatcher.Dispatcher(request, parent.send).run(parent.receive, parent.in_thread)


if __name__ == "__main__":
    _parent = Parent(Connection(int(sys.argv[1])))
    os.set_inheritable(int(sys.argv[1]), False)
    _parent.or_give_up(lambda: drive(_parent))
