"""The launch files in cluster/. Each test skips where its program is missing."""

import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest
import yaml
from execution.study import Sweep, stored, write_study
from testbed import BIN, CHECKOUT, Bed, needs_namespaces, wait_until

FILES = CHECKOUT / "cluster"
STUDY = ("ideas", "--track", "slow_speck.py", "--seeds", "8", "--engine", "reference")


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def load(name):
    return yaml.safe_load((FILES / name).read_text())


@needs("shellcheck")
def test_the_scripts_pass_shellcheck():
    subprocess.run(["shellcheck", FILES / "ssh.sh", FILES / "slurm.sbatch"], check=True)


@needs("hadolint")
def test_the_dockerfile_passes_hadolint():
    subprocess.run(["hadolint", FILES / "kuberay" / "Dockerfile"], check=True)


@needs("kubernetes-validate")
def test_the_pods_fit_kubernetes_schema(tmp_path):
    spec = load("kuberay/raycluster.yaml")["spec"]
    groups = [spec["headGroupSpec"], *spec["workerGroupSpecs"]]
    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, **g["template"]} for g in groups]
    (tmp_path / "pods.yaml").write_text(yaml.safe_dump_all(pods))
    subprocess.run(["kubernetes-validate", "--strict", tmp_path / "pods.yaml"], check=True)


def test_the_launcher_file_fits_rays_schema():
    check = "from ray.autoscaler._private.util import prepare_config, validate_config; import sys, yaml\n"
    check += "validate_config(prepare_config(yaml.safe_load(sys.stdin)))"
    subprocess.run([sys.executable, "-c", check], input=(FILES / "launcher.yaml").read_bytes(), check=True)


def test_the_files_ask_for_a_token_and_name_the_tested_ray():
    kuberay, launcher = load("kuberay/raycluster.yaml")["spec"], load("launcher.yaml")
    assert (kuberay["authOptions"]["mode"], kuberay["rayVersion"]) == ("token", version("ray"))
    assert f":{version('ray')}-" in launcher["docker"]["image"]
    for commands in (launcher["head_start_ray_commands"], launcher["worker_start_ray_commands"]):
        assert commands[-1].startswith("RAY_AUTH_MODE=token ray start")


def test_the_files_set_what_rays_and_slurms_defaults_get_wrong():
    texts = {path.name: path.read_text() for path in FILES.rglob("*") if path.is_file()}
    for name in ("launcher.yaml", "Dockerfile", "slurm.sbatch", "ssh.sh"):
        assert "RAY_memory_monitor_refresh_ms=0" in texts[name]
    for name in ("launcher.yaml", "raycluster.yaml"):
        assert "--gpus-per-trial" in texts[name]
    assert all(
        "ImageId" in kind["node_config"] for kind in load("launcher.yaml")["available_node_types"].values()
    )
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in texts["Dockerfile"]
    assert {"#SBATCH --mem=0", "#SBATCH --no-kill"} <= set(texts["slurm.sbatch"].splitlines())


@pytest.fixture
def machines(tmp_path):
    """Three machines on one network that all see the user's folder, with no Ray running."""
    with Bed(write_study(tmp_path, 8), workers=None) as bed:
        found = [bed.machine(f"node{number}", tmp_path) for number in range(3)]
        (tmp_path / "hosts").write_text(
            "127.0.0.1 localhost\n" + "".join(f"{m.ip} {m.name}\n" for m in found)
        )
        for machine in found:
            machine.environment = {name: machine.environment[name] for name in ("PATH", "HOME", "LANG")}
            machine.run("mount", "--bind", "hosts", "/etc/hosts")
        yield found


def in_background(machine, command):
    machine.run("sh", "-c", f"{command} >>/tmp/daemons.log 2>&1 </dev/null &")


SSHD_NEEDS = """
echo 'root:*:1::::::' >/tmp/shadow; mount --bind /tmp/shadow /etc/shadow; mount --bind passwd /etc/passwd
mount -t tmpfs none /run; mkdir /run/sshd
"""


@pytest.mark.slow
@needs_namespaces
@needs("sshd")
def test_the_ssh_script_starts_a_cluster_that_wants_its_token(machines, tmp_path):
    laptop, *nodes = machines
    laptop.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key")
    (tmp_path / "passwd").write_text("root:x:0:0::/tmp/home:/bin/bash\nsshd:x:99:99::/:/bin/false\n")
    settings = f"-f /dev/null -h {tmp_path}/key -oAuthorizedKeysFile={tmp_path}/key.pub -oStrictModes=no"
    for node in nodes:
        node.run("sh", "-ec", SSHD_NEEDS)
        node.run(shutil.which("sshd"), *settings.split(), "-oPidFile=none")
    ssh = "ssh -F /dev/null -i key -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null -oBatchMode=yes"
    env, names = {"SSH": ssh, "RAY": str(BIN / "ray")}, [node.name for node in nodes]
    laptop.run(FILES / "ssh.sh", "up", *names, env=env)
    in_background(laptop, f"{ssh} -N -L 8265:127.0.0.1:8265 {names[0]}")
    wait_until(lambda: laptop.run("bash", "-c", ": </dev/tcp/127.0.0.1/8265", check=False).returncode == 0)
    words = (*STUDY, "--address", "http://127.0.0.1:8265")
    stranger = Sweep(laptop, *words, lake="lake", env={"RAY_AUTH_MODE": "disabled"})
    assert "refused the token" in stranger.ends(1).stderr
    assert len(Sweep(laptop, *words, lake="lake").report()) == 8
    assert stored(nodes[0].path("/tmp/home/lake"))["node"].n_unique() == 2
    laptop.run(FILES / "ssh.sh", "down", *names, env=env)
    wait_until(lambda: "raylet" not in str([node.processes() for node in nodes]), 30)


SLURM_CONF = """
ClusterName=bed
SlurmctldHost=node0
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=/tmp/munge.socket
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
StateSaveLocation=/tmp/slurm
SlurmdSpoolDir=/tmp/slurm
SlurmctldPidFile=/tmp/slurmctld.pid
SlurmdPidFile=/tmp/slurmd.pid
NodeName=node[1-2] CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.mark.slow
@needs_namespaces
@needs("slurmctld")
def test_the_slurm_script_sweeps_on_two_nodes(machines, tmp_path):
    login, *nodes = machines
    (tmp_path / "slurm.conf").write_text(SLURM_CONF)
    login.run("sh", "-c", "umask 077; head -c 64 /dev/urandom >munge.key")
    munge = (
        "--socket=/tmp/munge.socket --pid-file=/tmp/munge.pid --log-file=/tmp/munge.log --seed-file=/tmp/seed"
    )
    for machine in machines:
        machine.environment["SLURM_CONF"] = str(tmp_path / "slurm.conf")
        machine.run("sh", "-ec", f"mkdir /tmp/slurm; munged --force --key-file=$PWD/munge.key {munge}")
        in_background(machine, "slurmd -D" if machine in nodes else "slurmctld -D")
    login.run("sbatch", "--wait", "--output=job.log", FILES / "slurm.sbatch", *STUDY)
    assert "idea8 on slow_speck" in (tmp_path / "job.log").read_text()
    assert "2 slots of the cluster" in (tmp_path / "job.log").read_text()
    assert stored(tmp_path / "raybench-lake")["node"].n_unique() == 2
    wait_until(lambda: "raylet" not in str([node.processes() for node in nodes]), 90)
