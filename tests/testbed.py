"""A cluster of several machines on this one. Needs Linux and root.

Each machine has its own network, processes, host name and /tmp. They share one switch with no route out, and
the real machine's network is not touched. Workers see neither the user's folder nor this checkout. Every
machine ends when the process that made it does.
"""

import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import pytest

TESTS = Path(__file__).resolve().parent
CHECKOUT = TESTS.parent
BIN = Path(sys.executable).parent
NAMESPACES = ["unshare", "--net", "--pid", "--mount", "--uts", "--fork", "--kill-child", "--mount-proc"]

SERVE_S3 = """
import json, sys
from s3_server import S3Server
with S3Server("/tmp/s3", host=sys.argv[1]) as server:
    print(json.dumps(server.environment), flush=True)
    for seconds in sys.stdin:
        server.restart(down_for=float(seconds))
"""


@cache
def _has_namespaces():
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return tools and subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode == 0


needs_namespaces = pytest.mark.skipif(
    not _has_namespaces(), reason="needs root, and Linux with unshare, nsenter and ip (iproute2)"
)


class Machine:
    """`folder` is the user's, for a machine that sees it. One that does not cannot import raybench either."""

    def __init__(self, name, folder=None, environment=()):
        self.name, self.folder, self.ip = name, folder or Path("/tmp"), "127.0.0.1"
        self.environment = {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "HOME": "/tmp/home",
            "LANG": "C.UTF-8",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "RAYBENCH_LOGICAL_GPUS": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            **dict(environment),
        }
        kept = [*([CHECKOUT, folder] if folder else []), Path(sys.base_prefix), Path(sys.prefix)]
        quoted = [shlex.quote(str(path)) for path in kept]
        script = [
            f"set -e; hostname {name}; ip link set lo up",
            *(f"exec {3 + i}<{path}" for i, path in enumerate(quoted)),
            f"mount -t tmpfs none {shlex.quote(str(CHECKOUT))}; mount -t tmpfs none /tmp",
            *(
                f"mkdir -p {path}; mount -c --bind /proc/self/fd/{3 + i} {path}"
                for i, path in enumerate(quoted)
            ),
            # With this file, a Ray head does not ask cloud metadata addresses where it runs.
            "mkdir /tmp/home; echo '{}' > /tmp/home/ray_bootstrap_config.yaml",
            "echo up; read -r _",
        ]
        self.init = subprocess.Popen(
            [*NAMESPACES, "bash", "-c", "\n".join(script)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self.init.stdout.readline() == b"up\n"

    def command(self, *words):
        pid = self.init.pid
        enter = ["nsenter", f"--target={pid}", "--net", "--mount", "--uts"]
        return [
            *enter,
            f"--pid=/proc/{pid}/ns/pid_for_children",
            "env",
            "--default-signal=INT",
            "-C",
            str(self.folder),
            *map(str, words),
        ]

    def start(self, *words, env=(), **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        return subprocess.Popen(self.command(*words), env=self.environment | dict(env), **options)

    def run(self, *words, env=(), check=True, timeout=600):
        done = subprocess.run(
            self.command(*words),
            env=self.environment | dict(env),
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert not (check and done.returncode), (
            f"{words} on {self.name}:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
        )
        return done

    def processes(self):
        """All that run on this machine, as the real one numbers them."""
        ours = os.readlink(f"/proc/{self.init.pid}/ns/pid_for_children")
        found = []
        for process in psutil.process_iter():
            try:
                if os.readlink(f"/proc/{process.pid}/ns/pid") == ours and process.ppid() != self.init.pid:
                    found.append((process, " ".join(process.cmdline())))
            except (OSError, psutil.Error):
                continue
        return [(process, command) for process, command in found if command]

    def path(self, inside):
        return Path(f"/proc/{self.init.pid}/root", str(inside).lstrip("/"))

    def pull_the_plug(self):
        """The kernel sends SIGKILL to every process of the machine."""
        self.init.stdin.close()
        self.init.stdout.close()
        self.init.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.pull_the_plug()


class Bed:
    """A head that trains nothing, and `workers` nodes with one CPU and `gpus` logical GPUs each.

    With `workers=None` it is only the network.
    """

    def __init__(self, folder, workers=2, gpus=0, jobs_api=False, environment=()):
        self.folder, self.gpus, self.jobs_api = Path(folder), gpus, jobs_api
        self.token = secrets.token_hex(16)
        self.environment = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token, **dict(environment)}
        self.switch = Machine("switch")
        self.switch.run("sh", "-ec", "ip link add lan type bridge; ip link set lan up")
        self.machines, self.workers, self.s3 = [], [], None
        try:
            if workers is not None:
                self.start_cluster(workers)
        except BaseException:
            self.close()
            raise

    def machine(self, name, folder=None):
        machine = Machine(name, folder, self.environment)
        self.machines.append(machine)
        port, machine.ip = f"port{len(self.machines)}", f"10.77.0.{len(self.machines)}"
        cable = [
            "ip",
            "link",
            "add",
            port,
            "type",
            "veth",
            "peer",
            "name",
            "eth0",
            "netns",
            str(machine.init.pid),
        ]
        subprocess.run(["nsenter", f"--target={self.switch.init.pid}", "--net", *cable], check=True)
        self.switch.run("ip", "link", "set", port, "master", "lan", "up")
        machine.run("sh", "-ec", f"ip addr add {machine.ip}/24 dev eth0; ip link set eth0 up")
        return machine

    def start_cluster(self, workers):
        self.head = self.machine("head", self.folder)
        self.address, self.url = f"{self.head.ip}:6379", f"http://{self.head.ip}:8265"
        dashboard = [f"--include-dashboard={self.jobs_api}", f"--dashboard-host={self.head.ip}"]
        # At Ray's usual low priority, the workers would starve whenever other tests share the real cores.
        options = ["--num-cpus=0", "--disable-usage-stats", '--system-config={"worker_niceness": 0}']
        self._start_ray(self.head, "--head", *options, *dashboard)
        self.workers = []
        for _ in range(workers):
            self.add_worker()

    def add_worker(self, prepare=None):
        worker = self.machine(f"worker{len(self.machines)}")
        worker.run("sh", "-c", 'test ! -d "$0" || mount -t tmpfs none "$0"', self.folder)
        if prepare:
            worker.run("sh", "-ec", prepare)
        self._start_ray(worker, f"--address={self.address}", "--num-cpus=1", f"--num-gpus={self.gpus}")
        self.workers.append(worker)
        return worker

    def remove_worker(self, worker):
        self.workers.remove(worker)
        worker.pull_the_plug()

    def _start_ray(self, machine, *options):
        command = [
            "ray",
            "start",
            f"--node-ip-address={machine.ip}",
            "--object-store-memory=100000000",
            *options,
        ]
        # Ray gives its agents 15 s to start, which a busy machine can miss.
        attempt = f"setsid -w {shlex.join(command)} >/tmp/ray.log 2>&1"
        machine.run("sh", "-c", f"{attempt} || {attempt} || {attempt} || ! cat /tmp/ray.log")

    def start_s3(self):
        """Returns what a client must have in its environment."""
        store = self.machine("store", self.folder)
        self.s3 = store.start(
            "python",
            "-c",
            SERVE_S3,
            store.ip,
            env={"PYTHONPATH": str(TESTS)},
            stdin=subprocess.PIPE,
            stderr=None,
        )
        return json.loads(self.s3.stdout.readline())

    def interrupt_s3(self, seconds):
        print(seconds, file=self.s3.stdin, flush=True)

    def close(self):
        for machine in [*self.machines, self.switch]:
            machine.pull_the_plug()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def kill_all(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(0.05)
    return value
