"""The conductor: the process that starts or joins Ray, and runs the driver's jobs on it."""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from raybench.errors import RaybenchError
from raybench.execution.messages import Booking


class DriverLine:
    def __init__(self, line: Connection) -> None:
        self._line = line
        self._lock = threading.Lock()

    def receive(self) -> object:
        return self._line.recv()

    def send(self, message: object) -> None:
        with self._lock, suppress(OSError):
            self._line.send(message)

    def give_up(self, error: RaybenchError) -> NoReturn:
        self.send(error)
        os._exit(1)

    def or_give_up(self, action: Callable[[], object]) -> None:
        """Run one of the conductor's endless loops. If it ends, tell the driver why."""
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


def conduct(driver: DriverLine) -> None:
    booking = driver.receive()
    assert isinstance(booking, Booking)
    if booking.address:
        from raybench.execution.attach import attach

        driver.receive()
        attach(booking.address, driver)
    else:
        from raybench.execution.embedded import start_embedded

        driver.receive()
        start_embedded(booking, Path.cwd())
    from raybench.execution.dispatcher import Dispatcher

    Dispatcher(booking, driver).run()


if __name__ == "__main__":
    _driver = DriverLine(Connection(int(sys.argv[1])))
    os.set_inheritable(int(sys.argv[1]), False)
    _driver.or_give_up(lambda: conduct(_driver))
