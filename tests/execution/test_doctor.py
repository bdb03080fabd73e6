"""What a sweep trains on, and what `raybench doctor` says of it, with a mock of NVIDIA's driver."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
from click.testing import CliRunner

import raybench as rb
from raybench import InputError, RaybenchError, ids
from raybench.api import launch
from raybench.cli.main import main
from raybench.doctor import known_sweep
from raybench.doctor.diagnosis import diagnosis_of
from raybench.execution import gpus, machine
from raybench.execution.executor import Info
from raybench.execution.ray.executor import RayExecutor, Settings
from raybench.execution.ray.inventory import Inventory, NodeFacts
from raybench.execution.ray.shares import trial_size

A100, V100, EXCLUSIVE = "A100 80 0", "V100 70 0", "A100 80 3"
CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture(autouse=True)
def torch_is(monkeypatch, tmp_path):
    """Installs a stand-in for a build of torch, by default the one for CUDA 13."""

    def install(cuda="13.0", answer=f"return {CU130}"):
        (file := tmp_path / "torch.py").write_text(
            f"import warnings\nclass cuda:\n    def get_arch_list(): {answer}\n"
        )
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        monkeypatch.setattr(gpus, "torch_build", lambda: gpus.TorchBuild("2.13.0", cuda, file))

    monkeypatch.setattr(gpus, "DEVICE_FILES", tmp_path)
    install()
    return install


def doctor(*words, code=0):
    done = CliRunner().invoke(main, ["doctor", *words], catch_exceptions=False)
    assert done.exit_code == code, done.output
    return json.loads(done.stdout) if "--json" in words else done.output


def executor(**settings):
    return RayExecutor(Settings(**settings), None)


def test_usable_gpus_are_named_with_their_slots_as_a_sweep_names_them(nvidia):
    nvidia(A100, A100)
    found = doctor("--json", "--gpus-per-trial", "0.25")
    assert (found["device"], found["slots"], found["warnings"], found["errors"]) == ("cuda", 8, [], [])
    assert found["summary"].startswith("Training on cuda (A100): 8 slots, each with 0.25 GPUs.")
    [line] = executor(gpus_per_trial=0.25).notes()
    assert (line, type(line)) == (found["summary"], Info)
    text = doctor()
    assert "2 x A100, 40 GiB, compute capability 8.0" in text
    assert "for CUDA 13.0" in text
    assert "--gpus-per-trial 0" in text


WARNS = "warnings.warn('CUDA initialization: CUDA unknown error'); return []"


@pytest.mark.parametrize(
    ("cards", "driver", "torch", "cause", "fix"),
    [
        ([A100], {"version": 12080}, {}, "needs CUDA 13.0, and the driver supports only 12.8", "Update"),
        ([A100], {}, {"cuda": None}, "built without CUDA", "Install a build for CUDA 13.0"),
        ([A100, V100], {}, {}, "no kernels for the V100, of compute capability 7.0", "cu126"),
        ([A100], {}, {"answer": WARNS}, "CUDA initialization: CUDA unknown error", "torch.ones"),
        ([], {"status": 803}, {}, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "nvidia-smi"),
        ([], {"status": 999}, {}, "error 999", "nvidia-smi"),
        ([], {"status": -1}, {}, "exit status -6", "nvidia-smi"),
    ],
)
def test_a_fall_to_the_cpu_is_announced_and_refused_if_gpus_were_asked_for(
    nvidia, torch_is, cards, driver, torch, cause, fix
):
    torch_is(**torch)
    nvidia(*cards, **driver)
    line, warning = executor().notes()
    assert line.startswith("Training on cpu")
    assert (cause in warning, fix in warning, type(warning)) == (True, True, str)
    assert doctor("--json")["warnings"] == [warning]
    assert len(executor(gpus_per_trial=0).notes()) == 1
    with pytest.raises(InputError, match=cause):
        executor(gpus_per_trial=1).notes()
    assert cause in doctor("--sweep", "--gpus-per-trial", "1", code=1)
    assert doctor("--json", "--scripts")["device"] == ("cuda" if cards else "cpu")


@pytest.mark.parametrize(("capability", "usable"), [(75, 1), (89, 1), (103, 1), (130, 1), (61, 0), (110, 0)])
def test_kernels_serve_later_gpus_of_their_major_version_and_ptx_all_later_ones(nvidia, capability, usable):
    nvidia(f"card {capability} 0")
    assert machine.hardware().usable_gpus == usable


def test_having_no_gpu_is_no_warning_and_hiding_them_by_mistake_is(nvidia, monkeypatch):
    for visible, warnings in ((None, 0), ("", 0), ("7", 1)):
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        nvidia(status=100)
        notes = executor().notes()
        assert len(notes) == 1 + warnings
        assert ("No NVIDIA GPU" if visible is None else "CUDA_VISIBLE_DEVICES") in notes[-1]


@pytest.mark.parametrize(("file", "words"), [("nvidiactl", "LD_LIBRARY_PATH"), ("kfd", "AMD's GPUs")])
def test_a_gpu_with_no_libcuda_is_noticed(nvidia, tmp_path, file, words):
    (tmp_path / file).touch()
    if gpus.nvidia_driver().gpus:
        pytest.skip("this machine has a driver")
    assert words in executor().notes()[-1]


def test_gpus_that_cannot_be_shared_or_that_differ_get_a_warning(nvidia):
    nvidia(EXCLUSIVE)
    assert len(executor().notes()) == 1
    assert "one process each" in executor(workers=2).notes()[1]
    nvidia(A100, "H100 90 0")
    assert "several models" in executor().notes()[1]


TRAINERS = """
import random, raybench as rb

@rb.trainer(metric="loss", lower_is_better=True, sampling="fresh", device="cpu")
def baseline(config, seed):
    return random.random()

@rb.trainer(metric="loss", lower_is_better=True, sampling="fresh", device=DEVICE)
def rival(config, seed):
    return random.random()
"""


def test_trainers_that_all_declare_the_cpu_get_the_cores_of_a_machine_with_a_gpu(
    nvidia, monkeypatch, tmp_path
):
    class Began(Exception):
        pass

    def run_sweep(request, lake, executor, watcher):
        raise Began(executor.platform().device, executor.slots)

    nvidia(A100)
    machine.hardware()
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.setattr(machine, "cores", lambda: 64)
    monkeypatch.setattr(launch, "run_sweep", run_sweep)
    (tmp_path / "project").mkdir()
    for device, expected in (("cpu", ("cpu", 64)), (None, ("cuda", 1))):
        (file := tmp_path / "project" / f"on_{device}.py").write_text(
            TRAINERS.replace("DEVICE", repr(device))
        )
        with pytest.raises(Began) as began:
            launch.launch([str(file)], {"lake": str(tmp_path / "lake")}, keep_ray=False)
        assert began.value.args == expected
    with pytest.raises(InputError, match="device"):
        rb.trainer(metric="loss", lower_is_better=True, device="cuda")


def run_id(platform):
    words = dict.fromkeys(("track", "arm_name", "arm", "config", "phase", "split", "kernel"), "")
    return ids.run_ids(**words, platform=platform, seeds=[0])[0]


def test_ids_tell_gpus_apart_and_processors_only_for_scripts(nvidia, monkeypatch):
    def ids_on(processor, cores):
        monkeypatch.setattr(machine.c_compiler, "about_processor", lambda *_: processor)
        monkeypatch.setattr(machine, "cores", lambda: cores)
        kinds = ({}, {"scripts": True, "cpus_per_trial": 2}, {"scripts": True})
        return [run_id(executor(gpus_per_trial=0, **kind).platform()) for kind in kinds]

    on_gpus = set()
    for card in (A100, "H100 90 0"):
        nvidia(card)
        on_gpus.add(run_id(executor().platform()))
    assert len(on_gpus) == 2
    on_cpus = zip(ids_on("EPYC", 2), ids_on("Xeon", 2), ids_on("Xeon", 4), strict=True)
    assert [len(set(each)) for each in on_cpus] == [1, 2, 3]


def test_a_broken_compiler_is_named_and_its_checks_are_not_those_of_a_working_one(
    nvidia, monkeypatch, tmp_path
):
    def check_id(platform):
        return ids.check_id(track="", arm_checks="", configs=[], engine="auto", platform=platform)

    nvidia(status=100)
    working = executor().platform()
    (tmp_path / "math.h").write_text("#error the headers are missing")
    monkeypatch.setenv("CC", f"cc -I{tmp_path}")
    assert "the headers are missing" in executor().notes()[1]
    broken = executor().platform()
    assert (run_id(broken) == run_id(working), check_id(broken) == check_id(working)) == (True, False)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "400000 100000\n"}, 4),
        ({"cpu.max": "max 100000\n"}, 96),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 96),
    ],
)
def test_a_containers_quota_counts_under_either_version_of_cgroups(monkeypatch, tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(96), raising=False)
    assert machine.cores() == cores


@pytest.fixture
def node(nvidia):
    def node(name, *cards, version=13000, **changes):
        nvidia(*cards, version=version)
        models = {f"accelerator_type:{card.split()[0]}": 1 for card in cards}
        hardware = replace(machine.hardware(), name=name, **changes)
        return {"CPU": 64, "GPU": len(cards), **models}, NodeFacts(hardware, False, False)

    return node


def on_cluster(*nodes, **settings):
    return diagnosis_of(Settings(address="head:6379", **settings).request(), Inventory(list(nodes)))


def test_a_node_that_would_hold_its_gpus_and_train_on_cores_is_refused(node):
    nodes = node("new", A100), node("old", A100, version=12020)
    [error] = on_cluster(*nodes)["errors"]
    assert all(words in error for words in ("GPUs on old", "only 12.2", "--gpus-per-trial 0"))
    assert on_cluster(*nodes, gpus_per_trial=0)["slots"] == 128


def test_a_cluster_that_has_scaled_down_needs_the_flag_and_is_then_trusted(node):
    assert "Give --gpus-per-trial" in on_cluster()["errors"][0]
    for nodes in ([], [node("head")]):
        found = on_cluster(*nodes, gpus_per_trial=1)
        assert (found["errors"], found["slots"], "would wait" in found["summary"]) == ([], 0, True)


def test_a_sweep_keeps_to_the_most_numerous_model_of_gpu(node):
    nodes = node("small", "H100 90 0"), node("large", A100, A100)
    found = on_cluster(*nodes, workers=4)
    assert (found["errors"], found["gpus_per_trial"]) == ([], 0.5)
    assert [(each["name"], each["slots"]) for each in found["machines"]] == [("large", 4), ("small", 0)]
    request = Settings(address="head:6379").request()
    assert set(trial_size(request, [has for has, _ in nodes]).bundle) == {"GPU", "accelerator_type:A100"}
    unlabelled = [({"GPU": has["GPU"]}, facts) for has, facts in nodes]
    assert "one model" in on_cluster(*unlabelled)["errors"][0]


def test_nodes_that_differ_or_lack_something_are_named(node):
    one, other = node("one"), node("other", processor="Xeon", compiler=None)
    assert "other has no working C compiler" in on_cluster(one, other)["warnings"][0]
    assert "one kind of processor" in on_cluster(one, other, scripts=True)["errors"][0]
    assert "torch 9.9" in on_cluster(one, node("other", torch="9.9.0"))["errors"][0]
    assert on_cluster(one, (one[0], RaybenchError("No torch.", "Get it.")))["errors"] == ["No torch. Get it."]
    has, facts = node("uncounted", A100)
    assert "Ray counts none" in on_cluster(({"CPU": has["CPU"]}, facts))["warnings"][0]


def test_the_whole_sweep_passes_on_the_cpu_with_a_gpus_kernel_and_says_that_no_gpu_was_used(
    nvidia, monkeypatch, tmp_path
):
    nvidia(A100, version=9000)
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.setenv("CC", "none")
    (empty := tmp_path / "empty").mkdir()
    command = [sys.executable, "-m", "raybench", "doctor", "--sweep", "--workers", "2"]
    done = subprocess.run(command, cwd=empty, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("\nok ") == 5
    assert done.stdout.endswith("A whole sweep works on cpu. No GPU was tested.\n")
    line, warning, *_ = done.stderr.splitlines()
    assert line.startswith("Training on cpu") and "2 slots" in line
    assert warning.startswith("Warning: No GPU is used. torch")
    assert list(empty.iterdir()) == []


@pytest.mark.slow
def test_the_whole_sweep_fails_if_runs_do_not_repeat_or_are_not_on_the_gpu(monkeypatch, tmp_path):
    monkeypatch.undo()
    text = known_sweep.STUDY.read_text().replace("0.5 / norm", "0.5 / norm * (1 + os.getpid() / 1e7)")
    (study := tmp_path / "known_answers.py").write_text(text.replace("import torch\n", "import os, torch\n"))
    monkeypatch.setattr(known_sweep, "STUDY", study)
    claimed = {"device": "cuda", "machines": [{"gpus": [{"exclusive": True}]}]}
    found = known_sweep.known_sweep(claimed, {"gpus_per_trial": 0})
    assert not found["passed"]
    assert [check["found"] for check in found["checks"] if not check["passed"]] == [["cpu"], ["branching"]]
