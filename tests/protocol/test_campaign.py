import math
import random

import pytest
from scipy.stats import binom
from statsmodels.stats.multitest import multipletests

from benchmarks.calibration import STUDIES, run_loop, run_study
from benchmarks.simulation import PLAN, RATES, Idea, World, decide
from raybench.plugins.space import Grid
from raybench.protocol.campaign import Campaign
from raybench.protocol.design import Design, Margin
from raybench.protocol.needs import Scores
from raybench.protocol.plan import Plan

ONE_CONFIG = Plan({"lr": Grid([0.01])}, {"lr": Grid([0.01])})


def outcomes_of(*differences, **design):
    """Each idea's score is the baseline's plus a repeating pattern. None is a diverged run."""
    campaign = Campaign(Design(**design), len(differences))
    for index in range(len(differences)):
        campaign.begin(index, ONE_CONFIG)
    for index, needs in campaign.requests():
        answers = []
        for need in needs:
            pattern = differences[index] if need.role == "idea" else [0.0]
            changes = [pattern[n % len(pattern)] for n in range(len(need.seeds))]
            answers.append(Scores([None if d is None else 10 + d for d in changes], [1.0] * len(changes)))
        campaign.answer(index, answers)
    return campaign.outcomes()


def summary(outcome):
    return outcome.verdict, outcome.stop, len(outcome.shown.seeds)


WIN, HARM, NOISE = [-1.0, -1.1, -0.9], [1.0, 1.1, 0.9], [0.3, -0.3, 0.2, -0.2]


def test_a_clear_result_stops_at_the_first_look():
    [win], [harm] = outcomes_of(WIN), outcomes_of(HARM)
    assert (summary(win), summary(harm)) == (("helps", "rejected", 8), ("harms", "rejected", 8))
    assert win.p_adjusted == pytest.approx(2 / 256 / 0.2)


def test_company_makes_the_same_win_need_more_seeds():
    win, noise = outcomes_of(WIN, NOISE)
    assert (summary(win), summary(noise)) == (("helps", "rejected", 16), ("inconclusive", "futile", 16))
    assert win.p_adjusted == pytest.approx(2 * 2 / 2**16 / 0.2)
    assert win.alpha_adjusted == pytest.approx(0.2 * 0.05)


def test_identical_arms_have_no_effect():
    [outcome] = outcomes_of([0.0])
    assert (*summary(outcome), outcome.p_adjusted) == ("no effect", "no effect", 8, 1)


def test_a_margin_turns_noise_into_no_effect_and_a_real_change_not():
    margin = Margin(0.05, relative=True)
    assert [outcome.verdict for outcome in outcomes_of(NOISE, WIN, margin=margin)] == ["no effect", "helps"]


def test_a_comparison_near_zero_goes_on_when_only_more_seeds_can_show_no_effect():
    [outcome] = outcomes_of(NOISE, margin=Margin(0.1, relative=False))
    assert summary(outcome) == ("no effect", "no effect", 64)


def test_wins_only_drops_an_unfavourable_idea_at_once():
    [outcome] = outcomes_of([0.5, -0.3], wins_only=True)
    assert summary(outcome) == ("inconclusive", "unfavourable", 8)


@pytest.mark.parametrize(
    ("pattern", "verdict"),
    [([0.0], "no worse"), (NOISE, "no worse"), (WIN, "no worse"), (HARM, "inconclusive")],
)
def test_no_worse_tests_only_the_harmful_side(pattern, verdict):
    [outcome] = outcomes_of(pattern, claim="no-worse", margin=Margin(0.5, relative=False))
    assert outcome.verdict == verdict


@pytest.mark.parametrize("design", [{}, {"claim": "no-worse", "margin": Margin(0.5, relative=False)}])
def test_an_idea_that_diverges_more_often_cannot_win(design):
    [outcome] = outcomes_of([None] + [-1.0] * 63, **design)
    assert outcome.p_adjusted < 0.05
    assert outcome.verdict == "inconclusive"


@pytest.mark.parametrize("later", [None, 5.0])
def test_an_early_look_is_no_win_once_later_seeds_have_contradicted_it(later):
    solid, fragile = outcomes_of(WIN, [-1.0] * 8 + [later] * 8)
    assert fragile.p_adjusted < 0.05
    assert (solid.verdict, fragile.verdict, len(fragile.shown.seeds)) == ("helps", "inconclusive", 16)


@pytest.mark.parametrize("factor", [0.5, 0.6, 1.02, 1.7])
@pytest.mark.parametrize("optimum", [0.007, 0.01, 0.013, 0.02])
def test_a_rescaled_rate_gets_no_claim_where_training_has_no_noise(factor, optimum):
    campaign = Campaign(Design(), 1)
    campaign.begin(0, Plan(PLAN.baseline, PLAN.baseline))
    for index, needs in campaign.requests():
        answers = []
        for role, _, config, seeds in needs:
            rate = config["lr"] * (factor if role == "idea" else 1)
            scores = [(1 + seed % 5) * (1 + math.log(rate / optimum) ** 2) for seed in seeds]
            answers.append(Scores(scores, [rate / (1 + 30 * rate)] * len(seeds)))
        campaign.answer(index, answers)
    [outcome] = campaign.outcomes()
    assert outcome.looks[0].p_direct < 0.01
    assert (outcome.verdict, outcome.step_size_only) == ("inconclusive", True)


def with_a_penalty(penalty, optimum, *, gain=0.0, may_decay=True, powers=(0.05, -0.3, 0.1)):
    """An idea that adds `penalty` to the weight decay, where training has no noise."""
    grid = {"lr": RATES, "weight_decay": Grid([0.0, 0.001, 0.01, 0.1])}
    campaign = Campaign(Design(), 1)
    campaign.begin(0, Plan(grid, {"lr": RATES}, inherited=("weight_decay",), may_decay=may_decay))
    for index, needs in campaign.requests():
        answers = []
        for role, _, config, seeds in needs:
            decay = 1e-4 + config["weight_decay"] + penalty * (role == "idea")
            cost = 1 + math.log(decay / optimum) ** 2 + math.log(config["lr"] / 0.01) ** 2
            scores = [(1 + seed % 5) * (cost - gain * (role == "idea")) for seed in seeds]
            steps, weights = config["lr"] * decay ** powers[0], decay ** powers[1] * config["lr"] ** powers[2]
            answers.append(Scores(scores, [steps] * len(seeds), (), [weights] * len(seeds)))
        campaign.answer(index, answers)
    return campaign.outcomes()[0]


@pytest.mark.parametrize(
    ("penalty", "optimum"), [(0.002, 0.003), (0.0002, 0.0003), (0.004, 0.02), (0.005, 0.008)]
)
def test_a_penalty_that_is_only_more_weight_decay_gets_no_claim(penalty, optimum):
    assert not with_a_penalty(penalty, optimum, may_decay=False).step_size_only
    outcome = with_a_penalty(penalty, optimum)
    assert (outcome.verdict, outcome.step_size_only) == ("inconclusive", True)


@pytest.mark.parametrize("penalty", [3e-5, 2e-4, 1e-3])
@pytest.mark.parametrize(
    "powers", [(0.05, -0.3, 0.1), (-0.1, -0.1, 0.5), (0.0, -0.05, 0.1), (0.1, -0.1, 0.3)]
)
def test_nor_does_a_small_one_or_one_whose_norms_are_flat_or_entangled(penalty, powers):
    assert with_a_penalty(penalty, 0.003, powers=powers).verdict == "inconclusive"


def test_a_penalty_that_does_more_than_weight_decay_still_wins():
    assert with_a_penalty(0.002, 0.003, gain=0.8).verdict == "helps"


def test_an_idea_that_always_diverges_harms():
    assert outcomes_of([None])[0].verdict == "harms"


def test_a_fixed_design_is_one_look_with_all_the_weight():
    [outcome] = outcomes_of(WIN, seeds=6)
    assert (*summary(outcome), outcome.p_adjusted) == ("helps", "rejected", 6, 2 / 64)


def test_protocol_v1_corrects_for_nothing():
    assert {outcome.verdict for outcome in outcomes_of(*[WIN] * 10, protocol="v1")} == {"helps"}
    assert {outcome.verdict for outcome in outcomes_of(*[WIN] * 10, seeds=8)} == {"inconclusive"}


MIXED = [Idea(f"idea{n}", gain) for n, gain in enumerate([0, 0, 0, 0.5, 0.8, 1.5, -1, 0, 0.6, 3])]


def test_adjusted_p_values_are_holms_over_every_comparison_including_the_futile():
    outcomes = decide(World(0), MIXED, Design())
    assert {"futile", "rejected"} <= {outcome.stop for outcome in outcomes}
    expected = multipletests([outcome.p_sequential for outcome in outcomes], method="holm")[1]
    assert [outcome.p_adjusted for outcome in outcomes] == pytest.approx(expected)


def test_an_unjudged_comparison_keeps_its_share_of_the_budget():
    campaign = Campaign(Design(seeds=8), 3)
    campaign.fail(0)
    campaign.begin(1, ONE_CONFIG)
    for index, needs in campaign.requests():
        campaign.answer(index, [Scores([float(need.role == "baseline")] * len(need.seeds)) for need in needs])
    assert not campaign.finished
    campaign.fail(2)
    assert [outcome and outcome.p_adjusted for outcome in campaign.outcomes()] == [None, 3 * 2 / 256, None]


@pytest.mark.parametrize("number", range(8))
def test_neither_outcomes_nor_runs_depend_on_the_order_of_answers(number):
    def run(order):
        world, campaign, waiting, asked = World(number), Campaign(Design(), len(MIXED)), [], set()
        for index in range(len(MIXED)):
            campaign.begin(index, PLAN)
        while waiting := [*waiting, *campaign.requests()]:
            index, needs = waiting.pop(order(len(waiting)))
            asked |= {(index, repr(need)) for need in needs}
            arms = {"baseline": None, "idea": MIXED[index]}
            splits = {"tune": "val", "confirm": "test"}
            campaign.answer(index, [world.scores(arms[r], splits[p], c, s) for r, p, c, s in needs])
        return campaign.outcomes(), asked

    assert run(lambda size: 0) == run(lambda size: size - 1) == run(random.Random(number).randrange)


def test_the_cross_check_overturns_a_win_that_is_only_a_better_rate():
    [outcome] = decide(World(0, curvature=3.0), [Idea("halved", rate_factor=0.2)], Design(seeds=32))
    assert outcome.shown.p_direct < 1e-4
    assert (outcome.verdict, outcome.step_size_only) == ("inconclusive", True)


def test_one_diverged_tuning_seed_neither_blinds_the_cross_check_nor_makes_a_win():
    campaign = Campaign(Design(), 1)
    campaign.begin(0, Plan(PLAN.baseline, PLAN.baseline))
    for index, needs in campaign.requests():
        answers = []
        for role, phase, config, seeds in needs:
            scores = [seed % 3 + abs(math.log(config["lr"] / 0.01)) for seed in seeds]
            if (role, phase, config["lr"]) == ("baseline", "tune", 0.01):
                scores[0] = None
            answers.append(Scores(scores, [None if score is None else config["lr"] for score in scores]))
        campaign.answer(index, answers)
    [outcome] = campaign.outcomes()
    assert outcome.baseline.best != outcome.idea.best
    assert (outcome.verdict, outcome.step_size_only) == ("inconclusive", True)


def test_a_replication_has_its_own_seeds_and_a_shrinking_share_of_the_budget():
    first, tenth = (decide(World(0), [Idea("real", 3)], Design(replicate=True), j)[0] for j in (1, 10))
    assert not set(first.shown.seeds) & {*tenth.shown.seeds, *range(10_000), *Design().tuning_seeds()}
    assert (first.p_adjusted, tenth.p_adjusted) == (2 * first.p_sequential, 110 * tenth.p_sequential)
    assert first.replicated and tenth.replicated


NULLS = [
    study for study in STUDIES if not study.name.startswith("power") and "only the ideas" not in study.name
]


@pytest.mark.parametrize("study", NULLS, ids=lambda study: study.name)
def test_false_claims_stay_within_five_percent(study):
    sweeps = {1: 100, 10: 30, 200: 3}[study.ideas]
    hits = run_study(study, sweeps, reported=int(study.ideas < 200)).hits
    assert hits <= binom.ppf(0.99, sweeps, 0.05)


def test_protocol_v1_fails_the_same_calibration():
    assert run_study(STUDIES[0], 5, v1=True, reported=0)[0] > binom.ppf(0.99, 5, 0.05)


def test_a_real_effect_is_found_on_few_seeds():
    hits, seeds, _ = run_study(next(study for study in STUDIES if study.name == "power: dz 0.8"), 200)
    assert hits >= 190
    assert seeds < 24


def test_a_loop_that_edits_its_best_idea_wins_often_and_does_not_replicate():
    wins, replicated = map(sum, zip(*(run_loop(number, 100) for number in range(4)), strict=True))
    assert wins > 20
    assert replicated == 0
