"""Every use of a private part of Ray. Each only saves time, and is made only on the versions tested.

On any other version, or with RAYBENCH_STOCK_RAY=1, these functions do nothing and Ray behaves as it ships.
Only `take_jobs_modules` acts on every version, since a sweep inside a Ray job cannot start without it.

Run as a script, this file is the stand-in that the raylet launches in a worker's place. So it imports
nothing but the standard library at its top.
"""

import marshal
import os
import socket
import sys

TESTED = ("2.61.",)
JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
IDLE_AGENT = '/bin/sh -c "exec tail -f /dev/null"'
"""The raylet insists on having agents, and waits for their ports. A port of -1 says that there is none."""


def enabled() -> bool:
    import ray

    return ray.__version__.startswith(TESTED) and os.environ.get("RAYBENCH_STOCK_RAY", "0") in ("", "0")


def resolved(address: str) -> str:
    """Return the address that "auto" stands for, so that a dead one can be refused at once."""
    if address != "auto" or not enabled():
        return address
    from ray._private.services import get_ray_address_from_environment

    return get_ray_address_from_environment("auto", None)


def open_wandb_runs(logger: object) -> int:
    """Return for how many runs Tune's W&B logger still has processes, after ending those that are done."""
    if not enabled():
        return 0
    logger._cleanup_logging_actors()  # type: ignore[attr-defined]
    return len(logger._trial_logging_futures)  # type: ignore[attr-defined]


def this_node(address: str) -> dict[str, str]:
    """Return the keywords of `ray.init` that name this machine's node. Ray takes a minute to find none."""
    if not enabled():
        return {}
    import ray
    from ray._private.services import find_node_ids

    from raybench.errors import InputError
    from raybench.execution.ray.addresses import host_and_port

    host, port = host_and_port(address)
    client = ray._raylet.GcsClient(address=f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    nodes, here = client.get_all_node_info().values(), find_node_ids()
    ours = [node for node in nodes if node.state == node.ALIVE and node.node_id.hex() in here]
    if not ours:
        raise InputError(
            f"This machine is not a node of the cluster at {address}.",
            f"Run the command on the head, or submit it from here with --address http://{host}:8265.",
        )
    return {"_node_ip_address": max(ours, key=lambda node: node.is_head_node).node_manager_address}


def take_jobs_modules() -> list[str]:
    """Take over the `py_modules` of the Ray job that this runs in, which Ray refuses to merge with ours."""
    import json

    if JOB_CONFIG not in os.environ:
        return []
    config = json.loads(os.environ[JOB_CONFIG])
    environment = config.get("runtime_env") or {}
    environment.pop("excludes", None)
    modules = environment.pop("py_modules", [])
    os.environ[JOB_CONFIG] = json.dumps(config)
    return modules


def import_tune_alone() -> None:
    """Import Tune without Ray Data and the second version of Ray Train, which are a third of its time.

    Whatever imports Ray Data afterwards gets the real package.
    """
    if not enabled():
        return
    from contextlib import nullcontext
    from importlib import import_module
    from types import ModuleType

    os.environ.update(RAY_TRAIN_V2_ENABLED="0", RAY_TRAIN_ENABLE_V2_MIGRATION_WARNINGS="0")
    # Tune's one use of Ray Data is to save the datasets in a trial's config, and ours hold none.
    saving = ModuleType("ray.tune.impl.out_of_band_serialize_dataset")
    vars(saving)["out_of_band_serialize_dataset"] = nullcontext
    sys.modules.update({saving.__name__: saving, "ray.data": ModuleType("ray.data")})
    try:
        import_module("ray.tune")
    finally:
        del sys.modules["ray.data"]


def speed_up_start(folder: os.PathLike[str]) -> None:
    """Make the next `ray.init` skip its helper processes and fork its workers. No thread may be running.

    Stock Ray starts two interpreters for each worker, which then imports Tune: 1.6 s of CPU, against 0.1 s.
    """
    # On macOS a process that has imported pyarrow and pandas cannot safely fork.
    if not enabled() or sys.platform == "darwin":
        return
    from ray._private import utils
    from ray._private.node import Node
    from ray.tune.execution import class_cache

    for unwanted in ("start_api_server", "start_monitor", "start_log_monitor"):
        setattr(Node, unwanted, lambda *_, **__: None)
    # This imports a web server, only to choose a flag for an agent that is left out.
    utils.get_dashboard_dependency_error = lambda: None
    # Tune gives its actors a runtime environment, which would need the agent that is left out.
    class_cache.DEFAULT_ENV_VARS, class_cache.ENV_VARS_TO_PROPAGATE = {}, ()
    launcher = [sys.executable, "-I", "-S", __file__, os.path.join(folder, "zygote")]
    _fork_zygote(launcher[-1])
    _lighten_raylet(launcher)


def _lighten_raylet(launcher: list[str]) -> None:
    """Start workers through `launcher`, and start neither of the raylet's two agents."""
    import re
    import subprocess

    import ray
    from ray._private import services

    start_process = services.start_ray_process
    agents_ports = (
        ray._raylet.METRICS_AGENT_PORT_NAME,
        ray._raylet.METRICS_EXPORT_PORT_NAME,
        ray._raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
        ray._raylet.RUNTIME_ENV_AGENT_PORT_NAME,
    )

    def start(command: list[str], process_type: str, *arguments: object, **keywords: object) -> object:
        if process_type == "raylet":
            options = dict(option.partition("=")[::2] for option in command[1:] if "=" in option)
            for port in agents_ports:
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


def _fork_zygote(address: str) -> None:
    """Fork a process that has imported Ray and Tune, and that forks a worker for each stand-in."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(1024)
        if os.fork() == 0:
            try:
                _serve(listener)
            finally:
                os._exit(1)


def _serve(listener: socket.socket) -> None:
    import gc
    import runpy
    import signal

    # The sweep learns that the Ray driver has died when their connection closes, so no copy may stay open.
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
    """Ask the zygote for a worker, and live as long as that worker does."""
    # These two are for Ray's launcher of runtime environments, of which an embedded Ray has none.
    command = [word for word in command if not word.startswith(("--language", "--serialized-runtime-env"))]
    with socket.socket(socket.AF_UNIX) as zygote:
        if zygote.connect_ex(address):
            os.execv(sys.executable, [sys.executable, *command])
        zygote.sendall(marshal.dumps((command, dict(os.environ))))
        zygote.recv(1)


if __name__ == "__main__":
    _stand_in(sys.argv[1], sys.argv[2:])
