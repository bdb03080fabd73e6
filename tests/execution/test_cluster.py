"""`raybench sweep --cluster` on the test bed: a head, and two workers with two logical GPUs each."""

import json
import signal
from importlib.util import find_spec
from pathlib import Path

import polars as pl
import pytest
from execution.study import Sweep, stored, values, write_study
from testbed import Bed, Machine, needs_namespaces, wait_until

pytestmark = needs_namespaces

FEW = ("ideas/idea001.py", "ideas/idea002.py", "ideas/idea003.py")
ON_SPECK = ("--track", "speck.py", "--seeds", "8")
ON_CPUS = ("--cluster", "--gpus-per-trial", "0")
SLOWLY = ("--track", "slow_speck.py", "--seeds", "8", "--engine", "reference")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("user"), 100)


@pytest.fixture(scope="module")
def bed(folder):
    with Bed(folder, gpus=2, jobs_api=True) as bed:
        yield bed


@pytest.fixture(scope="module")
def laptop(bed):
    """On the cluster's network, but no part of it."""
    return bed.machine("laptop", bed.folder)


@pytest.fixture(scope="module")
def alone(folder):
    with Machine("alone", folder) as machine:
        yield Sweep(machine, *FEW, *ON_SPECK, lake="alone").ends()


def per_seed(documents):
    reports = {d["idea"]: d["bench_report"] for d in documents if not d["failure"]}
    return {idea: (r["baseline"]["full"]["per_seed"], r["idea"]["per_seed"]) for idea, r in reports.items()}


def test_the_workers_see_neither_the_users_folder_nor_raybench(bed):
    worker = bed.workers[0]
    assert not worker.path(bed.folder / "ideas").exists()
    assert "No module named" in worker.run("python", "-c", "import raybench", check=False).stderr


def test_bad_ideas_are_named_and_the_rest_get_the_numbers_of_one_machine(bed, alone):
    bad = [f"troubles.py:{name}" for name in ("Segfaults", "Hangs", "PatchesTorch", "Prints")]
    sweep = Sweep(bed.head, *bad, *FEW, *ON_SPECK, *ON_CPUS, "--timeout", "10", lake="troubles").ends(1)
    documents = {document["idea"]: document for document in sweep.documents}
    assert documents["segfaults"]["failure"]["kind"] == "crash"
    assert documents["hangs"]["failure"]["kind"] == "timeout"
    assert per_seed(alone.documents).items() <= per_seed(sweep.documents).items()
    assert set(values(alone.lake)) <= set(values(sweep.lake))
    assert "hello from an idea" in sweep.stderr
    named = {idea for idea, document in documents.items() if "patches_torch" in str(document["findings"])}
    assert named == {"patches_torch"}
    assert not any(bed.token.encode() in path.read_bytes() for path in sweep.lake.rglob("*.parquet"))
    for worker in bed.workers:
        wait_until(lambda worker=worker: not list(worker.path("/tmp").glob("rb-*")), 20)
        wait_until(lambda worker=worker: "sandbox.server" not in str(worker.processes()), 20)


def test_a_machine_outside_submits_through_the_jobs_api(bed, laptop, alone):
    sweep = Sweep(laptop, *FEW, *ON_SPECK, "--address", bed.url, lake="remote")
    assert sweep.report() == alone.report()
    assert "runs trained" in sweep.stderr
    assert sweep.stderr.count("\nTraining on cpu") == 1 and "4 slots of the cluster" in sweep.stderr
    assert "/tmp/home/remote" in sweep.stderr
    assert values(bed.head.path("/tmp/home/remote")) == values(alone.lake)
    logs = [path for path in bed.head.path("/tmp/ray").glob("session_2*/logs/**/*") if path.is_file()]
    assert logs
    assert [path for path in logs if bed.token.encode() in path.read_bytes()] == []


def test_the_doctor_asks_every_node_from_the_head_or_from_outside(bed, laptop):
    found, from_outside = (
        json.loads(machine.run("raybench", "doctor", "--json", "--address", address).stdout)
        for machine, address in ((bed.head, bed.address), (laptop, bed.url))
    )
    assert (found["slots"], found["gpus_per_trial"], found["errors"]) == (4, 1, [])
    assert all(worker.ip in str(found["machines"]) for worker in bed.workers)
    assert "memory monitor" in found["warnings"][0]
    assert from_outside == found


def refusal(machine, *words, env=(), code=1):
    sweep = Sweep(machine, FEW[0], *ON_SPECK, *words, lake="refused", env=env).ends(code)
    assert "Traceback" not in sweep.stderr
    assert sweep.seconds < 60, "Ray itself takes from a minute to a quarter of an hour"
    print(f"refused in {sweep.seconds:.1f} s: {sweep.stderr}")
    return sweep.stderr


def test_a_dead_address(bed, laptop):
    assert "Nothing answers" in refusal(bed.head, "--address", f"{laptop.ip}:6379")
    assert "Nothing answers" in refusal(laptop, "--address", f"http://{bed.workers[0].ip}:8265")


def test_a_wrong_token(bed, laptop):
    for machine, address in ((bed.head, bed.address), (laptop, bed.url)):
        message = refusal(machine, "--address", address, env={"RAY_AUTH_TOKEN": "not-the-token"})
        assert "refused the token" in message
        assert "not-the-token" not in message


def test_more_gpus_than_any_node_has(bed):
    assert "more than 2 GPUs" in refusal(bed.head, "--cluster", "--gpus-per-trial", "3", code=2)


def test_a_machine_outside_is_told_to_use_the_jobs_api(bed, laptop):
    assert bed.url in refusal(laptop, "--address", bed.address, code=2)


def file_of(module, name):
    return Path(find_spec(module).origin).with_name(name)


def as_version(file, variable, version):
    """A shell command that makes an installed package claim another version, on one machine."""
    return f"(cat {file}; echo '{variable} = \"{version}\"') >/tmp/version; mount --bind /tmp/version {file}"


def test_another_version_of_ray(bed):
    file = file_of("ray", "_version.py")
    bed.head.run("sh", "-ec", as_version(file, "version", "2.61.99"))
    try:
        assert "2.61.99" in refusal(bed.head, "--cluster")
    finally:
        bed.head.run("umount", file)


LAUNCHING = """
import random, subprocess
import raybench as rb

@rb.trainer(metric="loss", lower_is_better=True, sampling="fresh")
def baseline(config, seed):
    return 5 + random.random(), 5 + random.random()

@rb.trainer(metric="loss", lower_is_better=True, sampling="fresh", files=["level.sh"])
def launches(config, seed):
    level = float(subprocess.check_output(["sh", "level.sh"]))
    return level + random.random(), level + random.random()
"""


@pytest.mark.slow
def test_the_workers_get_a_script_and_its_variable_and_retrain_when_that_changes(bed):
    (bed.folder / "launching.py").write_text(LAUNCHING)
    (bed.folder / "level.sh").write_text("echo $LEVEL")
    words = ("launching.py", "--seeds", "8", *ON_CPUS)
    for level, verdict in (("3", "helps"), ("7", "harms")):
        [document] = Sweep(bed.head, *words, lake="launching", env={"LEVEL": level}).ends().documents
        assert document["practical_verdict"] == verdict


@pytest.mark.slow
def test_a_package_that_an_idea_needs_is_missing_on_the_workers(bed):
    bed.head.run("sh", "-c", "mkdir /tmp/site-packages; touch /tmp/site-packages/only_here.py")
    (bed.folder / "needy.py").write_text(
        "import only_here, raybench\nclass Needy(raybench.Intervention): ..."
    )
    sweep = Sweep(
        bed.head, "needy.py", *ON_SPECK, *ON_CPUS, lake="needy", env={"PYTHONPATH": "/tmp/site-packages"}
    ).ends(2)
    print(f"refused in {sweep.seconds:.1f} s: {sweep.stderr}")
    assert "only_here" in sweep.stderr
    assert any(worker.ip in sweep.stderr for worker in bed.workers)


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["no torch", "another torch"])
def test_a_worker_whose_torch_is_missing_or_differs(bed, trouble):
    worker, file = bed.workers[1], file_of("torch", "version.py")
    hidden = file.parent if trouble == "no torch" else file
    command = (
        f"mount -t tmpfs none {hidden}" if trouble == "no torch" else as_version(file, "__version__", "9.9.0")
    )
    worker.run("sh", "-ec", command)
    try:
        message = refusal(bed.head, *FEW, "--cluster")
    finally:
        worker.run("umount", "--lazy", hidden)
    assert worker.ip in message
    assert ("lacks torch" if trouble == "no torch" else "torch 9.9") in message


@pytest.mark.slow
def test_each_of_four_gpus_gets_its_share_of_trials_and_no_trial_sees_another(bed):
    words = ("troubles.py:Witness", "--grid", "pause=0.2,0.21,0.22,0.23,0.24,0.25,0.26,0.27,0.28,0.29")
    sweep = Sweep(bed.head, *words, "--tune-seeds", "48", *SLOWLY, "--cluster", lake="gpus").ends()
    runs = stored(sweep.lake).filter(phase="tune")
    trials = runs.unique("worker").group_by("node", "gpus").len()["len"]
    print(f"trials on each GPU: {trials.to_list()}")
    assert len(trials) == 4
    assert all(0.15 <= share <= 0.35 for share in trials / trials.sum())
    curves = pl.read_parquet(sweep.lake / "curves" / "*.parquet").filter(name="gpus")
    seen = runs.join(curves, on="run_id").select("gpus", pl.col("value").list.first()).rows()
    assert len(seen) == len(runs.filter(arm="witness")) > 0
    assert all(2 ** int(given) == visible for given, visible in seen)


@pytest.mark.slow
def test_ctrl_c_stops_a_job_on_the_head(bed, laptop):
    words = (*FEW, *SLOWLY, "--address", bed.url)
    sweep = Sweep(laptop, *words, lake="stopped")
    wait_until(lambda: list(bed.head.path("/tmp/home/stopped").glob("runs/*.parquet")))
    sweep.driver().send_signal(signal.SIGINT)
    assert "resume" in sweep.ends(130).stderr
    wait_until(lambda: "raybench" not in " ".join(line for _, line in bed.head.processes()), 20)
    assert (
        '"interrupted"' in bed.head.run("raybench", "status", "--lake", "/tmp/home/stopped", "--json").stdout
    )
    assert Sweep(laptop, *words, "--dry-run", lake="stopped").ends().documents


@pytest.mark.slow
def test_a_hundred_ideas_use_both_workers_and_give_the_numbers_of_one_machine(bed):
    with Machine("alone", bed.folder) as machine:
        single = Sweep(machine, "ideas", "--track", "speck.py", lake="hundred-alone").ends()
    sweep = Sweep(bed.head, "ideas", "--track", "speck.py", *ON_CPUS, lake="hundred").ends()
    by_node = stored(sweep.lake).group_by("node").len()["len"]
    print(
        f"runs on each worker: {by_node.to_list()}; {sweep.seconds:.0f} s, and {single.seconds:.0f} s alone"
    )
    assert len(sweep.documents) == 100
    assert sweep.report() == single.report()
    assert values(sweep.lake) == values(single.lake)
    assert len(by_node) == 2


@pytest.mark.slow
def test_a_cluster_with_no_node_needs_the_flag_and_a_node_whose_gpus_torch_cannot_use_is_refused(folder):
    with Bed(folder, workers=0, gpus=1, environment={"RAYBENCH_LOGICAL_GPUS": ""}) as bed:
        assert "Give --gpus-per-trial" in refusal(bed.head, "--cluster", code=2)
        sweep = Sweep(bed.head, FEW[0], *ON_SPECK, "--cluster", "--gpus-per-trial", "1", lake="scaled")
        wait_until(lambda: "Waiting for a free GPU" in sweep.stderr)
        worker = bed.add_worker()
        assert f"Ray counts GPUs on node {worker.ip}" in sweep.ends(1).stderr
        doctor = bed.head.run("raybench", "doctor", "--cluster", check=False)
        assert (doctor.returncode, "runs cannot use them" in doctor.stdout) == (1, True)
