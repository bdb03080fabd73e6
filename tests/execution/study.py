"""A user's folder of ideas on a near-free track, and sweeps of it on the machines of the test bed."""

import json
import shutil
import time
from collections import Counter
from pathlib import Path

import polars as pl
import psutil
from execution.kit import PLUGINS
from testbed import Machine, wait_until

IDEA = """
import raybench as rb
from _penalty import penalty, strength


class Idea{number}(rb.Intervention):
    files = ["../data/strength.txt"]

    def loss(self, run, batch):
        return super().loss(run, batch) + {number} * strength() * penalty(run.model)
"""
HELPER = """
from functools import cache
from pathlib import Path


@cache
def strength():
    return float((Path(__file__).parent / "../data/strength.txt").read_text())


def penalty(model):
    return sum(weight.square().sum() for weight in model.parameters())
"""
SLOW_TRACK = """
import time
from pathlib import Path

from speck import Speck


class SlowSpeck(Speck):
    def optimizer(self, run, model):
        idea = type(run.idea).__name__
        with open("/tmp/started", "a") as log:
            log.write(f"{idea} {run.hp.lr} {run.seed}\\n")
        time.sleep(0.03)
        while idea[4:] in ("4", "5", "6", "7", "8") and Path(f"/tmp/hold-{run.seed}").exists():
            Path("/tmp/holding").touch()
            time.sleep(0.1)
        return super().optimizer(run, model)
"""
"""Notes each run that starts on a machine, and can be held in the middle of a pack."""
IN_TUNING, IN_CONFIRMATION = 1_000_001, 3
VARYING = {"seconds", "sweep_id", "how_to_run"}


def write_study(folder, ideas):
    """Each idea imports a module beside it and reads a data file, so all three must be shipped."""
    for name in ("ideas", "data"):
        (folder / name).mkdir()
    (folder / "data" / "strength.txt").write_text("0.003")
    (folder / "ideas" / "_penalty.py").write_text(HELPER)
    for number in range(1, ideas + 1):
        (folder / "ideas" / f"idea{number:03}.py").write_text(IDEA.format(number=number))
    (folder / "slow_speck.py").write_text(SLOW_TRACK)
    for plugin in PLUGINS.glob("*.py"):
        shutil.copy(plugin, folder)
    return folder


class Sweep:
    """`raybench sweep --json`, started on a machine."""

    def __init__(self, machine: Machine, *words, lake, env=()):
        self.machine, self.lake = machine, machine.folder / str(lake)
        self._out, self._err = (machine.folder / f"{time.monotonic_ns()}.{kind}" for kind in ("out", "err"))
        self.began = time.monotonic()
        with self._out.open("w") as out, self._err.open("w") as err:
            command = ["raybench", "sweep", *words, "--lake", lake, "--json"]
            self.process = machine.start(*command, env=env, stdout=out, stderr=err)

    def driver(self):
        return wait_until(psutil.Process(self.process.pid).children)[0]

    def until_held(self, *workers):
        """Wait until each of these workers is stuck in a pack, whatever it was doing before."""
        for worker in workers:
            holding = worker.path("/tmp/holding")
            holding.unlink(missing_ok=True)
            wait_until(lambda holding=holding: holding.exists() or self.process.poll() is not None)
        assert self.process.poll() is None, self.stderr
        return self

    @property
    def stderr(self):
        return self._err.read_text()

    def ends(self, code=0):
        assert self.process.wait(1800) == code, self.stderr
        self.seconds = time.monotonic() - self.began
        return self

    @property
    def documents(self):
        return json.loads(self._out.read_text())

    def report(self):
        """The documents of a sweep that succeeds, less what differs between any two sweeps."""
        documents = self.ends().documents
        for document in documents:
            del document["metrics"]["cost"]
        return _without_varying(documents)


def _without_varying(value):
    if isinstance(value, dict):
        return {key: _without_varying(item) for key, item in value.items() if key not in VARYING}
    return [_without_varying(item) for item in value] if isinstance(value, list) else value


def stored(lake: Path):
    """Every row of `runs`, as the files hold them: a run stored twice is here twice."""
    return pl.read_parquet(lake / "runs" / "**" / "*.parquet")


def values(lake):
    return sorted(stored(lake).select("run_id", "val_metric", "test_metric").rows())


def take_started(machines):
    """The runs of the slow track that have started on these machines since the last call."""
    started = Counter()
    for log in (machine.path("/tmp/started") for machine in machines):
        if log.exists():
            started.update(log.read_text().splitlines())
            log.unlink()
    return started


def hold(workers, seed):
    """Make the later ideas' runs on `seed` wait on these workers, and all others go on."""
    for worker in workers:
        before = set(worker.path("/tmp").glob("hold-*"))
        if seed is not None:
            worker.path(f"/tmp/hold-{seed}").touch()
        for gate in before - {worker.path(f"/tmp/hold-{seed}")}:
            gate.unlink()
