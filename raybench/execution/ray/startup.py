"""Starts a sealed Ray of raybench's own, or joins a running cluster.

Ray reads half of the seal from the environment as it is imported. `link.py` sets that half.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import ray

from raybench.builtin_files import PACKAGE
from raybench.errors import InputError, RaybenchError
from raybench.execution.clock import TICK_SECONDS, AwakeClock
from raybench.execution.ray import compat
from raybench.execution.ray.addresses import FORMS, WRONG_TOKEN, require_answer, why_unreachable
from raybench.execution.ray.messages import ResourceRequest
from raybench.execution.ray.shares import embedded_node

log = logging.getLogger(__name__)

OBJECT_STORE_BYTES = 256 << 20
SECONDS_TO_ANSWER = 8
SECONDS_TO_JOIN = 90
SECONDS_WITHOUT_HEAD = 20
OF_ANOTHER_CLUSTER = ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_GCS_SERVER_PORT", compat.JOB_CONFIG)
EMBEDDED = {
    # Workers then stay in the Ray driver's process group, which is how they are all ended at once.
    "RAY_process_group_cleanup_enabled": "0",
    # The memory is in the fork server's children, so killing Ray's workers would free none.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_worker_niceness": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}
GiveUp = Callable[[RaybenchError], NoReturn]


def start_embedded(request: ResourceRequest, folder: Path) -> None:
    """Start a Ray that listens on loopback alone and contacts nothing, with its files under `folder`."""
    for variable in OF_ANOTHER_CLUSTER:
        os.environ.pop(variable, None)
    os.environ.update(EMBEDDED, RAY_TMPDIR=str(folder))
    log.info("Starting Ray %s (%s start-up)", ray.__version__, "quick" if compat.enabled() else "stock")
    compat.speed_up_start(folder)
    resources = embedded_node(request)
    with _home_of_a_cluster(folder):
        ray.init(
            address="local",
            num_cpus=int(resources["CPU"]),
            num_gpus=int(resources["GPU"]),
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )


@contextmanager
def _home_of_a_cluster(folder: Path) -> Iterator[None]:
    """A Ray head asks cloud metadata addresses where it runs, unless its home folder holds this file."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    home = str(Path.home())
    os.environ["HOME"] = str(folder)
    try:
        yield
    finally:
        os.environ["HOME"] = home


def attach(address: str, give_up: GiveUp, in_thread: Callable[[Callable[[], object]], None]) -> None:
    """Join the cluster at `address`, or this machine's for "auto". Bad addresses are refused early."""
    log.info("Joining the cluster at %s with Ray %s", address, ray.__version__)
    try:
        address = compat.resolved(address)
        if address != "auto":
            require_answer(address)
        silent = f"Something listens at {address}, but it does not answer as a Ray head."
        with _deadline(SECONDS_TO_ANSWER, give_up, RaybenchError(silent, FORMS)):
            this_node = compat.this_node(address)
        stuck = f"Ray has not joined {address} in {SECONDS_TO_JOIN} s. Is this machine one of its nodes?"
        with _deadline(SECONDS_TO_JOIN, give_up, RaybenchError(stuck, FORMS)):
            ray.init(
                address=address,
                runtime_env={
                    "py_modules": [*compat.take_jobs_modules(), str(PACKAGE)],
                    "excludes": ["__pycache__"],
                    # Older versions hide the GPUs from an actor that holds none, as a node agent does.
                    "env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"},
                },
                log_to_driver=False,
                logging_level=logging.ERROR,
                **this_node,
            )
    except ray.exceptions.AuthenticationError:
        raise RaybenchError(f"The cluster at {address} refused the token.", WRONG_TOKEN) from None
    except (ConnectionError, RuntimeError) as error:
        raise _explained(error, address) from None
    head = ray.get_runtime_context().gcs_address
    in_thread(lambda: _watch_head(head))


def _explained(error: Exception, address: str) -> RaybenchError:
    reason = " ".join(str(error).split()).rstrip(".")
    if "Version mismatch" in reason:
        return RaybenchError(
            reason.replace(" This process", "; this process") + ".",
            "Install the cluster's versions of Ray and Python here: they must match to the patch level.",
        )
    if address == "auto":
        return InputError(
            "No Ray cluster is running on this machine.",
            "Name one with --address or RAY_ADDRESS, or leave out --cluster to train here.",
        )
    return RaybenchError(f"Cannot join the cluster at {address}: {reason}.", f"{FORMS} {WRONG_TOKEN}")


@contextmanager
def _deadline(seconds: float, give_up: GiveUp, error: RaybenchError) -> Iterator[None]:
    timer = threading.Timer(seconds, give_up, [error])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _watch_head(address: str) -> NoReturn:
    clock, answered = AwakeClock(), [0.0]

    def knock() -> NoReturn:
        while True:
            if not why_unreachable(address):
                answered[0] = clock()
            time.sleep(2)

    threading.Thread(target=knock, daemon=True).start()
    while clock() - answered[0] < SECONDS_WITHOUT_HEAD:
        time.sleep(TICK_SECONDS)
    raise RaybenchError(
        f"Lost the Ray cluster: its head at {address} has not answered for {SECONDS_WITHOUT_HEAD} s.",
        "Once the head is up again, run the same command again: it resumes from the lake.",
    )
