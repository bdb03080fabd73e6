import copy
import json
import operator
from functools import reduce

import numpy as np
import pytest
from analysis.simulated import Idea, severities, sweep
from external.v1_studies import STUDIES, saved, v1_report
from schemas import conforming

import raybench as rb
from raybench.analysis.document import Document, verdict_row
from raybench.analysis.verdicts import SweepContext, not_judged
from raybench.plugins.description import PredictionDescription
from raybench.protocol.design import Design, Margin

EXPECTED = {
    "growth": (
        2,
        (-21.48, -13.19),
        "baseline_at_grid_edge tuned_on_final_seeds signature_repeats_metric verdict_mismatch",
    ),
    "whitening": (2, (0.1145, 3.149), "idea_at_grid_edge tuned_on_final_seeds verdict_mismatch underpowered"),
    "damping": (10, (0.0033, 0.6008), "baseline_at_grid_edge tuned_on_final_seeds underpowered"),
    "lyapunov": (118, (-1.47e-4, 4.83e-5), "baseline_at_grid_edge tuned_on_final_seeds underpowered"),
    "schur": (10, (0.0176, 0.6774), "baseline_at_grid_edge arms_mixed underpowered"),
}
SMALL = PredictionDescription("is small", "bound", high=1.0)


@pytest.fixture
def audit(tmp_path):
    def one(report, **options):
        [document] = rb.audit(saved(report, tmp_path / "report.txt"), **options)
        return document

    return one


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def with_value(report, path, value):
    changed = copy.deepcopy(report)
    reduce(operator.getitem, path[:-1], changed)[path[-1]] = value
    return changed


def with_seeds(report, count):
    for path in (("baseline", "full"), ("idea",)):
        report = with_value(report, ("bench_report", *path, "per_seed"), [1.0] * count)
    return report


def nudged(value):
    if isinstance(value, bool):
        return not value
    return (
        "idea better, a little"
        if isinstance(value, str)
        else value + 1
        if isinstance(value, int)
        else value * 0.98
    )


@pytest.mark.parametrize("name", STUDIES)
def test_the_five_studies_give_their_figures_and_findings(audit, name):
    patterns, interval, codes = EXPECTED[name]
    report, document = v1_report(name), audit(v1_report(name))
    assert severities(document).keys() == set(codes.split())
    assert document["practical_verdict"] == report["practical_verdict"]
    comparison = document["bench_report"]["comparison"]
    assert comparison["p_exact"] == patterns / 256
    assert comparison["ci95"] == pytest.approx(interval, rel=0.006)
    assert (document["worked"], document["confidence"]) == (False, 9)


@pytest.mark.parametrize("name", STUDIES)
def test_figures_come_from_the_per_seed_values_alone(audit, name):
    study, report = STUDIES[name], v1_report(name)
    bare = {"baseline": {"per_seed": study.baseline}, "idea": {"per_seed": study.idea}, "comparison": {}}
    found = audit({**bare, "metric_direction": "lower is better"})["bench_report"]
    stated = dict(leaves({key: report["bench_report"][key] for key in ("idea", "comparison")}))
    stated |= leaves(report["bench_report"]["baseline"]["full"], ("baseline", "full"))
    assert {path: reduce(operator.getitem, path, found) for path in stated} == pytest.approx(stated)


@pytest.mark.parametrize("name", ["growth", "whitening"])
def test_changing_any_one_figure_is_a_mismatch(audit, name):
    report = v1_report(name)
    parts = ("full", "idea", "comparison", "n_seeds", "permutation_p_value", "observed_per_seed", "result")
    figures = [(p, v) for p, v in leaves(report) if set(p) & set(parts) and p != ("metrics", "idea")]
    figures = [(p, v) for p, v in figures if "result" not in p or 2 in p[:4]]  # the others keep no scores
    assert len(figures) > 45
    for path, value in figures:
        assert (
            severities(audit(with_value(report, path, nudged(value)))).get("figure_mismatch") == "blocking"
        ), path


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        (("verdict",), "9.90933", "9.80933"),
        (("verdict",), "9.64233", "9.94233"),
        (("verdict",), "+0.26700", "-0.26700"),
        (("verdict",), "0.04035", "0.01035"),
        (("metrics", "baseline"), "mean=9.6", "mean=9.7"),
        (("metrics", "baseline"), "std=1.0", "std=0.1"),
        (("metrics", "idea"), "± 1.2", "± 0.2"),
        (("metrics", "idea"), "=1/8", "=2/8"),
        (("metrics", "idea"), "8.699", "8.599"),
    ],
)
def test_a_figure_changed_in_a_sentence_is_a_mismatch(audit, path, old, new):
    report = v1_report("damping")
    text = reduce(operator.getitem, path, report)
    assert old in text
    [mismatch] = audit(with_value(report, path, text.replace(old, new)))["mismatches"]
    assert path[-1] in mismatch["figure"]


def test_a_rounded_figure_is_no_mismatch_and_a_wrong_one_is_replaced(audit):
    report, path = v1_report("damping"), ("bench_report", "idea", "mean")
    assert audit(with_value(report, path, 9.91))["mismatches"] == []
    wrong = audit(with_value(report, path, 10.0))
    assert wrong["mismatches"] == [
        {"figure": "idea.mean", "stated": 10.0, "recomputed": STUDIES["damping"].means[1]}
    ]
    assert wrong["bench_report"]["idea"]["mean"] == STUDIES["damping"].means[1]


@pytest.mark.parametrize(
    ("key", "value"),
    [("worked", True), ("practical_verdict", "helps"), ("system_verdict", "worked"), ("mechanism_ok", 1)],
)
def test_a_flattering_verdict_field_is_named_and_not_kept(audit, key, value):
    document = audit({**v1_report("damping"), key: value})
    assert "verdict_mismatch" in severities(document)
    assert document[key] == v1_report("damping")[key]


def test_a_baseline_mean_taken_from_the_idea_is_arms_mixed(audit):
    report = with_value(
        v1_report("damping"), ("bench_report", "baseline", "full", "mean"), STUDIES["damping"].means[1]
    )
    assert {"arms_mixed", "figure_mismatch"} <= severities(audit(report)).keys()
    assert severities(audit(report, allow=["arms_mixed"]))["arms_mixed"] == "warning"


@pytest.mark.parametrize("test_size", [200, 359, 10_000])
def test_accuracies_that_agree_by_chance_are_not_arms_mixed(audit, test_size):
    baseline, idea = (
        (np.float32(test_size - np.array(errors)) / np.float32(test_size)).tolist()
        for errors in ([9, 7, 8, 12, 6, 9, 11, 10], [7, 9, 6, 8, 12, 5, 9, 11])
    )
    sweep = [{"cfg": {"lr": 0.1}, "mean": np.mean(idea[:4])}]
    arms = {"baseline": {"sweep": sweep, "full": {"per_seed": baseline}}, "idea": {"per_seed": idea}}
    assert "arms_mixed" not in severities(
        audit({"bench_report": {**arms, "metric_direction": "Higher is better"}})
    )


def test_keys_are_found_where_they_have_moved(audit):
    report = v1_report("whitening")
    moved = copy.deepcopy(report)
    bench = moved["bench_report"]
    bench["baseline"].update(bench["baseline"].pop("full"))
    bench["idea"] = {"full": bench["idea"], "sweep": bench["mechanism_signature"].pop("idea_sweep")}
    moved.update({key: bench.pop(key) for key in ("comparison", "mechanism_signature", "track")})
    assert audit({"answer": moved})["findings"] == audit(report)["findings"]
    moved["comparison"]["idea_wins"] = 5
    assert "figure_mismatch" in severities(audit(moved))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1251"])
def test_a_report_reads_the_same_in_any_encoding(audit, tmp_path, encoding):
    expected = audit(v1_report("growth"))
    assert rb.audit(saved(v1_report("growth"), tmp_path / "report.txt", encoding)) == [expected]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("seed,baseline,idea\n0,1,2\n", "holds no report"),
        (json.dumps(v1_report("schur"), indent=1)[:-200], "not valid JSON"),
        ('{"a":' * 100_000, "nested too deeply|holds no report"),
        (
            json.dumps(with_value(v1_report("schur"), ("bench_report", "idea", "per_seed"), [1.0])),
            "8 per_seed scores and the idea 1",
        ),
        (
            json.dumps(with_value(v1_report("schur"), ("bench_report", "idea", "per_seed", 2), "oops")),
            r"idea.per_seed\[2\] is 'oops'",
        ),
        (
            json.dumps(with_value(v1_report("schur"), ("bench_report", "metric_direction"), "")),
            "metric_direction",
        ),
        (json.dumps(with_seeds(v1_report("schur"), 1_001)), "1,001 seeds, and the limit is 1,000"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_audited_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "bad.txt").write_text(text)
    with pytest.raises(rb.InputError, match=cause):
        rb.audit(tmp_path / "bad.txt")


@pytest.mark.parametrize(
    "options",
    [
        {"design": Design()},
        {"design": Design(protocol="v1")},
        {"design": Design(seeds=40, margin=Margin(0.3, relative=False))},
        {"design": Design(claim="no-worse", margin=Margin(0.02, relative=True)), "lower_is_better": False},
        {"design": Design(replicate=True), "replication": 3},
        {"sampling": "fixed", "allow": ["unequal_budget"]},
    ],
    ids=["default", "v1", "margin", "no-worse", "replicate", "fixed"],
)
def test_raybenchs_own_reports_audit_to_themselves(lake, tmp_path, options):
    ideas = [Idea(f"idea{i}", gain, scatter=1.0) for i, gain in enumerate([-2, 0, 0.5])]
    ideas += [Idea("fragile", 3, diverges=(0,)), Idea("broken", diverges=range(64)), Idea("same", 0, 0)]
    ideas += [Idea("greedy", 3, facts={"steps": 200}, probes={SMALL: lambda role, seed, run: 0.5})]
    context = SweepContext("s", Design(), "raybench sweep")
    documents = sweep(lake, *ideas, **options)
    documents.append(
        not_judged("toy", "x", context, stage="check", kind="self_check_failed", message="no").as_json()
    )
    (tmp_path / "own.json").write_text(json.dumps(documents))
    for document, audited in zip(documents, rb.audit(tmp_path / "own.json"), strict=True):
        assert audited.pop("mismatches") == []
        del audited["source"]
        assert dict(leaves(audited)) == pytest.approx(dict(leaves(document)))


def test_a_level_that_would_take_hours_to_recompute_is_refused(audit, lake):
    [document] = sweep(lake, Idea(gain=0.02), design=Design(seeds=40))
    with pytest.raises(rb.InputError, match="too small to recompute"):
        audit(with_value(document, ("bench_report", "comparison", "alpha_adjusted"), 1e-10))


def test_an_edited_report_of_raybenchs_own_is_caught(audit, lake):
    [document] = sweep(lake, Idea(gain=0.02, probes={SMALL: lambda role, seed, run: 2.0}))
    assert document["practical_verdict"] == "inconclusive"
    comparison, signature = ("bench_report", "comparison"), ("bench_report", "mechanism_signature")
    for path, value in {
        ("practical_verdict",): "helps",
        (*comparison, "p_adjusted"): 0.01,
        (*comparison, "ci95", 1): -0.001,
        (*comparison, "ci_adjusted", 1): -0.001,
        (*comparison, "mde80"): 0.001,
        (*comparison, "replicated"): True,
        (*comparison, "looks", 0, "p_direct"): 0.01,
        (*signature, "status"): "confirmed",
        (*signature, "predictions", 0, "status"): "confirmed",
        ("bench_report", "idea", "sweep", 0, "mean"): 1.0,
        ("bench_report", "cost_ratio", "steps"): 0.5,
    }.items():
        audited = audit(with_value(document, path, value))
        assert "figure_mismatch" in severities(audited), path
        assert audited["practical_verdict"] == "inconclusive"
    shared = with_value(
        document, ("bench_report", "baseline", "run_ids", 0), document["bench_report"]["idea"]["run_ids"][0]
    )
    assert "arms_mixed" in severities(audit(shared))


@pytest.mark.parametrize("own", [True, False])
def test_no_value_of_the_wrong_kind_gives_a_traceback(audit, lake, own):
    [document] = (
        sweep(lake, Idea(probes={SMALL: lambda role, seed, run: 2.0})) if own else [v1_report("whitening")]
    )
    paths = {path[:length] for path, _ in leaves(document) for length in range(1, len(path) + 1)}
    paths = sorted((p for p in paths if not any(isinstance(key, int) and key > 0 for key in p)), key=str)
    values = [None, "x", -1, 0, 1e308, [], [None], {}, {"cfg": 1}]
    refused = 0
    for position, path in enumerate(paths):
        for value in (values * 2)[position % len(values) :][:2]:
            try:
                verdict_row(Document(**audit(with_value(document, path, value))))
            except rb.InputError:
                refused += 1
    assert 0 < refused < 2 * len(paths)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "README.md").write_text("Five studies.")
    for name in STUDIES:
        saved(v1_report(name), tmp_path / "old" / f"{name}.txt")
    return tmp_path / "old"


def test_the_audit_command(raybench, folder):
    text = raybench("audit", folder)
    assert text.exit_code == 0
    assert "schur on tabular: harms, blocked by arms_mixed" in text.stdout
    assert json.loads(raybench("audit", folder, "--json").stdout) == rb.audit(folder)
    missing = raybench("audit", folder / "none.txt", "--json")
    assert missing.exit_code == json.loads(missing.stdout)["error"]["exit_code"] == 2


def test_importing_twice_is_the_same_as_once(raybench, lake, folder):
    sweep(lake, Idea())
    assert "Added 5 of 5" in raybench("import", folder, "--lake", lake.location).stdout
    once = [lake.scan(table).collect() for table in ("verdicts", "runs", "sweeps")]
    again = saved(v1_report("schur"), folder / "renamed.txt", "utf-16")
    results = json.loads(raybench("import", folder, again, "--lake", lake.location, "--json").stdout)
    assert [result["added"] for result in results] == [False] * 7
    assert all(
        map(
            operator.call,
            [frame.equals for frame in once],
            (lake.scan(t).collect() for t in ("verdicts", "runs", "sweeps")),
        )
    )

    assert dict(once[0].select("idea", "imported").rows()) == {"idea": False, **dict.fromkeys(STUDIES, True)}
    conforming(list(map(json.loads, once[0]["document"])))
    assert once[1].filter(engine="imported").height == 5 * 16
    recomputed = dict(rb.paired_statistics(lake.verdicts, lake.runs).select("idea", "p_value").rows())
    assert recomputed == {"idea": 2 / 256, **{name: expected[0] / 256 for name, expected in EXPECTED.items()}}


def test_one_unreadable_report_imports_none(lake, folder):
    (folder / "torn.txt").write_text('{"bench_report": {"track": ')
    with pytest.raises(rb.InputError, match=r"torn\.txt"):
        rb.import_reports(folder, lake=lake)
    assert lake.verdicts.collect().is_empty()


def test_an_imported_sweep_never_stands_in_for_training(lake, tmp_path):
    [document] = sweep(lake, Idea(), sampling="fixed")
    (tmp_path / "own.json").write_text(json.dumps([document]))
    other = rb.Lake(tmp_path / "other")
    assert [rb.import_reports(tmp_path / "own.json", lake=to)[0]["added"] for to in (lake, other)] == [
        False,
        True,
    ]
    assert not set(other.runs.collect()["run_id"]) & set(lake.runs.collect()["run_id"])
    [p_value] = rb.paired_statistics(other.verdicts, other.runs)["p_value"]
    assert p_value == pytest.approx(document["bench_report"]["comparison"]["p_value"])
