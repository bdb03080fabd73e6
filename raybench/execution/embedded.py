"""Starting a Ray of our own, sealed. `link.sealed` holds the half that must be set before Ray is imported."""

import logging
import os
import re
import subprocess
from pathlib import Path
from typing import Any

import ray
from ray._private import services
from ray._private.node import Node

from raybench.execution import machine, trials, zygote  # noqa: F401 (the zygote must inherit Tune)
from raybench.execution.messages import Booking

OBJECT_STORE_BYTES = 256 << 20
OF_ANOTHER_CLUSTER = (
    "RAY_ADDRESS",
    "RAY_REDIS_ADDRESS",
    "RAY_GCS_SERVER_PORT",
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
)
IDLE_AGENT = '/bin/sh -c "exec tail -f /dev/null"'
"""The raylet insists on having agents, and waits for their ports. A port of -1 says that there is none."""
AGENTS_PORTS = (
    ray._raylet.METRICS_AGENT_PORT_NAME,
    ray._raylet.METRICS_EXPORT_PORT_NAME,
    ray._raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
    ray._raylet.RUNTIME_ENV_AGENT_PORT_NAME,
)

SYSTEM_CONFIG = {
    # Workers then stay in the conductor's process group, which is how they are all ended at once.
    "process_group_cleanup_enabled": False,
    # The memory is in the nursery's children, so killing Ray's workers would free none.
    "memory_monitor_refresh_ms": 0,
    "worker_niceness": 0,
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
}


def start_embedded(booking: Booking, folder: Path) -> None:
    for variable in OF_ANOTHER_CLUSTER:
        os.environ.pop(variable, None)
    # The API server asks cloud metadata addresses where it runs, and no setting stops it. The other two
    # cost a Python start-up each and have nothing to do here.
    for unwanted in ("start_api_server", "start_monitor", "start_log_monitor"):
        assert hasattr(Node, unwanted), f"this version of Ray has no Node.{unwanted}"
        setattr(Node, unwanted, lambda *_, **__: None)
    _lighten_raylet(zygote.start(str(folder / "zygote")))
    ray.init(
        address="local",
        num_cpus=booking.workers or machine.cores(),
        num_gpus=machine.cuda_gpus(),
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _temp_dir=str(folder),
        _system_config=SYSTEM_CONFIG,
    )


def _lighten_raylet(launcher: list[str]) -> None:
    """Start workers through `launcher`, and neither of the raylet's two agents."""
    start_process = services.start_ray_process

    def start(command: list[str], process_type: str, *arguments: Any, **keywords: Any) -> Any:
        if process_type == "raylet":
            options = dict(option.partition("=")[::2] for option in command[1:] if "=" in option)
            for port in AGENTS_PORTS:
                ray._raylet.persist_port(options["--session_dir"], options["--node_id"], port, -1)
            worker = re.split(
                r'setup_worker\.py"? (?:-[sS] )*', options["--python_worker_command"], maxsplit=1
            )
            # The last of a repeated option counts.
            command = [
                *command,
                f"--python_worker_command={subprocess.list2cmdline(launcher)} {worker[1]}",
                f"--dashboard_agent_command={IDLE_AGENT}",
                f"--runtime_env_agent_command={IDLE_AGENT}",
            ]
        return start_process(command, process_type, *arguments, **keywords)

    services.start_ray_process = start
