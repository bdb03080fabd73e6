import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raybench.errors import InputError
from raybench.scripts.scores import ScoreReader, numbers_in_file


def read(text, metric="val_loss", **options):
    reader = ScoreReader([metric], **options)
    for line in text.split("\n"):
        reader.read(line)
    return reader


@pytest.mark.parametrize(
    ("metric", "text"),
    [
        (
            "val_bpb",
            "\rstep 1 | loss: 3.2   \rstep 2 | loss: 3.1   \n---\nval_bpb:          0.250000\nsteps: 953",
        ),
        ("val_loss", "step:10/20 val_loss:9.1 train_time:5ms\nstep:20/20 val_loss:0.25000 train_time:9ms"),
        ("val_bpb", "step:9 val_bpb:2\nfinal_int8_roundtrip val_loss:1.9 val_bpb:0.25 eval_time:12ms"),
        ("val loss", "step 250: train loss 2.31, val loss 0.25"),
        ("Validation bpb", "Step 00250 | Validation bpb: 0.25\nMinimum validation bpb: 0.1"),
        ("eval_loss", "{'loss': 3.0}\n{'eval_loss': 0.25, 'eval_runtime': 1.5, 'epoch': 1.0}"),
        ("eval_loss", "{'eval_loss': '0.25', 'epoch': '1'}"),
        ("eval_loss", "  eval_loss               =     0.25"),
        ("val_loss", '{"val_loss": 2.5e-01}\r'),
        ("val_loss", "[{'val_loss': tensor(0.2500, device='cuda:0')}]"),
        ("val_loss", "│         val_loss          │    0.25     │"),
        ("val_loss", "\x1b[32m2026-01-02 INFO\x1b[0m val_loss=\x1b[1m0.25\x1b[0m."),
        ("val/loss", "epoch 3 train/loss 9 val/loss 0.25"),
        ("accuracy", "Accuracy: .25%"),
        ("val_loss", "val_loss 9\n 50%|█████     | 5/10 [00:01<00:01,  5.0it/s]{'val_loss': 0.25}"),
        ("val_loss", "val_loss 9\n\rstep 1 of 2\rstep 2 of 2\rval_loss: 0.25   "),
        ("val_loss", "val_loss 9\nstep 1\rstep 2\rval_loss 0.25"),
    ],
)
def test_printed_forms(metric, text):
    assert read(text, metric).last(metric) == 0.25


@pytest.mark.parametrize(
    "decoy",
    [
        "best_val_loss: 9",
        "best val_loss: 9",
        "Lowest val_loss 9",
        "val_loss_ema 9",
        "val_loss9",
        "ema/val_loss=9",
        "saved epoch=3-val_loss=9.00.ckpt",
        "Epoch 3: 100%|██████████| 20/20 [00:01<00:00, 15.2it/s, v_num=0, val_loss=9]",
        "\rEpoch 3:  45%|████      | 9/20 [00:01<00:01, 5it/s, val_loss=9]\r",
        "20/20 [==============================] - 1s - loss: 3 - val_loss: 9",
        "\rstep 1 val_loss 8\rstep 2 val_loss 9",
        "    val_loss = 0",
        "[rank0]:    val_loss = 0",
        "# val_loss: 3.28 is the record",
        "val_loss 9,5",
    ],
)
def test_what_is_never_the_score(decoy):
    source = ["        val_loss = 0", "# val_loss: 3.28 is the record"]
    assert read(f"val_loss 0.25\n{decoy}", source_lines=source).curves["val_loss"] == [(1, 0.25)]


def test_another_splits_loss_is_not_the_loss():
    reader = read("step 1: train loss 2.3, val loss 2.4", "loss")
    assert (reader.last("loss"), list(reader.names)) == (None, ["step", "train loss", "val loss"])


@given(
    st.floats(), st.sampled_from(["{!r}", "{:.17e}", "{:+.17g}"]), st.sampled_from([": ", "=", " ", "': "])
)
def test_any_float_is_read_back(value, form, separator):
    found = read(f"val_loss{separator}{form.format(value)}, more").last("val_loss")
    assert found == value or (math.isnan(found) and math.isnan(value))


def test_earlier_values_are_the_curve_and_the_lines_other_numbers_are_further_metrics():
    reader = read("step:10/20 val_loss:1,234.5 time:5ms\nstep:15/20 loss:7\nstep:20/20 val_loss:3 time:9ms")
    assert reader.curves == {"val_loss": [(10, 1234.5), (20, 3)], "time": [(10, 5), (20, 9)]}


def test_a_regex_reads_even_a_progress_bar():
    bar = "\r100%|██| 2/2 [00:01<00:00, 2it/s, val_loss=9]\r100%|██| 2/2 [00:01<00:00, 2it/s, val_loss=0.25]"
    assert read(bar).in_progress_bar
    assert read(bar, regex=r"val_loss=([\d.]+)").last("val_loss") == 0.25
    for pattern in ("(", "no group"):
        with pytest.raises(InputError, match="--metric-regex"):
            read("", regex=pattern)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_metric_file(tmp_path, encoding):
    file = tmp_path / "results.json"
    file.write_text(
        '{"eval": {"loss": 0.25, "ok": true}, "log": [{"acc": 1}, {"acc": "2"}], "bad": NaN}', encoding
    )
    assert numbers_in_file(file, "") == pytest.approx(
        {"eval.loss": 0.25, "log.acc": 2, "bad": math.nan}, nan_ok=True
    )
    file.write_text("loss,0.25")
    with pytest.raises(InputError, match="not JSON"):
        numbers_in_file(file, "results.json")


def test_a_last_score_of_null_is_a_divergence_and_not_the_score_before():
    assert math.isnan(read('{"val_loss": 0.5}\n{"val_loss": null}').last("val_loss"))


def test_a_typographic_minus_is_a_sign():
    assert read("val_loss 0.5\nval_loss \N{MINUS SIGN}0.25").last("val_loss") == -0.25


@pytest.mark.parametrize("metric", ["value_loss", "testing_gap", "evaluator"])
def test_a_name_that_only_starts_as_a_split_does_is_not_read_from_training(metric):
    assert read(f"{metric} 0.25\ntrain {metric} 9", metric).last(metric) == 0.25
