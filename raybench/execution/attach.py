"""Joining a running cluster. Ray's own checks are slow or misleading, so each is made here first."""

import json
import logging
import os
import threading
import time
from typing import TYPE_CHECKING, Any, NoReturn

from raybench.builtin_files import PACKAGE
from raybench.errors import InputError, RaybenchError
from raybench.execution.addresses import FORMS, WRONG_TOKEN, host_and_port, require_answer, why_unreachable
from raybench.execution.messages import Printed

if TYPE_CHECKING:
    from raybench.execution.conductor import DriverLine

SECONDS_TO_ANSWER = 8
SECONDS_WITHOUT_HEAD = 20


def attach(address: str, driver: "DriverLine") -> None:
    if address != "auto":
        require_answer(address)
    import ray

    if address == "auto":
        address = _this_machines_cluster()
        require_answer(address)
    silent = RaybenchError(f"Something listens at {address}, but it does not answer as a Ray head.", FORMS)
    deadline = threading.Timer(SECONDS_TO_ANSWER, driver.give_up, [silent])
    deadline.start()
    node = _this_node(address)
    deadline.cancel()
    try:
        ray.init(
            address=address,
            runtime_env={"py_modules": [*_take_jobs_modules(), str(PACKAGE)], "excludes": ["__pycache__"]},
            logging_level=logging.ERROR,
            _node_ip_address=node.node_manager_address,
        )
    except RuntimeError as error:
        if "Version mismatch" not in str(error):
            raise
        raise RaybenchError(
            " ".join(str(error).split()).replace(" This process", "; this process") + ".",
            "Install the cluster's versions of Ray and Python here: they must match to the patch level.",
        ) from None
    _forward_prints(driver)
    driver.in_thread(lambda: _watch_head(address))


def _this_machines_cluster() -> str:
    from ray._private.services import get_ray_address_from_environment

    try:
        return get_ray_address_from_environment("auto", None)
    except ConnectionError:
        raise InputError(
            "No Ray cluster is running on this machine.",
            "Name one with --address or RAY_ADDRESS, or leave out --cluster to train here.",
        ) from None


def _this_node(address: str) -> Any:
    import ray
    from ray._private.services import find_node_ids
    from ray.exceptions import AuthenticationError

    host, port = host_and_port(address)
    try:
        client = ray._raylet.GcsClient(address=f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        nodes = client.get_all_node_info().values()
    except AuthenticationError:
        raise RaybenchError(f"The cluster at {address} refused the token.", WRONG_TOKEN) from None
    here = find_node_ids()
    ours = [node for node in nodes if node.state == node.ALIVE and node.node_id.hex() in here]
    if not ours:
        raise InputError(
            f"This machine is not a node of the cluster at {address}.",
            f"Run the command on the head, or submit it from here with --address http://{host}:8265.",
        )
    return max(ours, key=lambda node: node.is_head_node)


def _take_jobs_modules() -> list[str]:
    """Inside a Ray job, Ray refuses to merge the job's `py_modules` with ours."""
    variable = "RAY_JOB_CONFIG_JSON_ENV_VAR"
    if variable not in os.environ:
        return []
    config = json.loads(os.environ[variable])
    environment = config.get("runtime_env") or {}
    environment.pop("excludes", None)
    modules = environment.pop("py_modules", [])
    os.environ[variable] = json.dumps(config)
    return modules


def _forward_prints(driver: "DriverLine") -> None:
    """What ideas print on other nodes goes to the driver's standard error. Ray's own chatter does not."""
    from ray._private.ray_logging import global_worker_stdstream_dispatcher

    def forward(batch: dict[str, Any]) -> None:
        if batch.get("actor_name") == "Keeper":
            driver.send(Printed("".join(f"{line}\n" for line in batch["lines"])))

    global_worker_stdstream_dispatcher.add_handler("raybench", forward)


def _watch_head(address: str) -> NoReturn:
    answered = time.monotonic()
    while time.monotonic() - answered < SECONDS_WITHOUT_HEAD:
        time.sleep(2)
        if not why_unreachable(address):
            answered = time.monotonic()
    raise RaybenchError(
        f"Lost the Ray cluster: its head at {address} has not answered for {SECONDS_WITHOUT_HEAD} s.",
        "Once the head is up again, run the same command again: it resumes from the lake.",
    )
