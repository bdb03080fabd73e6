"""Starts an embedded Ray's workers by forking a process that has already imported Ray and Tune.

Ray starts two interpreters for each worker, and a trial's then imports Tune: 1.6 s of CPU, against 0.1 s.
Run as a script, this file is the stand-in that the raylet launches in a worker's place.
"""

import marshal
import os
import signal
import socket
import sys


def start(address: str) -> list[str]:
    """Fork the zygote, and return the command that asks it for a worker. Call it before any thread starts."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(1024)
        if os.fork() == 0:
            try:
                _serve(listener)
            finally:
                os._exit(1)
    return [sys.executable, "-I", "-S", __file__, address]


def _serve(listener: socket.socket) -> None:
    import gc
    import runpy

    # The driver learns that the conductor has died when their line closes, so no copy may stay open.
    os.close(int(sys.argv[1]))
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        stand_in, _ = listener.accept()
        if os.fork() == 0:
            break
        stand_in.close()
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    sys.argv, environment = marshal.load(stand_in.makefile("rb"))
    os.environ.update(environment)
    runpy.run_path(sys.argv[0], run_name="__main__")


def _stand_in(address: str, command: list[str]) -> None:
    """Lives as long as the worker does."""
    # These two are for Ray's launcher of runtime environments, of which an embedded Ray has none.
    command = [word for word in command if not word.startswith(("--language", "--serialized-runtime-env"))]
    with socket.socket(socket.AF_UNIX) as zygote:
        if zygote.connect_ex(address):
            os.execv(sys.executable, [sys.executable, *command])
        zygote.sendall(marshal.dumps((command, dict(os.environ))))
        zygote.recv(1)


if __name__ == "__main__":
    _stand_in(sys.argv[1], sys.argv[2:])
