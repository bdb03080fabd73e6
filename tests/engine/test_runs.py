"""Runs that go wrong, and what a sweep shows and keeps, on a real Ray."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from execution.kit import PLUGINS
from testbed import wait_until

import raybench as rb

TRAINERS = """
import multiprocessing, os, random, time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
import raybench as rb
import noise

def task(**more):
    return rb.trainer(metric="loss", lower_is_better=True, sampling="fresh", **more)

def around(level, seed):
    return level + noise.draw(seed), level + noise.draw(seed + 1)

@task()
def baseline(config, seed):
    return around(5, seed)

@task()
def spawned(config, seed):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert seed != 3 or pool.submit(around, 4, seed).result() == around(4, seed)
    return around(4, seed)

@task()
def loky(config, seed):
    import joblib
    assert seed != 3 or joblib.Parallel(2)([joblib.delayed(noise.draw)(seed)]) == [noise.draw(seed)]
    return around(4, seed)

@task(space={"kind": ["unfit", "fine", "raises", "huge", "exits"]})
def mixed(config, seed):
    match config["kind"]:
        case "unfit": raise rb.Unfit("no such kind")
        case "raises": raise ValueError("a bad kind")
        case "huge": raise MemoryError
        case "exits": os._exit(3)
    return around(4, seed)

@task(space={"width": [1, 2, 3]})
def edge(config, seed):
    return around([4.2, 4.1, 4.0][config["width"] - 1], seed)

@task()
def late(config, seed):
    return around(4 / (seed != 5), seed)

@task()
def seedless(config, seed):
    return 0.3, 0.4

@task()
def coarse(config, seed):
    return 0.3, 0.4 + (seed == 6)

@task()
def slow(config, seed):
    with open(os.environ["STARTED"], "a") as started:
        print(seed, file=started)
    time.sleep(1.1 if seed < 1_000_002 else 0)
    while seed == 1_000_002 and not Path(os.environ["STARTED"] + ".go").exists():
        time.sleep(0.05)
    return around(4, seed)
"""
PICKY = """
import raybench as rb

class Picky(rb.Intervention):
    space = {"left": ["a", "b"], "right": ["a", "b"]}

    def loss(self, run, batch):
        if run.hp.left == run.hp.right:
            raise ValueError("they must differ")
        return super().loss(run, batch)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    (folder / "trainers.py").write_text(TRAINERS)
    (folder / "picky.py").write_text(PICKY)
    (folder / "noise.py").write_text(
        "import random\ndef draw(seed): return random.Random(seed).gauss(0, 0.01)"
    )
    return folder


def command(*words):
    return [sys.executable, "-m", "raybench", *map(str, words)]


@pytest.fixture(scope="module")
def swept(folder):
    names = ("spawned", "loky", "mixed", "edge", "late", "seedless", "coarse")
    ideas = [*(f"trainers.py:{name}" for name in names), "--seeds", "10", "--json", "--verbose"]
    done = subprocess.run(command("sweep", *ideas), cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    return {document["idea"]: document for document in json.loads(done.stdout)}, done.stderr


def errors(document):
    tried = document["bench_report"]["idea"]["sweep"]
    return {next(iter(each["cfg"].values())): each["error"] for each in tried if each["error"]}


@pytest.mark.parametrize("trainer", ["spawned", "loky"])
def test_a_pool_can_import_a_trainer_and_its_modules(swept, trainer):
    assert swept[0][trainer]["practical_verdict"] == "helps"
    assert "leaked" not in swept[1]


def test_configs_that_fail_are_named_and_lose(swept):
    mixed, edge = swept[0]["mixed"], swept[0]["edge"]
    assert mixed["practical_verdict"] == edge["practical_verdict"] == "helps"
    said = {"unfit": "no such kind", "raises": "a bad kind", "huge": "MemoryError", "exits": "status 3"}
    assert errors(mixed).keys() == said.keys()
    assert all(said[kind] in message for kind, message in errors(mixed).items())
    assert "IndexError" in errors(edge)[4]
    assert edge["bench_report"]["idea"]["best_cfg"] == {"width": 3}


def test_a_failure_on_a_confirmation_seed_is_not_judged_and_names_it(swept):
    failure = swept[0]["late"]["failure"]
    assert (failure["stage"], "seed 5" in failure["message"]) == ("confirm", True)


def test_a_trainer_that_ignores_its_seed_is_refused_by_a_sweep_and_by_check(swept, folder):
    assert "on every seed" in swept[0]["seedless"]["failure"]["message"]
    assert swept[0]["coarse"]["system_judged"]
    assert "0.3 on every seed" in rb.check(f"{folder}/trainers.py:seedless")[0]["message"]


def test_the_log_outlives_the_sweep_and_verbose_shows_it(swept, folder):
    log = Path(rb.status(folder / "raybench-lake")["sweeps"][0]["log"]).read_text()
    for words in ("Starting Ray", "A slot is ready", "(tune mixed on trainers", "a bad kind", "is finished"):
        assert words in log
        assert words in swept[1]


def test_an_idea_is_judged_even_if_the_configs_of_its_check_raise(folder, tmp_path):
    [document] = rb.sweep(folder / "picky.py", track=PLUGINS / "speck.py", seeds=6, lake=tmp_path)
    tried = document["bench_report"]["idea"]["sweep"]
    assert document["system_judged"]
    assert all(bool(each["error"]) == (each["cfg"]["left"] == each["cfg"]["right"]) for each in tried)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_loses_no_run_that_has_ended(folder, tmp_path, number):
    started, lake = tmp_path / "started", rb.Lake(tmp_path / "lake")
    words = command("sweep", "trainers.py:slow", "--seeds", "6", "--workers", "1", "--lake", lake.location)
    options = {"cwd": folder, "env": os.environ | {"STARTED": str(started)}, "text": True, "stderr": -1}
    with subprocess.Popen(["env", "--default-signal", *words], **options) as sweep:
        wait_until(lambda: lake.runs.filter(arm="slow").collect().height == 2)
        sweep.send_signal(number)
        said = sweep.stderr.read()
    if number != signal.SIGKILL:
        assert (sweep.returncode, "To resume" in said) == (130, True)
        assert rb.status(lake)["sweeps"][0]["state"] == "interrupted"
        return
    (tmp_path / "started.go").touch()
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL, **options)
    assert [started.read_text().split().count(seed) for seed in ("1000000", "1000001")] == [1, 1]


CALLBACKS = """
import json, sys
from ray import tune
from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback
import raybench as rb

class Recorder(tune.Callback):
    def __init__(self, seen):
        self.seen, self.ends = seen, 0

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.seen.append([trial.config, result["MSE"], sorted(result)])

    def on_experiment_end(self, trials, **info):
        self.ends += 1
        print("the callback saw", len(trials))

class Broken(tune.Callback):
    def on_trial_complete(self, **info):
        raise KeyError("oops")

recorder = Recorder(seen := [])
sweep = dict(track=sys.argv[1], seeds=6, tune_seeds=2)
result = rb.sweep("gelu", "clip", **sweep, callbacks=[recorder, CSVLoggerCallback(), JsonLoggerCallback()])
try:
    rb.sweep("clip", **sweep, lake="other", callbacks=[Broken()])
except rb.RaybenchError as error:
    print(json.dumps([seen, recorder.ends, result.sweep_id, error.cause]))
"""


def test_tune_callbacks_get_a_trial_with_the_config_and_the_metric_of_each_tuning_run(tmp_path):
    script = [sys.executable, "-c", textwrap.dedent(CALLBACKS), PLUGINS / "speck.py"]
    done = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen, ends, sweep_id, cause = json.loads(done.stdout)
    runs = rb.Lake(tmp_path / "raybench-lake").runs.filter(phase="tune").collect().to_dicts()
    assert len(runs) > 10
    assert {config["run_id"]: [config, score] for config, score, _ in seen} == {
        run["run_id"]: [
            json.loads(run["config"]) | {key: run[key] for key in ("track", "arm", "seed", "run_id")},
            run["val_metric"],
        ]
        for run in runs
    }
    assert not any(key.startswith("raybench") for *_, keys in seen for key in keys)
    assert (ends, f"the callback saw {len(runs)}" in done.stderr) == (1, True)
    logs = tmp_path / "raybench-lake" / "logs" / sweep_id
    assert len(list(logs.iterdir())) == len(runs)
    for run in runs:
        trial = logs / run["worker"].removeprefix("tune:")
        assert (
            json.loads((trial / "result.json").read_text().splitlines()[-1])["val_metric"]
            == run["val_metric"]
        )
        assert "val_metric" in (trial / "progress.csv").read_text()
    assert "Broken raised KeyError('oops') in on_trial_complete" in cause


def test_what_is_no_callback_is_refused(tmp_path):
    with pytest.raises(rb.InputError, match="not a Tune callback"):
        rb.sweep("clip", lake=tmp_path, callbacks=[print])
