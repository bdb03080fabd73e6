"""One real sweep of unfair ideas and honest ones, from their files to their findings."""

import pytest
from fairness.kit import PLUGINS

import raybench as rb
from raybench.engine.session import SweepRequest, run_sweep
from raybench.execution.local import LocalExecutor
from raybench.inputs.catalog import Catalog
from raybench.inputs.comparisons import plan_comparisons
from raybench.inputs.options import Options

UNFAIR = {
    "next_row": ("reads_other_rows", "blocking"),
    "tracks_generator": ("extra_data", "blocking"),
    "inner_optimizer": ("unequal_budget", "blocking"),
    "keeps_the_whole_set": ("unequal_budget", "blocking"),
    "unregistered_ensemble": ("unequal_model", "warning"),
    "forgets_the_schedule": ("hides_schedule", "warning"),
}
REFUSED = "scheduler_beside_the_schedule"


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    words = [*(f"{PLUGINS}/unfair.py:{name}" for name in (*UNFAIR, REFUSED)), f"{PLUGINS}/honest.py"]
    options = Options(track=[f"{PLUGINS}/waves.py:Falling"], seeds=2, tune_seeds=1, engine="reference")
    with LocalExecutor() as executor:
        request = SweepRequest(plan_comparisons(words, options, Catalog(executor)), options, "")
        done = run_sweep(request, rb.Lake(tmp_path_factory.mktemp("lake")), executor, lambda news: None)
    return {document["idea"]: document for document in done.documents}


def findings(document):
    return {(finding["code"], finding["severity"]) for finding in document["findings"]}


@pytest.mark.parametrize("idea", UNFAIR)
def test_an_unfair_idea_gets_its_finding(documents, idea):
    assert UNFAIR[idea] in findings(documents[idea])


def test_an_ensemble_shows_in_the_cost(documents):
    ratio = documents["unregistered_ensemble"]["bench_report"]["cost_ratio"]
    assert [ratio[key] for key in ("steps", "flops", "parameters", "trainable_parameters")] == [1, 2, 2, 2]


def test_a_scheduler_beside_the_tracks_schedule_is_refused(documents):
    assert "both would act" in documents[REFUSED]["failure"]["message"]


def test_no_honest_idea_is_blocked(documents):
    honest = {name: document for name, document in documents.items() if name not in (*UNFAIR, REFUSED)}
    assert len(honest) == 12
    for name, document in honest.items():
        assert document["system_judged"], document["failure"]
        assert document["bench_report"]["idea"]["reads_other_rows"] is False, name
        assert [found for found in findings(document) if found[1] == "blocking"] == [], name
        assert ("hides_schedule", "warning") not in findings(document), name
