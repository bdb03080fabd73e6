"""From a table as it was saved to a track: in this process, with no Ray."""

import csv
import io
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

import raybench as rb
from raybench.inputs.options import Options
from raybench.inputs.table.columns import read_column
from raybench.inputs.table.making import saved_track
from raybench.plugins.loading import load_file
from raybench.tables import load_table

HEADER = ["Area", "Town", "Sold", "Garden", "Street", "Price"]


def houses(count=120):
    random = np.random.default_rng(0)
    rows = []
    for i in range(count):
        area, town = round(random.uniform(30, 200), 2), ["Köln", "Bonn", "Trier"][i % 3]
        price = round(area * 20 + 900 * (i % 3) + random.normal(0, 700), 2)
        sold = date(2023, 1, 1) + timedelta(days=int(random.integers(300)))
        rows.append(
            [None if i % 17 == 5 else area, town, sold, bool(random.integers(2)), f"s{i % 12}", price]
        )
    return rows


def as_csv(rows, header=HEADER, cell=str, delimiter=",", **style):
    text = io.StringIO()
    cells = (["" if value is None else cell(value) for value in row] for row in rows)
    csv.writer(text, delimiter=delimiter, **style).writerows([header, *cells])
    return text.getvalue()


@pytest.fixture
def made(tmp_path):
    def made(content, **flags):
        path = tmp_path / "houses.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return saved_track(Options.read({"data": path, "target": "price", **flags}))

    return made


def track_of(path):
    return load_file(path)[-1]()


def german(value):
    if isinstance(value, float):
        return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))
    return f"{value:%d.%m.%Y}" if isinstance(value, date) else str(value)


def american(value):
    if isinstance(value, date):
        return f"{value:%b} {value.day}, {value.year}"
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


def parquet():
    content = io.BytesIO()
    pl.DataFrame(houses(), HEADER, orient="row").write_parquet(content)
    return content.getvalue()


SAVED = {
    "semicolons and decimal commas": lambda: as_csv(houses(), cell=german, delimiter=";").encode("cp1252"),
    "tabs in UTF-16": lambda: as_csv(houses(), delimiter="\t").encode("utf-16"),
    "quoted, with a byte order mark": lambda: as_csv(houses(), quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "capitals": lambda: as_csv(houses()).upper(),
    "blank rows": lambda: as_csv(houses()).replace("\r\n", "\r\n\r\n", 7) + ",,,,,\r\n",
    "a title": lambda: "House prices, 2023\r\n\r\n" + as_csv(houses()),
    "NA for gaps": lambda: as_csv([["NA" if v is None else v for v in row] for row in houses()]),
    "months by name, yes and no": lambda: as_csv(houses(), cell=american),
    "rows reversed": lambda: as_csv(houses()[::-1]),
    "columns reversed": lambda: as_csv([row[::-1] for row in houses()], HEADER[::-1]),
    "the index of pandas": lambda: as_csv([[i, *row] for i, row in enumerate(houses())], ["", *HEADER]),
    "a row of totals": lambda: as_csv(houses()) + ",Total,,,,400000\r\n",
    "a stray full stop": lambda: as_csv(houses()).replace("Bonn", "Bonn.", 1),
    "Parquet": parquet,
}


@pytest.mark.parametrize("way", SAVED)
def test_however_it_was_saved_it_is_the_same_track(made, way):
    assert made(SAVED[way]())[0] == made(as_csv(houses()))[0]


@pytest.mark.parametrize("column", range(len(HEADER)))
def test_one_changed_cell_makes_another_track(made, column):
    rows = houses()
    rows[40][column] = [31.5, "Mainz", date(2020, 1, 1), not rows[40][3], "s99", 1234.5][column]
    assert made(as_csv(rows))[0] != made(as_csv(houses()))[0]


def test_the_track_holds_its_own_source(made):
    assert "def _split(" in made(as_csv(houses()))[0].read_text()


def test_two_readings_are_both_named_and_either_can_be_chosen(made):
    rows = [[i % 7, f"{1 + i % 9},{100 + 7 * i}"] for i in range(60)]
    text = as_csv(rows, ["rooms", "price"], delimiter=";")
    with pytest.raises(rb.InputError, match=r"'1,100'.* line 2 is 1100 with a decimal point, and 1.1 with"):
        made(text)
    assert made(text, decimal="comma")[0] != made(text, decimal="point")[0]

    text = as_csv(
        [[f"{1 + i % 12:02}/{1 + i % 5:02}/2024", i % 7, i * i] for i in range(60)], ["on", "n", "price"]
    )
    with pytest.raises(rb.InputError, match="line 7 is 2024-01-06 with the day first, and 2024-06-01 with"):
        made(text)
    assert made(text, dates="day-first")[0] != made(text, dates="month-first")[0]


@pytest.mark.parametrize(
    ("cell", "hours"),
    [
        ("2024-03-31", 0),
        ("31/03/24", 0),
        ("3/31/2024 2:30 PM", 14.5),
        ("Sun, 31 March 2024", 0),
        ("31-Mar-24", 0),
        ("2024-03-31T14:30:00Z", 14.5),
        ("2024-03-31 16:30:00+02:00", 14.5),
        ("2024/3/31 12:00 am", 0),
        ("2024-04", 24),
    ],
)
def test_dates(tmp_path, cell, hours):
    (tmp_path / "t.csv").write_text(as_csv([[cell, i] for i in range(5)], ["when", "n"]))
    column = read_column(load_table(tmp_path / "t.csv"), "when", None)
    assert column.kind == "date"
    assert column.values[0] == pytest.approx(
        (date(2024, 3, 31) - date(1899, 12, 30)).days + hours / 24, abs=1e-6
    )


def test_nothing_is_fitted_outside_the_training_split(made):
    rows = sorted(houses(), key=lambda row: row[2])
    before = track_of(made(as_csv(rows), time="sold")[0]).data(0)
    for row in rows[-10:]:
        row[0], row[1], row[5] = 1e6, "Bonn", -1e6
    after = track_of(made(as_csv(rows), time="sold")[0]).data(0)

    def content(split):
        """The order of rows and columns follows the whole table's content, so it is left out."""
        return [tensor.flatten().sort().values for tensor in split]

    torch.testing.assert_close(content(before.train), content(after.train))
    torch.testing.assert_close(content(before.val), content(after.val))
    assert after.test[0].abs().max() <= 8 and after.test[1].min() < -100


def splits_of(path, seed):
    target, units = (np.load(path.with_name(f"{name}.npy")) for name in ("target", "units"))
    return track_of(path)._split(target, units, np.random.default_rng(seed)), target, units


def test_random_splits_share_no_row_and_keep_each_class(made):
    path, _ = made(as_csv(houses(122)), target="town")
    assert (track_of(path).task, track_of(path).sampling) == ("classification", "resplit")
    tests = set()
    for seed in range(10):
        splits, target, _ = splits_of(path, seed)
        assert sorted(np.concatenate(splits)) == list(range(122))
        assert list(map(len, splits)) == [73, 25, 24]
        assert all(np.ptp(np.bincount(target[rows])) <= 2 for rows in splits)
        tests.add(frozenset(splits[2]))
    assert len(tests) == 10


@pytest.mark.parametrize("streets", [5, 12, 200])
def test_no_group_is_in_two_splits(made, streets):
    rows = [[*row[:4], f"s{i % streets}", row[5]] for i, row in enumerate(houses(500))]
    path, _ = made(as_csv(rows), group="street")
    sizes = set()
    for seed in range(10):
        splits, _, units = splits_of(path, seed)
        groups = [set(units[rows]) for rows in splits]
        assert all(groups) and sum(map(len, groups)) == len(set().union(*groups))
        assert sum(map(len, splits)) >= 490
        sizes.add(tuple(map(len, splits)))
    assert streets < 200 or len(sizes) == 1


def test_a_time_split_tests_on_the_latest_rows_whatever_the_seed(made):
    path, _ = made(as_csv(houses()), time="sold")
    (train, val, test), _, days = splits_of(path, 0)
    assert days[train].max() < days[val].min() and days[val].max() < days[test].min()
    assert list(test) == list(splits_of(path, 1)[0][2])
    assert track_of(path).sampling == "fixed"


def test_a_clean_table_gets_no_warning(made):
    assert made(as_csv(houses()))[1] == []


def test_what_is_left_out_or_suspect_is_named(made):
    rows = [[*row, 1000 + 3 * i, round(row[5] * 0.03, 2), f"note {i}"] for i, row in enumerate(houses())]
    rows[3][5], rows[8][5], rows[20][0] = None, "n/a", "ask"
    text = as_csv(rows, [*HEADER, "HouseId", "Fee", "Remark"])
    warnings = "\n".join(made(text)[1])
    assert "2 rows have no 'Price', and cannot be used: line 5, line 10." in warnings
    assert "taken as missing: 'ask' on line 22" in warnings
    assert "'HouseId' looks like an id" in warnings and "'Remark' looks like an id" in warnings
    assert "'Fee' predicts the target almost perfectly" in warnings
    assert len(made(text, drop=["houseid,fee", "Remark"])[1]) == 2
    assert "30 rows repeat another" in made(as_csv(houses() + houses()[:30]))[1][0]


def test_an_empty_column_is_no_column(made):
    rows = [[*row, None] for row in houses()]
    assert made(as_csv(rows, [*HEADER, "Spare"])) == made(as_csv(houses()))


def test_numbers_can_be_codes(made):
    text = as_csv([[50667 + i % 4, i % 9] for i in range(60)], ["zip", "price"])
    assert track_of(made(text)[0]).levels == [None]
    assert track_of(made(text, categorical="zip")[0]).levels == [4]


def test_a_few_whole_numbers_are_classes_unless_told(made):
    text = as_csv([[*row[:5], 1 + i % 5] for i, row in enumerate(houses())])
    path, [warning] = made(text)
    assert track_of(path).classes == 5 and "--task regression" in warning
    assert track_of(made(text, task="regression")[0]).task == "regression"


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"target": "prize"}, "no column 'prize'.*\n.*Price"),
        ({"drop": "price"}, "is the target"),
        ({"drop": "area,town,sold,garden,street"}, "no column to predict"),
        ({"target": "town", "task": "regression"}, "'Köln' on line 2"),
        ({"task": "classification"}, "120 classes in 120 rows"),
        ({"time": "town"}, "does not hold dates"),
        ({"group": "garden"}, "2 distinct values"),
    ],
)
def test_mistakes(made, flags, said):
    with pytest.raises(rb.InputError, match=said):
        made(as_csv(houses()), **flags)


def test_a_slip_in_the_target_and_too_few_rows_are_refused(made):
    rows = houses()
    rows[6][5] = "12o0"
    with pytest.raises(rb.InputError, match="'12o0' on line 8"):
        made(as_csv(rows))
    with pytest.raises(rb.InputError, match="has 20 rows"):
        made(as_csv(houses(20)))


def test_files_taken_from_the_cache_are_made_again(made):
    path, _ = made(as_csv(houses()))
    Path(path.with_name("target.npy")).unlink()
    assert len(track_of(made(as_csv(houses()))[0]).data(0).train[1]) == 72
