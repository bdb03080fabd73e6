"""A whole sweep on one machine that has no network."""

import ipaddress
import json
import re
import shutil
from importlib.metadata import version

import pytest
from execution.study import Sweep, stored, values, write_study
from testbed import Machine, needs_namespaces

pytestmark = needs_namespaces

STUDY = ("ideas", "--track", "speck.py", "--seeds", "8")


def without_port_probes(traced):
    """Ray 2.52 finds a free port by binding to 0.0.0.0. Drop such a bind unless its socket then listens."""
    kept, pending = [], {}
    for line in traced.splitlines():
        call = re.match(r"(\d+) +(bind|listen)\((\d+),", line)
        bound = pending.pop((call[1], call[3]), "") if call else ""
        if call and call[2] == "listen":
            kept.append(bound)
        elif call and '"0.0.0.0"' in line:
            pending[call[1], call[3]] = line
        else:
            kept.append(line)
    return "\n".join(kept)


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize("stock", ["0", "1"])
def test_a_sweep_attempts_no_connection_beyond_loopback_and_leaves_nothing(tmp_path, stock):
    with Machine("alone", write_study(tmp_path, 1)) as machine:
        # As a user's machine is: nothing but raybench keeps Ray quiet.
        machine.run("rm", "/tmp/home/ray_bootstrap_config.yaml")
        machine.environment = {name: machine.environment[name] for name in ("PATH", "HOME", "LANG")}
        before = set(machine.path("/tmp").iterdir())
        calls = "trace=connect,bind,listen,sendto,sendmsg,sendmmsg"
        trace = ("strace", "--seccomp-bpf", "-f", "-qq", "-s", "0", "-e", calls, "-o", "calls")
        machine.run(*trace, "raybench", "sweep", *STUDY, env={"RAYBENCH_STOCK_RAY": stock})
        assert machine.processes() == []
        left = {path.name for path in set(machine.path("/tmp").iterdir()) - before}
        assert {name for name in left if not name.startswith("torchinductor")} == set()
        assert not machine.path("/tmp/home/.ray").exists()
    traced = (tmp_path / "calls").read_text()
    if not version("ray").startswith("2.61."):
        traced = without_port_probes(traced)
    named = re.findall(r'inet_(?:addr|pton)\((?:AF_INET6, )?"([^"]+)"', traced)
    addresses = {ipaddress.ip_address(name.removeprefix("::ffff:")) for name in named}
    assert len(stored(tmp_path / "raybench-lake")) > 0
    assert addresses
    assert [address for address in addresses if not address.is_loopback] == []


def test_one_worker_and_two_give_the_same_numbers(tmp_path):
    with Machine("alone", write_study(tmp_path, 2)) as machine:
        one, two = (Sweep(machine, *STUDY, "--workers", n, lake=f"lake{n}").ends() for n in (1, 2))
        assert one.report() == two.report()
    assert values(one.lake) == values(two.lake)
    kinds = {(phase, worker[:4]) for phase, worker in stored(two.lake).select("phase", "worker").rows()}
    assert kinds == {("tune", "tune"), ("confirm", "pool")}


USERS_RAY = """
import json, ray, raybench as rb
ray.init(num_cpus=1, num_gpus=1, include_dashboard=False)
rb.sweep("ideas", track="speck.py", seeds=8, engine="reference", lake="lake")
holder = ray.remote(num_gpus=1)(lambda: ray.get_runtime_context().get_node_id())
print(json.dumps(ray.get(holder.remote(), timeout=60)))
"""


@pytest.mark.slow
def test_a_ray_that_the_user_started_is_used_and_left_running(tmp_path):
    with Machine("alone", write_study(tmp_path, 1), {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}) as machine:
        node = json.loads(machine.run("python", "-c", USERS_RAY).stdout.splitlines()[-1])
    assert set(stored(tmp_path / "lake").select("node", "gpus").rows()) == {(node, "0")}


@pytest.mark.slow
def test_a_full_temporary_folder_is_an_error_and_not_a_hang(tmp_path):
    with Machine("alone", write_study(tmp_path, 1)) as machine:
        machine.run("sh", "-ec", "mkdir /tmp/t; mount -t tmpfs -o size=8k none /tmp/t")
        sweep = Sweep(machine, *STUDY, lake="lake", env={"TMPDIR": "/tmp/t"}).ends(1)
        assert "Free some space" in sweep.stderr
        assert machine.processes() == []
