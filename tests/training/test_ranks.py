"""One run on several processes, with gloo on the CPU, in the isolated processes that a sweep uses."""

from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from execution.kit import outcome, perform, stream

from raybench.builtin_files import builtin_files
from raybench.execution.sandbox.fork_server import ForkServer
from raybench.inputs.options import Options
from raybench.inputs.pinning import sized
from raybench.jobs import REFERENCE, Check, CheckpointNews, CheckpointPlan, Describe, RunSpec, Train
from raybench.lanes.parity import difference
from raybench.plugins.description import Arm

CONFIG = {"lr": 0.03, "weight_decay": 0.01, "clip": 0.3, "rho": 0.1, "ema_decay": 0.8, "easy_share": 0.5}
slow = pytest.mark.slow


class Bench:
    def __init__(self, server):
        self.server = server
        found = perform(server, Describe(str(Path(__file__).parent / "plugins" / "sharded.py")))
        self.track, self.ideas = found.tracks[0], {idea.name: idea for idea in found.ideas}

    def arm(self, name):
        for part in set(name.split("+")) - self.ideas.keys():
            file = str(builtin_files("interventions")[part])
            [self.ideas[part]] = perform(self.server, Describe(file)).ideas
        return Arm(name, tuple(self.ideas[part] for part in name.split("+")))

    def job(self, name, seeds=(1,), knobs=(), **options):
        runs = tuple(RunSpec(str(seed), {**CONFIG, **dict(knobs)}, seed) for seed in seeds)
        track = sized(self.track, Options(**options))
        return Train(track, "cpu", self.arm(name), REFERENCE, "confirm", True, runs)

    def check(self, name):
        track = sized(self.track, Options(ranks=2))
        return perform(self.server, Check(track, "cpu", self.arm(name), (CONFIG,), "auto"))


@pytest.fixture(scope="module")
def bench():
    with ForkServer() as server:
        yield Bench(server)
        commands = [" ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)]
        assert not any("other_ranks" in command for command in commands)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("weight_ema+sam+clip", 2),
        *(pytest.param(name, 2, marks=slow) for name in ("clip", "sam", "weight_ema", "curriculum")),
        pytest.param("sam+clip", 3, marks=slow),
    ],
)
def test_several_ranks_match_one_process_to_rounding(bench, name, ranks):
    alone, together = (
        perform(bench.server, bench.job(f"counts+{name}", (1, 2), ranks=n)) for n in (1, ranks)
    )
    for one, other in zip(alone.runs, together.runs, strict=True):
        rows = [run.curves.pop("rows")[1][0] for run in (one, other)]
        assert rows == [7, -(-7 // ranks)]
        assert one.status == "ok" and difference(other, one, 1e-4, 1e-4) is None


@slow
def test_each_rank_takes_its_share_of_the_rows_and_the_cores(bench):
    [run] = perform(bench.server, bench.job("counts", ranks=2, cpus_per_trial=4)).runs
    assert run.curves["rows"][1][:5] == [4, 4, 4, 4, 1] and set(run.curves["threads"][1]) == {2}


def test_threads_and_ranks_are_part_of_a_tracks_id(bench):
    options = [{}, {"cpus_per_trial": 1}, {"cpus_per_trial": 2}, {"ranks": 2}, {"gpus_per_trial": 2.0}]
    plain, one, threaded, ranked, on_gpus = (sized(bench.track, Options(**given)).id for given in options)
    assert plain == one == bench.track.id and ranked == on_gpus and len({plain, threaded, ranked}) == 3
    [run] = perform(bench.server, bench.job("counts", cpus_per_trial=2)).runs
    assert set(run.curves["threads"][1]) == {2}


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("remembers", "disagree on self.earlier"),
        ("visits_in_a_buffer", "disagree on model.visits"),
        pytest.param("visits_in_a_weight", "disagree on model.visits", marks=slow),
        pytest.param("visits_on_the_model", "disagree on model.visits", marks=slow),
        pytest.param("visits_on_the_run", "disagree on run.visits", marks=slow),
        pytest.param("visits_in_a_global", "disagree on VISITS", marks=slow),
        pytest.param("stops_in_its_loss", "disagree on whether to stop", marks=slow),
        pytest.param("hardest", "not a mean over examples", marks=slow),
        pytest.param("solves", "`fit` replaces the loop", marks=slow),
    ],
)
def test_an_idea_that_cannot_be_right_is_refused_before_it_trains(bench, name, reason):
    checked = bench.check(name)
    assert checked.status == "unfit" and reason in checked.message


@slow
def test_a_sound_idea_passes_its_check_and_gets_no_lanes(bench):
    checked = bench.check("weight_ema+sam+clip")
    assert (checked.status, checked.kernels) == ("ok", (REFERENCE,))


@pytest.mark.parametrize(
    ("how", "message"),
    [("exit", "rank 1 exited with status 3"), pytest.param("error", "ValueError: only here", marks=slow)],
)
def test_a_rank_that_ends_fails_the_run_with_its_own_cause(bench, tmp_path, how, message):
    job = bench.job("dies", knobs={"how": how, "mark": str(tmp_path / "mark")}, ranks=2)
    assert message in perform(bench.server, job, timeout=200).message


@slow
def test_a_killed_rank_resumes_from_the_checkpoint_with_the_same_scores(bench, tmp_path):
    knobs = {"how": "kill", "mark": str(tmp_path / "mark"), "noisy": True, "batch_size": 12}
    job = bench.job("dies", knobs=knobs, ranks=2)
    outputs = list(stream(bench.server, replace(job, checkpoints=CheckpointPlan(str(tmp_path / "saved"), 0))))
    events = [event for output in outputs for event in output.events]
    assert CheckpointNews("1", "resumed", 5) in events
    [resumed], [undisturbed] = outcome(events, outputs[-1].result).runs, perform(bench.server, job).runs
    assert replace(resumed, seconds=0) == replace(undisturbed, seconds=0)
