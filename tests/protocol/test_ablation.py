"""Ablations on made-up scores: in the protocol alone, and through the driver with a real lake."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from scipy import stats

import raybench as rb
from benchmarks.parts import STACKS, stack_study
from benchmarks.simulation import Idea, SimulatedExecutor
from benchmarks.stacks import StackWorld, ablate, planned_stack
from raybench import jobs
from raybench.engine.dry_run import dry_run
from raybench.engine.session import SweepRequest, run_sweep
from raybench.inputs.options import Options

PLANTED = [Idea("a", 6), Idea("b", 0), Idea("c", -6)]
QUICK = Options(ablate=True, seeds=12)
LEAN = Options(ablate=True, protocol="lean")


def told(report):
    return [part.verdict for part in report.parts]


def test_the_figures_are_those_of_scipy_on_the_reported_scores():
    report = ablate(StackWorld(0, parts=PLANTED), QUICK).report
    stack, baseline = np.array(report.stack_per_seed), np.array(report.baseline_per_seed)
    for part in report.parts:
        change = stack - part.per_seed
        assert part.delta_mean == pytest.approx(change.mean())
        # Just inside an end of the interval the exact test does not reject, and just outside it does.
        for shift, rejects in ((1e-6, False), (-1e-6, True)):
            shifted = change - part.ci95[0] - shift
            test = stats.permutation_test((shifted,), np.mean, permutation_type="samples", vectorized=True)
            assert (test.pvalue <= 0.05) == rejects
    miss = stack - baseline - sum(stack - part.per_seed for part in report.parts)
    assert report.interaction.ci95 == pytest.approx(stats.ttest_1samp(miss, 0).confidence_interval())
    assert told(report)[::2] == ["helps", "harms"] and report.adds_up == "yes"


@pytest.mark.parametrize("options", [QUICK, LEAN], ids=["default", "lean"])
def test_the_rest_gets_a_rate_of_its_own(options):
    """At the stack's rate, the arm without the idle part would lose by 10."""
    world = StackWorld(0, parts=[PLANTED[0], Idea("b", 0, rate_factor=10), PLANTED[2]], seed_luck=0)
    report, outcome, _ = ablate(world, options)
    assert (outcome.idea.best["lr"], report.parts[1].best_cfg["lr"]) == (0.001, 0.01)
    assert told(report)[1] in ("inconclusive", "no effect")


def test_a_part_that_only_fills_a_gap_in_the_grid_of_rates_gets_no_credit():
    world = StackWorld(0, parts=[Idea("a", 6), Idea("b", 0, rate_factor=1.75)], best_rate=0.0175)
    placebo = ablate(world, Options(ablate=True, seeds=200)).report.parts[1]
    assert placebo.ci95[1] < 0, "the grid alone must favour it, or this tests nothing"
    assert placebo.verdict != "helps" and placebo.ci_adjusted[1] >= 0


def test_parts_that_do_the_same_are_each_dispensable_and_do_not_add_up():
    report = ablate(StackWorld(0, parts=[Idea("a", 6), Idea("b", 6)], overlap=6), QUICK).report
    assert "helps" not in told(report) and report.total.ci95[1] < -4
    assert report.adds_up == "no" and report.interaction.ci95[0] < -6 + 1 < report.interaction.ci95[1] + 2


def test_finding_no_interaction_is_not_enough_to_say_that_parts_add_up():
    report = ablate(StackWorld(0, parts=[Idea("a", 0.5), Idea("b", 0.5)]), QUICK).report
    assert report.interaction.ci95[0] < 0 < report.interaction.ci95[1]
    assert report.adds_up == "not known"


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["default", "lean"])
def test_calibration(protocol):
    counts = stack_study(STACKS["Gains of 3, 0 and −3"], protocol, 100)
    assert counts["wrong"] <= 10 and counts["no"] <= 10 and counts["covered"] >= 0.9 * 300


class StackExecutor(SimulatedExecutor):
    def __init__(self, world, broken=(), stage=jobs.Train):
        subsets = (kept for size in (2, 3) for kept in combinations("abc", size))
        super().__init__(world, [Idea("+".join(kept)) for kept in subsets])
        self.broken, self.stage = broken, stage

    def perform(self, job):
        if isinstance(job, self.stage) and job.arm.name in self.broken:
            return [], jobs.Failure("error", "AttributeError: no mask", "")
        return super().perform(job)


def swept(lake, options, **faults):
    executor = StackExecutor(StackWorld(0, parts=PLANTED, seed_luck=0), **faults)
    request = SweepRequest([planned_stack(executor.world, options)], options, "simulated")
    [document] = run_sweep(request, lake, executor, lambda news: None).documents
    return document, len(executor.trained)


@pytest.fixture
def lake(tmp_path):
    return rb.Lake(tmp_path / "lake")


def planned_runs(lake, options):
    executor = StackExecutor(StackWorld(0, parts=PLANTED))
    return dry_run([planned_stack(executor.world, options)], options, lake, executor.platform())["runs"]


@pytest.mark.parametrize("options", [QUICK, LEAN], ids=["default", "lean"])
def test_a_dry_run_counts_the_runs_and_a_second_sweep_trains_none(lake, options):
    planned = planned_runs(lake, options)
    document, trained = swept(lake, options)
    assert planned["least"] <= trained <= planned["most"]
    assert planned_runs(lake, options) == {"cached": trained, "least": 0, "most": 0}
    again, trained = swept(lake, options)
    assert not trained and again["bench_report"]["ablation"] == document["bench_report"]["ablation"]


def test_a_dry_run_counts_an_ablation_before_and_after_the_verdict_is_in_the_lake(lake):
    plain = Options(protocol="lean")
    assert planned_runs(lake, LEAN)["least"] >= planned_runs(lake, plain)["least"] + 3 * 4
    swept(lake, plain)
    planned = planned_runs(lake, LEAN)
    assert 3 * 4 <= planned["least"] <= swept(lake, LEAN)[1] <= planned["most"]


def test_an_arm_that_crashes_costs_only_its_own_part(lake):
    document, _ = swept(lake, LEAN, broken=["a+c"])
    ablation = document["bench_report"]["ablation"]
    assert document["system_judged"] and ablation["adds_up"] == "not known"
    assert [part["verdict"] for part in ablation["parts"]] == ["helps", "not judged", "harms"]
    assert "no mask" in ablation["summary"]


def test_an_arm_that_fails_its_check_is_named_before_anything_trains(lake):
    document, trained = swept(lake, LEAN, broken=["a+c"], stage=jobs.Check)
    assert "Without b, which --ablate leaves out" in document["summary"] and not trained


def test_a_budget_cuts_the_last_parts_short_and_a_larger_one_goes_on(lake):
    plain, spent = swept(lake, Options(protocol="lean", max_runs=1000))
    document, trained = swept(lake, LEAN.model_copy(update={"max_runs": spent + 25}))
    parts = document["bench_report"]["ablation"]["parts"]
    assert trained <= 25 and document["practical_verdict"] == plain["practical_verdict"]
    assert (parts[0]["verdict"], parts[-1]["reason"]) == ("helps", "the budget ran out")
    document, _ = swept(lake, LEAN.model_copy(update={"max_runs": 1000}))
    assert document["bench_report"]["ablation"]["parts"][-1]["verdict"] == "harms"


def test_a_diverged_run_loses_its_pair_and_leaves_the_sum_unknown():
    class Unstable(StackWorld):
        def scores(self, idea, split, config, seeds):
            scores = super().scores(idea, split, config, seeds)
            diverges = idea.name == "b+c" and split == "confirm"
            return scores._replace(metrics=[None, *scores.metrics[1:]]) if diverges else scores

    report = ablate(Unstable(0, parts=PLANTED), QUICK).report
    assert told(report)[0] == "helps" and report.parts[0].per_seed[0] is None
    assert report.interaction.delta_mean is None and "a run diverged" in report.summary


def test_a_replication_of_a_stack_that_is_tuned_otherwise_is_another_replication():
    from raybench.engine.replication import replication_id

    options = Options(ablate=True, replicate=True)
    entry = planned_stack(StackWorld(0, parts=PLANTED), options)
    plain = replace(entry, plan=replace(entry.plan, parts=()))
    assert replication_id(entry, options.design()) != replication_id(plain, options.design())


def test_a_timed_replication_is_another_replication():
    from raybench.engine.replication import replication_id

    design = (options := Options(replicate=True)).design()
    entry = planned_stack(StackWorld(0, parts=PLANTED), options)
    assert replication_id(entry, design) != replication_id(entry, replace(design, timed=True))


def test_every_arm_of_an_ablation_is_moved_to_the_head():
    from raybench.api import remote

    entry = planned_stack(StackWorld(0, parts=PLANTED), Options(ablate=True))

    def with_a_file(arm):
        return replace(
            arm, parts=tuple(replace(p, code=replace(p.code, files={"a": "0"})) for p in arm.parts)
        )

    parts = tuple(part._replace(rest=with_a_file(part.rest)) for part in entry.plan.parts)
    moved = remote._moved(replace(entry, plan=replace(entry.plan, parts=parts)))
    folders = [part.code.folder for arm in moved.plan.rests for part in arm.parts]
    assert folders and all(folder.startswith(str(remote.FILES.resolve())) for folder in folders)
