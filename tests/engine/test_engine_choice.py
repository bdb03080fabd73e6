"""Which comparisons try lanes, through the real driver and lake."""

from dataclasses import replace

import pytest

import raybench as rb
from benchmarks.simulation import Idea, SimulatedExecutor, World, pairings, sweep
from raybench import jobs
from raybench.engine.dry_run import dry_run
from raybench.engine.session import SweepRequest, run_sweep
from raybench.inputs.options import Options
from raybench.plugins.space import Grid
from raybench.protocol.plan import Plan

ONE_CONFIG = Plan({"lr": Grid([0.01])}, {"lr": Grid([0.01])})
MANY_CONFIGS = replace(ONE_CONFIG, idea={"lr": Grid([0.01]), "knob": Grid(range(30))})
IDEAS = [Idea("few"), Idea("many")]


class Qualifying(SimulatedExecutor):
    """Gives lanes only to a check that asks for them, as a real one does."""

    def perform(self, job):
        if isinstance(job, jobs.Check) and not jobs.uses_lanes(job):
            return [], jobs.Checked("ok", seconds=0.1)
        return super().perform(job)


def engines(completed):
    return [
        {document["bench_report"][role]["engine"] for role in ("baseline", "idea")}
        for document in completed.documents
    ]


@pytest.mark.parametrize(
    ("options", "engine"),
    [
        ({"protocol": "lean"}, "reference"),
        ({"seeds": 15}, "reference"),
        ({"seeds": 16}, "lanes"),
        ({}, "lanes"),
        ({"protocol": "lean", "engine": "lanes"}, "lanes"),
        ({"engine": "reference"}, "reference"),
    ],
)
def test_a_handful_of_runs_does_not_pay_for_lanes(tmp_path, options, engine):
    lake = rb.Lake(tmp_path)
    assert engines(sweep(Qualifying(World(0), IDEAS[:1]), lake, ONE_CONFIG, **options)) == [{engine}]
    assert lake.checks.collect()["kernels"].list.len().to_list() == [1 + (engine == "lanes")] * 2


def test_the_choice_depends_neither_on_the_other_ideas_nor_on_the_lake(tmp_path):
    options = Options(protocol="lean")
    few, many = pairings(World(0), IDEAS[:1], ONE_CONFIG) + pairings(World(0), IDEAS[1:], MANY_CONFIGS)

    def run(folder, *planned):
        request, executor = SweepRequest(list(planned), options, ""), Qualifying(World(0), IDEAS)
        return engines(run_sweep(request, rb.Lake(tmp_path / folder), executor, lambda news: None))

    assert run("together", few, many) == run("alone", many, few)[::-1] == [{"reference"}, {"lanes"}]
    assert run("in turn", many) + run("in turn", few) == [{"lanes"}, {"reference"}]
    platform = Qualifying(World(0), IDEAS).platform()
    assert dry_run([few, many], options, rb.Lake(tmp_path / "in turn"), platform)["runs"]["least"] == 0
