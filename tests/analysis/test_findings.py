"""Each finding of a sweep, beside the nearest case that must not raise it. test_audit.py has the others."""

import json
import math

import pytest
from analysis.simulated import Idea, noise, plain_baseline, severities, sweep

import raybench as rb
from raybench import InputError
from raybench.analysis.findings import CODES, known_codes
from raybench.analysis.verdicts import SweepContext, not_judged
from raybench.plugins.description import PredictionDescription
from raybench.protocol.design import Design, Margin

SMALL = PredictionDescription("is small", "bound", high=100.0)
STRENGTH = {"strength": [1, 2]}
FILES = {"teacher.pt": "0a"}
V1 = Design(protocol="v1")
REPLICATE = Design(replicate=True)


def case(idea=None, **options):
    return idea or Idea(), options


def falling(config):
    return 1 / config["strength"]


def rescaled(config):
    """Makes a rate act as 0.6 of itself, which the size of the steps does not show."""
    return math.log(0.6 * config["lr"] / 0.01) ** 2 - math.log(config["lr"] / 0.01) ** 2


def too_fast(config):
    return "ValueError: too fast" if config["lr"] == 0.03 else None


CASES = {
    "baseline_at_grid_edge": (
        case(rates=(1e-6, 3e-6, 1e-5)),
        case(rates=(3e-4, 1e-3, 3e-3)),  # extended until its best is inside
    ),
    "idea_at_grid_edge": (
        case(Idea(space={"strength": [1, 10, 100]}, penalty=falling)),
        case(Idea(space={"strength": [0, 1, 10]}, penalty=lambda config: config["strength"])),
    ),
    "tuned_on_final_seeds": (case(design=V1), case()),
    "signature_repeats_metric": (
        case(Idea(probes={SMALL: lambda role, seed, run: run["val_metric"]})),
        case(Idea(probes={SMALL: lambda role, seed, run: seed / 7})),
    ),
    "underpowered": (
        case(Idea(gain=0.01)),
        case(Idea(gain=0.01), design=Design(seeds=8, margin=Margin(1, relative=False))),
    ),
    "unequal_budget": (case(Idea(facts={"steps": 101})), case(Idea(facts={"steps": 50, "seconds": 9.0}))),
    "unequal_model": (
        case(Idea(facts={"model_shape": "10x5"})),
        case(Idea(facts={"model": "WithDropout"}, hooks=("model",))),
    ),
    "reads_other_rows": (
        case(Idea(facts={"reads_other_rows": True})),
        case(baseline=plain_baseline(facts={"reads_other_rows": True})),
    ),
    "extra_data": (
        case(Idea(facts={"data_sources": ["draw()"]})),
        case(
            Idea(facts={"data_sources": ["draw()"]}),
            baseline=plain_baseline(facts={"data_sources": ["draw()"]}),
        ),
    ),
    "own_training_loop": (case(Idea(hooks=("fit",))), case(Idea(hooks=("step",)))),
    "reads_validation": (
        case(Idea(facts={"read_validation": True})),
        case(baseline=plain_baseline(facts={"read_validation": True})),
    ),
    "weak_baseline": (
        case(yardsticks=(30, 5), lower_is_better=False),
        case(yardsticks=(30, 12), lower_is_better=False),
    ),
    "dead_knob": (case(Idea(space=STRENGTH)), case(Idea(space=STRENGTH, penalty=falling))),
    "idea_inactive": (case(Idea(gain=0, scatter=0)), case(Idea(gain=0, scatter=1e-9))),
    "step_size_only": (
        case(Idea(gain=0, scatter=0.01, step_scale=0.6), rates=(0.002, 0.016, 0.13)),
        case(Idea(gain=1, scatter=0.01, step_scale=0.6), rates=(0.002, 0.016, 0.13)),
    ),
    "tuning_luck": (
        case(Idea(gain=0, scatter=0.01, penalty=rescaled), rates=(0.002, 0.016, 0.13)),
        case(Idea(gain=1, scatter=0.01, penalty=rescaled), rates=(0.002, 0.016, 0.13)),
    ),
    "same_test_set": (
        case(Idea(gain=5), sampling="fixed", design=REPLICATE, replication=1),
        case(Idea(gain=5), sampling="resplit", design=REPLICATE, replication=1),
    ),
    "outside_data": (case(Idea(files=FILES), sampling="resplit"), case(Idea(files=FILES))),
    "not_specific": (
        case(Idea(probes={SMALL: lambda role, seed, run: 1.0})),
        case(Idea(probes={SMALL: lambda role, seed, run: 1.0 if role == "idea" else 500.0})),
    ),
    "configs_lost": (case(baseline=plain_baseline(raises=too_fast)), case(Idea(raises=too_fast))),
    "diverged": (case(baseline=plain_baseline(diverges=(3,))), case(Idea(diverges=(1_000_000,)))),
}
ELSEWHERE = {"arms_mixed", "figure_mismatch", "verdict_mismatch", "self_check_failed", "retested"}
ELSEWHERE |= {
    "prediction_withdrawn",
    "signature_cannot_fail",
    "signature_reads_own_log",
}  # see test_signature
ELSEWHERE |= {"patches_torch", "hides_schedule"}  # These need real workers: see tests/execution and fairness.
ELSEWHERE |= {"configs_only", "unequal_noise", "outlying_run"}  # See tests/engine/test_lean.py.
ELSEWHERE |= {"budget_spent", "tuning_reduced"}  # See tests/engine/test_budget.py.
ELSEWHERE |= {"changes_protected", "seeds_not_set"}  # See tests/scripts.


def test_every_code_has_a_case_and_a_line_in_the_manual(request):
    assert CASES.keys() | ELSEWHERE == CODES.keys()
    manual = (request.config.rootpath / "docs" / "findings.md").read_text(encoding="utf-8")
    assert [code for code in CODES if f"`{code}`" not in manual] == []


@pytest.mark.parametrize("code", CASES)
@pytest.mark.parametrize("raised", [True, False])
def test_a_finding_is_raised_only_when_it_should_be(lake, code, raised):
    idea, options = CASES[code][0 if raised else 1]
    [document] = sweep(lake, idea, **options)
    assert severities(document).get(code) == (CODES[code] if raised else None)


@pytest.mark.parametrize(
    ("facts", "severity"),
    [
        ({"examples": 6400}, "blocking"),
        ({"examples": 6400, "trained_examples": 3200}, "warning"),
        ({"backward_passes": 200}, "warning"),
    ],
)
def test_only_steps_and_examples_block(lake, facts, severity):
    [document] = sweep(lake, Idea(facts=facts))
    assert severities(document) == {"unequal_budget": severity}
    assert document["system_verdict"] == "worked"
    assert document["worked"] == (severity == "warning")
    assert ("Blocked by unequal_budget" in document["verdict"]) == (severity == "blocking")


def test_more_configs_are_an_unequal_budget_under_protocol_v1_alone(lake):
    idea = Idea(space=STRENGTH, penalty=falling)
    assert severities(sweep(lake, idea, design=V1)[0])["unequal_budget"] == "warning"
    assert "unequal_budget" not in severities(sweep(lake, idea)[0])


def test_allow_lowers_only_the_code_it_names(lake):
    idea = Idea(facts={"steps": 200, "read_validation": True})
    [one] = sweep(lake, idea, allow=["unequal_budget"])
    [both] = sweep(lake, idea, allow=["unequal_budget", "reads_validation"])
    assert severities(one) == {"reads_validation": "blocking", "unequal_budget": "warning"}
    assert (one["worked"], both["worked"]) == (False, True)
    with pytest.raises(InputError, match="Did you mean unequal_budget"):
        known_codes(["unequal_buget"])


def test_an_inactive_idea_is_seen_even_when_the_baseline_finds_a_better_rate(lake):
    idea = Idea(gain=0, scatter=0, space={"unused": ["a", "b", "c", "d"]})
    [document] = sweep(lake, idea, rates=(0.002, 0.016, 0.13))
    assert document["bench_report"]["comparison"]["delta_mean"] != 0
    assert {"idea_inactive", "dead_knob"} <= severities(document).keys()
    assert document["practical_verdict"] != "helps"


def test_no_worse_is_blocked_for_an_idea_that_does_nothing(lake):
    design = Design(seeds=8, claim="no-worse", margin=Margin(0.05, relative=True))
    inactive, active = sweep(
        lake, Idea(gain=0, scatter=0), Idea("active", gain=0, scatter=0.01), design=design
    )
    assert [document["practical_verdict"] for document in (inactive, active)] == ["no worse"] * 2
    assert severities(inactive)["idea_inactive"] == "blocking"
    assert "blocking" not in severities(active).values()


def test_a_win_is_blocked_for_an_idea_that_tunes_exactly_as_the_baseline_does(lake):
    class LuckyOnTest(Idea):
        def run(self, config, seed, sign):
            row = super().run(config, seed, sign)
            return {**row, "test_metric": row["test_metric"] - 1 + 0.01 * noise("luck", seed)}

    [document] = sweep(lake, LuckyOnTest(gain=0, scatter=0))
    assert (document["practical_verdict"], document["worked"]) == ("helps", False)
    assert severities(document)["idea_inactive"] == "blocking"


def test_an_idea_that_is_inactive_at_one_value_of_its_knob_is_not_flagged(lake):
    idea = Idea(gain=0, scatter=0, space={"strength": [0, 1]}, penalty=lambda config: -config["strength"])
    assert severities(sweep(lake, idea, design=V1)[0]).keys() == {"tuned_on_final_seeds", "unequal_budget"}


@pytest.mark.parametrize("failed", [True, False])
def test_self_check_failed(failed):
    context = SweepContext("s", Design(), "raybench sweep idea")
    document = not_judged(
        "toy",
        Idea().arm(),
        context,
        stage="check",
        kind="self_check_failed" if failed else "error",
        message="off by 2",
    ).as_json()
    assert severities(document) == ({"self_check_failed": "blocking"} if failed else {})
    assert "off by 2" in document["summary"]


def test_retested_marks_a_win_on_used_seeds_until_it_is_replicated(lake):
    def retested(*ideas, **options):
        return ["retested" in severities(document) for document in sweep(lake, *ideas, **options)]

    first, edited = Idea("first"), Idea("edited")
    assert retested(first, Idea("beside")) == [False, False]
    assert retested(edited, Idea("useless", gain=0)) == [True, False]
    # The same command again is the same test.
    assert retested(first) == [False]
    assert retested(edited) == [True]
    assert retested(first, design=Design(seeds=12)) == [True]
    assert retested(edited, design=Design(replicate=True), replication=1) == [False]
    assert retested(edited) == [False]


def test_a_replication_on_a_fixed_test_set_does_not_count_in_a_sweep_or_an_audit(lake, tmp_path):
    [document] = sweep(lake, Idea(gain=5), sampling="fixed", design=REPLICATE, replication=1)
    comparison = document["bench_report"]["comparison"]
    assert (document["practical_verdict"], comparison["replicated"]) == ("helps", False)
    for stated in (False, True):
        comparison["replicated"] = stated
        (tmp_path / "report.json").write_text(json.dumps(document))
        [audited] = rb.audit(tmp_path / "report.json")
        assert ("figure_mismatch" in severities(audited)) == stated


def test_a_test_set_whose_blocks_have_no_score_is_named_as_the_reason(lake):
    [document] = sweep(lake, Idea(facts={"test_blocks": [None] * 20}), sampling="fixed")
    assert document["practical_verdict"] == "inconclusive"
    assert "too few blocks of the test set" in document["summary"]
    assert "underpowered" not in severities(document)


def test_dodging_the_correction_by_running_alone_is_retested(lake):
    assert sweep(lake, *(Idea(f"idea{i}") for i in range(7)))[0]["practical_verdict"] == "inconclusive"
    [alone] = sweep(lake, Idea("idea0"))
    assert (alone["practical_verdict"], severities(alone)) == ("helps", {"retested": "warning"})
