"""Starting a Ray of our own, sealed: `link.sealed` holds the half that must be set before Ray is imported."""

import logging
import os
from pathlib import Path

import ray
from ray._private.node import Node

from raybench.execution import machine
from raybench.execution.messages import Plan

OBJECT_STORE_BYTES = 256 << 20
OF_ANOTHER_CLUSTER = (
    "RAY_ADDRESS",
    "RAY_REDIS_ADDRESS",
    "RAY_GCS_SERVER_PORT",
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
)

SYSTEM_CONFIG = {
    # Workers then stay in the conductor's process group, which is how they are all ended at once.
    "process_group_cleanup_enabled": False,
    # The memory is in the nursery's children, so killing Ray's workers would free none.
    "memory_monitor_refresh_ms": 0,
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
}


def start_embedded(plan: Plan, folder: Path) -> None:
    # The API server asks cloud metadata addresses where it runs, and no setting stops it. The other two
    # cost a Python start-up each and have nothing to do here.
    for unwanted in ("start_api_server", "start_monitor", "start_log_monitor"):
        assert hasattr(Node, unwanted), f"this version of Ray has no Node.{unwanted}"
        setattr(Node, unwanted, lambda *_, **__: None)
    for variable in OF_ANOTHER_CLUSTER:
        os.environ.pop(variable, None)
    ray.init(
        address="local",
        num_cpus=plan.workers or machine.cores(),
        num_gpus=machine.cuda_gpus(),
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _temp_dir=str(folder),
        _system_config=SYSTEM_CONFIG,
    )
