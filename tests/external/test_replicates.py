"""What `compare` takes for a replicate, in tables as people and experiment trackers write them."""

import itertools
import json
import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import raybench as rb


def noise(count, seed=0):
    return np.random.default_rng(seed).normal(0, 0.01, count)


def compare(table, **options):
    return rb.compare(
        pl.DataFrame(table) if isinstance(table, dict | list) else table, higher_is_better=True, **options
    )


def refusal(table, **options):
    with pytest.raises(rb.InputError) as caught:
        compare(table, **options)
    return str(caught.value)


def runs(**factors):
    """A shuffled long table with a run for each combination, in which `mixup` gains about 0.1."""
    cells = list(itertools.product(["baseline", "mixup"], *factors.values()))
    rows = [
        {
            "method": arm,
            **dict(zip(factors, cell, strict=True)),
            "score": 0.5 + 0.1 * (arm == "mixup") + error,
        }
        for (arm, *cell), error in zip(cells, noise(len(cells)), strict=True)
    ]
    return pl.DataFrame(rows).sample(fraction=1, shuffle=True, seed=0)


def wide(table):
    return table.pivot("method", values="score")


@pytest.mark.parametrize("shape", [wide, pl.DataFrame.clone])
@pytest.mark.parametrize("name", ["epoch", "Step", "_step", "trainer/global_step", "iterations", "tokens"])
@pytest.mark.parametrize("protocol", ["exact", "lean"])
def test_the_steps_of_one_run_are_refused(shape, name, protocol):
    said = refusal(shape(runs(**{name: range(0, 600, 50)})), protocol=protocol)
    assert "steps of a run" in said and f"--where {name}=550" in said


def test_a_curve_is_refused_with_one_seed_or_with_nothing_to_name_its_steps():
    assert "steps of a run" in refusal(runs(seed=[7], epoch=range(9)))
    curve = {"baseline": 1 - 0.8 ** np.arange(14), "idea": 1 - 0.79 ** np.arange(14) + noise(14) / 9}
    assert "follow the order of the rows" in refusal(curve)
    assert compare(curve, seed="row")["n_pairs"] == 14


def test_a_curve_is_refused_though_its_rows_have_ids():
    assert "steps of a run" in refusal(wide(runs(epoch=range(12))).with_row_index("id"))


def test_a_chart_of_wandb_is_refused_as_steps_before_a_baseline_is_asked_for():
    columns = {
        f"{run} - loss{end}": noise(9, len(run)) for run in ("a-1", "bb-2") for end in ("", "__MIN", "__MAX")
    }
    assert "steps of a run" in refusal({"Step": range(9), **columns})


def test_curves_on_several_seeds_are_judged_at_one_step():
    table = runs(seed=range(7), epoch=range(4))
    assert "--where epoch=3" in refusal(table)
    assert compare(table, where={"epoch": 3}) == compare(table.filter(epoch=3).drop("epoch"))
    assert "no row where epoch is '9'" in refusal(table, where={"epoch": 9})


def test_the_epoch_at_which_each_run_ended_is_harmless():
    table = runs(seed=range(8)).with_columns(epoch=pl.col("seed") + 30)
    assert compare(table)["n_pairs"] == 8
    stops = pl.Series([31, 48, 33, 40, 57, 29, 44, 36, 52, 30, 41, 39, 47, 35, 60, 38])
    assert compare(table.with_columns(epoch=stops).drop("seed"), value="score")["n_pairs"] == 8


@pytest.mark.parametrize("names", [("lr", "batch_size"), ("config/rate", "config/n"), ("rate", "size")])
@pytest.mark.parametrize("seed", [{}, {"seed": [42]}])
def test_a_grid_is_paired_on_its_configs(names, seed):
    table = runs(**seed, **dict(zip(names, [[0.1, 0.01, 0.001], [16, 32, 64]], strict=True)))
    table = table.with_columns(score=pl.col("score") + pl.col(names[1]))
    found = compare(table)
    assert (found["p_value"], found["replicate"]) == (2 / 2**9, "config")
    assert "9 of 9 configs" in found["summary"] and "not seeds" in found["notes"][0]
    assert "are configs" in refusal(table, protocol="lean")


@pytest.mark.parametrize("protocol", ["exact", "lean"])
def test_the_trials_of_a_random_search_are_refused(protocol):
    table = runs(number=range(9)).with_columns(params_lr=10 ** (100 * noise(18)), number=pl.int_range(18))
    assert "trials of a search" in refusal(table, protocol=protocol)


def test_a_grid_on_several_seeds_needs_one_config_or_the_mean():
    table = runs(seed=range(6), lr=[0.1, 0.3])
    assert "--where lr=0." in refusal(table) and "--seed seed --average" in refusal(table)
    assert compare(table, where={"lr": "1e-1"})["n_pairs"] == 6


@pytest.mark.parametrize("shape", [wide, pl.DataFrame.clone])
def test_repeats_within_data_sets_are_averaged_only_when_asked(shape):
    table = runs(dataset=list("abcdefg"), seed=range(3))
    renumbered = table.with_columns(seed=pl.struct("dataset", "seed").rank("dense"))
    for repeated in (table, renumbered):
        assert "--seed dataset --average" in refusal(shape(repeated))
    found = compare(shape(table), seed="dataset", average=True)
    means = wide(table).group_by("dataset").mean().sort("dataset")
    assert found["per_seed_diffs"] == pytest.approx((means["mixup"] - means["baseline"]).to_list())
    assert (found["p_value"], found["replicate"]) == (2 / 2**7, "data set")
    assert compare(shape(table), seed="seed", average=True)["n_pairs"] == 3
    assert compare(shape(table.filter(seed=0)).drop("seed"))["replicate"] == "data set"


def test_any_label_that_groups_the_rows_of_a_wide_table_may_be_a_data_set():
    table = wide(runs(language=["fi", "sw", "vi"], seed=range(4))).drop("seed")
    assert "--seed language --average" in refusal(table)
    assert compare(table, seed="row")["n_pairs"] == 12


def test_a_run_that_is_shorter_than_the_rest_is_named():
    table = runs(seed=range(8)).with_columns(epoch=pl.when(seed=2, method="mixup").then(4).otherwise(50))
    assert "stopped at epoch 4 of 50" in compare(table)["notes"][0]


def test_a_mean_over_fewer_or_diverged_runs_is_not_passed_off_as_whole():
    table = runs(dataset=list("abcdefg"), seed=range(3))
    one = (pl.col("method") == "mixup") & (pl.col("dataset") == "c") & (pl.col("seed") == 1)
    assert "no score for dataset c" in refusal(table.filter(~one), seed="dataset", average=True)
    diverged = table.with_columns(score=pl.when(one).then(math.nan).otherwise("score"))
    assert compare(diverged, seed="dataset", average=True)["failures"]["idea"] == 1
    assert "--seed" in refusal(table, average=True)


def test_null_tables_of_repeats_within_data_sets_keep_their_level():
    """The idea's gain differs by data set, and is 0 on average. Taken as 48 seeds, half would get a claim."""
    random, claims = np.random.default_rng(0), 0
    for _ in range(40):
        gains = np.repeat(random.normal(0, 1, 8), 6) + random.normal(0, 0.1, 48)
        base = random.normal(size=48)
        table = {"task": np.repeat(list("abcdefgh"), 6), "baseline": base, "idea": base + gains}
        claims += compare(table, seed="task", average=True)["practical_verdict"] != "inconclusive"
    assert stats.binomtest(claims, 40, 0.05, alternative="greater").pvalue > 0.01


def test_settings_of_a_wide_table_are_not_ideas():
    table = wide(runs(seed=range(8))).with_columns(
        lr=0.01, epochs=90, heads=4, fold_size=100 + pl.col("seed") % 2 * 20, baseline_std=noise(8, 1) + 1
    )
    found = compare(table)
    assert (found["idea"], found["p_adjusted"]) == ("mixup", 2 / 2**8) and "'heads'" in found["notes"][0]
    assert compare(table.rename({"mixup": "dropout"}))["idea"] == "dropout"


def test_copied_rows_are_one_result():
    assert "on 7 of 7 seeds" in refusal({"seed": range(7), "baseline": [0.61] * 7, "sam": [0.63] * 7})
    twice = {"baseline": [0.711, 0.723, 0.705, 0.718] * 2, "idea": [0.731, 0.729, 0.74, 0.726] * 2}
    assert "copies" in refusal({"seed": range(8), **twice})
    fine = wide(runs(seed=range(6)))
    assert "copies" in refusal(pl.concat([fine, fine.head(1).with_columns(seed=pl.lit(9, pl.Int64))]))
    assert compare({"baseline": [0] * 6, "idea": [1] * 6})["practical_verdict"] == "helps"
    coarse = {"baseline": [0.8, 0.8, 0.85, 0.8, 0.75, 0.85], "idea": [0.9, 0.9, 0.9, 0.85, 0.9, 0.95]}
    assert compare(coarse)["practical_verdict"] == "helps"
    assert compare({"baseline": [0.5] * 6, "idea": [0.5] * 6})["practical_verdict"] == "no effect"


def test_units_must_agree():
    base, gain = [71.2, 70.4, 72.9, 71.8, 70.1, 72.2], [1.1, 0.4, 0.9, 1.6, 0.2, 0.7]
    idea = np.add(base, gain).round(1)
    percent = [f"{score}%" for score in base]
    assert "different units: '72.9%'" in refusal({"baseline": percent, "idea": idea})
    assert "different units" in refusal({"baseline": [*percent[:5], "72.2"], "idea": [f"{x}%" for x in idea]})
    assert "different units" in refusal(
        {"baseline": [f"${x}" for x in base], "idea": [f"{x} €" for x in idea]}
    )
    assert compare({"baseline": percent, "idea": idea / 100})["delta_mean"] == pytest.approx(
        np.mean(gain) / 100
    )
    assert "in percent" in compare({"baseline": np.divide(base, 100), "idea": idea})["notes"][0]


def codes(found):
    return [finding["code"] for finding in found["findings"]]


@pytest.mark.parametrize("precision", [np.float64, np.float32])
def test_accuracies_on_test_sets_of_several_sizes_agree_by_chance(precision):
    random = np.random.default_rng(0)
    sizes = np.repeat([30, 997, 4001], 8)
    scores = (random.binomial(sizes, 0.7, (2, 24)) / sizes).astype(precision).astype(float)
    assert len(set(scores[0]) & set(scores[1])) > 1
    assert "arms_mixed" not in codes(compare({"seed": range(24), "baseline": scores[0], "idea": scores[1]}))


def test_fine_scores_that_both_arms_have_are_found_unless_they_are_very_many():
    base, idea = 0.5 + noise(8), 0.5 + noise(8, 1)
    idea[:2] = base[2:4]
    assert "arms_mixed" in codes(compare({"seed": range(8), "baseline": base, "idea": idea}))
    base, idea = ((0.5 + noise(500, seed)).round(6) for seed in (0, 1))
    assert len(set(base) & set(idea)) > 1
    assert "arms_mixed" not in codes(compare({"seed": range(500), "baseline": base, "idea": idea}))


def tracked(tracker):
    """Eight seeds of two optimizers, in a tracker's columns. The run of `lion` on seed 5 failed early."""
    rows = []
    for n, ((name, seed), error) in enumerate(
        zip(itertools.product(["sgd", "lion"], range(8)), noise(16), strict=True)
    ):
        failed = (name, seed) == ("lion", 5)
        score, lr = 0.1 if failed else 0.7 + 0.1 * (name == "lion") + error, 0.1 if name == "sgd" else 1e-4
        start, state = (
            pd.Timestamp("2025-02-03 10:00", tz="UTC") + pd.Timedelta(minutes=n),
            "failed" if failed else "finished",
        )
        rows.append(
            {
                "W&B": {
                    "Name": f"calm-sea-{n}",
                    "State": state,
                    "Notes": "-",
                    "Tags": None,
                    "Created": start,
                    "Runtime": 60 + n,
                    "opt": name,
                    "seed": seed,
                    "lr": lr,
                    "acc": score,
                },
                "W&B API": {
                    "summary": {
                        "acc": score,
                        "loss": math.nan,
                        "_step": 9,
                        "_runtime": 60 + n,
                        "_wandb": {"runtime": n},
                    },
                    "config": {"opt": name, "seed": seed, "layers": [8, 8], "amp": True},
                    "name": f"calm-sea-{n}",
                    "state": state,
                },
                "MLflow": {
                    "run_id": f"{n:032x}",
                    "experiment_id": "1",
                    "status": state.upper(),
                    "start_time": start,
                    "metrics.acc": score,
                    "params.opt": name,
                    "params.seed": str(seed),
                    "params.lr": str(lr),
                    "tags.mlflow.user": "me",
                },
                "Optuna": {
                    "number": n,
                    "value": None if failed else score,
                    "datetime_start": start,
                    "duration": pd.Timedelta(seconds=n),
                    "params_opt": name,
                    "params_seed": seed,
                    "system_attrs_search_space": {"opt": ["sgd", "lion"]},
                    "state": "FAIL" if failed else "COMPLETE",
                },
                "Tune": {
                    "acc": score,
                    "timestamp": 1738576800 + n,
                    "checkpoint_dir_name": None,
                    "done": False,
                    "training_iteration": 1 if failed else 9,
                    "trial_id": f"9f3a1_{n:05}",
                    "time_total_s": 3.5 + n,
                    "pid": 70 + n,
                    "config/opt": name,
                    "config/seed": seed,
                    "config/layers": [8, 8],
                },
            }[tracker]
        )
    return pd.DataFrame(rows)


@pytest.mark.parametrize("tracker", ["W&B", "W&B API", "MLflow", "Optuna", "Tune"])
@pytest.mark.parametrize("saved", [False, True])
def test_a_trackers_export_is_read_as_it_comes(tracker, saved, tmp_path):
    table = tracked(tracker)
    if saved:
        table.to_csv(table := tmp_path / "runs.csv")
    options = {"baseline": "sgd", **({"value": "acc"} if tracker == "W&B API" else {})}
    assert "'lion' has no score for" in (said := refusal(table, **options)) and "seed 5, as run '" in said
    dropped, counted = (compare(table, missing=missing, **options) for missing in ("drop", "diverged"))
    assert (dropped["seeds"], dropped["p_value"]) == ([0, 1, 2, 3, 4, 6, 7], 2 / 2**7)
    assert (counted["n_pairs"], counted["failures"]["idea"]) == (8, 1)


def test_runs_that_logged_nothing_or_were_run_again_are_left_out_by_name():
    table = tracked("MLflow")
    again = table.iloc[[13]].assign(status="FINISHED", **{"metrics.acc": 0.81})
    parent = pd.DataFrame([{"run_id": "parent", "status": "FINISHED"}])
    found = compare(pd.concat([table, again, parent]), baseline="sgd", arm="opt")
    assert found["n_pairs"] == 8
    assert "row 18, with no params.opt and no score" in found["notes"][0] and "run again" in found["notes"][1]

    lost = pd.concat([table.drop(index=[5, 13]), parent.assign(run_id="lost", status="KILLED")])
    assert "--missing drop" in refusal(lost, baseline="sgd")
    assert "'lost' (row 15) is marked KILLED" in compare(lost, baseline="sgd", missing="drop")["notes"][0]


def test_a_pandas_frame_keeps_its_index_and_may_mix_types():
    table = pd.DataFrame(
        {"baseline": [3, 1, 4, 1.5, 9, 2], 7: [4, "2", 6, 2, "9.5", 2.25]},
        index=pd.Index(list("uvwxyz"), name="seed"),
    )
    found = compare(table)
    assert (found["idea"], found["seeds"], found["p_value"]) == ("7", list("uvwxyz"), 2 / 2**6)
    assert "A ndarray is not a table" in refusal(np.zeros((6, 2)))


def test_the_flags_of_the_command(raybench):
    table = runs(dataset=list("abcdefg"), seed=range(2), epoch=[1, 2]).write_csv()
    words = ["compare", "-", "--higher-is-better", "--seed", "dataset", "--average", "--where"]
    assert json.loads(raybench(*words, "epoch=2", "--json", input=table).stdout)["n_pairs"] == 7
    assert "7 of 7 data sets" in raybench(*words, "epoch = 2", input=table).stdout
    assert raybench(*words, "epoch", input=table).exit_code == 2


def test_arms_with_no_seed_in_common_are_told_what_to_run():
    table = pd.DataFrame(
        {"arm": ["baseline"] * 3 + ["mixup"] * 3, "seed": range(6), "acc": np.linspace(0, 1, 6)}
    )
    assert "\nRun both on the same seeds" in refusal(table, missing="drop")


def test_copied_rows_are_refused_under_the_lean_protocol_too():
    runs = {"baseline": [0.91234, 0.90871, 0.91102, 0.90555], "mixup": [0.91677, 0.91312, 0.91841, 0.91068]}
    table = pd.DataFrame({arm: scores * 3 for arm, scores in runs.items()})
    assert "Those rows are copies" in refusal(table, protocol="lean")
