"""An idea cannot change how it is scored, and an evaluation cannot change its run."""

import pytest
from fairness.kit import CONFIG, in_lanes, loaded, result_of, scores, trained

from raybench import lanes

MEDDLERS = ["ReplacesTheMetric", "ChangesTheUnit", "PatchesTheClass", "ChangesAPart", "ChangesAGlobal"]


@pytest.mark.parametrize("idea", [*MEDDLERS, "ChangesATensor", "ChangesAGlobalTensor"])
def test_what_a_hook_does_to_the_track_changes_no_score(idea):
    assert result_of(idea).curves == result_of().curves
    assert scores(result_of(idea)) == scores(result_of())


@pytest.mark.parametrize("idea", ["ReplacesTheMetric", "ChangesATensor", "ChangesAPart"])
def test_nor_in_lanes(idea):
    with loaded(idea) as factory:
        result = in_lanes(factory)
    assert scores(result) == pytest.approx(scores(result_of()), rel=1e-4)


def test_a_change_to_a_tensor_of_the_track_takes_the_reference_loop():
    with loaded("ChangesAGlobalTensor") as factory:
        assert "changes a tensor of the track" in lanes.qualify(factory, [CONFIG]).reason


@pytest.mark.parametrize("idea", ["BatchMean", "NextRow", "BatchStatistics", "RemembersEarlierBatches"])
def test_a_prediction_that_reads_other_rows_is_found(idea):
    with loaded(idea) as factory:
        assert trained(factory).reads_other_rows is True
        assert idea == "BatchStatistics" or in_lanes(factory).reads_other_rows is True


@pytest.mark.parametrize(
    ("idea", "source"),
    [("NewTrack", "Waves.data()"), ("TracksGenerator", "draw()"), ("TracksAttribute", "run.track.labels")],
)
def test_labelled_data_from_the_track_is_found(idea, source):
    with loaded(idea) as factory:
        assert source in trained(factory).data_sources
        assert idea == "NewTrack" or source in in_lanes(factory).data_sources


def test_a_track_may_use_its_own_data():
    assert result_of(track="SizedFromItsData").data_sources == []
    assert result_of("PretrainsATeacher", track="SizedFromItsData").data_sources == []


@pytest.mark.parametrize("idea", ["RefitsInPlace", "FinishesWithAStep", "RemembersEvaluations"])
def test_evaluating_along_the_way_changes_nothing_but_the_curve(idea):
    with loaded(idea) as factory:
        confirmed, tuned, replayed = trained(factory), trained(factory, curve=False), in_lanes(factory)
    assert len(confirmed.curves.pop("val_metric")[0]) > len(tuned.curves.pop("val_metric")[0])
    assert confirmed == tuned
    assert scores(replayed) == pytest.approx(scores(tuned), rel=1e-4)
    assert (replayed.steps, replayed.examples) == (tuned.steps, tuned.examples)


def test_a_refit_in_place_equals_one_on_a_copy():
    in_place, on_a_copy = (result_of(f"Refits{how}") for how in ("InPlace", "ACopy"))
    assert in_place == on_a_copy


def test_a_datasets_own_generator_is_not_advanced_by_an_evaluation():
    with loaded(track="NumpyJitter") as factory:
        assert scores(trained(factory)) == scores(trained(factory, curve=False))
