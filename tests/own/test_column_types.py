"""`--data` reads each column as it was meant, or names it in a message."""

import csv
import io
import random
from collections import Counter
from datetime import date, timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raybench as rb
from raybench import limits
from raybench.inputs.options import Options
from raybench.inputs.table import making
from raybench.inputs.table.normalise import normalise
from raybench.tables.loading import parse_table


def saved(columns, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return text.getvalue().encode()


def read(columns, separator=",", **flags):
    """Normalise these columns beside a plain input and a target, and undo the sorting of the rows."""
    count = len(next(iter(columns.values())))
    order = random.Random(0).sample(range(count), count)
    plain = {"x": [f"{i * 37 % 11}.5" for i in range(count)], "y": [f"{place}.25" for place in order]}
    options = Options.read({"data": "t.csv", "target": "y", **flags})
    table = normalise(parse_table(saved({**plain, **columns}, separator), "t.csv"), options)
    rows = np.argsort(table.target)[order] if options.target == "y" else slice(None)
    return table, table.features[rows], table.units[rows]


def same_groups(one, other):
    return len(set(one)) == len(set(other)) == len(set(zip(one, other, strict=True)))


def is_read_as(kind, meant, table, features):
    for values, levels in zip(features.T, table.levels, strict=True):
        if kind == "number" and levels is None:
            expected = np.array(meant, float)
            if np.allclose(values, expected, rtol=1e-12, atol=0, equal_nan=True):
                return True
        if kind == "category" and same_groups(values.astype(str), meant):
            recurring = sum(count > 1 for count in Counter(meant).values())
            # Two categories may as well be 1 and 0.
            if levels == recurring or (levels is None and len(set(meant) - {None}) <= 2):
                return True
    return len(set(meant)) == 1


NUMBERS = ["{}", "{:.2f}", "{:,.2f}", "{:e}", "${:,.2f}", "{} kg", "{}m²", "EUR {}", "{} km/h", "'{}'", "~{}"]
STRAYS = ["", "NA", "?", "unknown", "\\N", "#VALUE!", "n.d.", "<LOD", "tbd", "4+", "12 lb", "5%", "inf"]
DATES = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%b %d, %Y", "%m%d%Y", "%d%m%Y", "%d-%b-%y"]
WORDS = [
    ["red", "green", "Blue", "RED", "red."],
    ["AA", "Aa", "aa", "aA"],
    ["T", "N", "F", "Y", "t"],
    ["yes", "no", "maybe", "true", "y"],
    ["NA", "EU", "AS", "-", "?", "None"],
    ["1", "2", "3", "4+", "many"],
    ["007", "7", "07", "012"],
    ["1.2.10", "1.3.11", "2.1.12"],
    ["xQ7b", "Xq7B", "xq7b"],
    [str(10**16 + i) for i in range(5)],
    [f"town {a}{b}" for a in "abcdefg" for b in "uvwxyz"],
]


@st.composite
def columns(draw, count):
    """A column's kind, what its cells mean, and how they are written."""
    source = random.Random(draw(st.integers(0, 999)))
    form = draw(st.sampled_from(["numbers", "dates", "words"]))
    if form == "words":
        pool = draw(st.sampled_from(WORDS))
        pool = source.sample(pool, source.randint(2, len(pool)))
        # Nothing tells codes from amounts when all are short, plain numbers.
        pool += ["other"] * all(word.isdigit() and word[0] != "0" and len(word) < 9 for word in pool)
        meant = (pool * count)[:count]
        source.shuffle(meant)
        cells, strays = list(meant), [""]
    elif form == "dates":
        days = [date(2021, 1, 1) + timedelta(source.randrange(900)) for _ in range(count)]
        spelling = draw(st.sampled_from(DATES))
        meant, cells = (
            [(day - date(1899, 12, 30)).days for day in days],
            [f"{day:{spelling}}" for day in days],
        )
        strays = draw(st.lists(st.sampled_from(STRAYS), min_size=1, max_size=5))
    else:
        distinct, step = draw(st.sampled_from([3, 12, 5000])), draw(st.sampled_from([1, 0.25]))
        meant = [source.randrange(distinct) * step for _ in range(count)]
        cells = list(map(draw(st.sampled_from(NUMBERS)).format, meant))
        strays = draw(st.lists(st.sampled_from(STRAYS), min_size=1, max_size=5))
    for row in source.sample(range(count), int(count * draw(st.sampled_from([0, 0.03, 0.15, 0.45, 0.7])))):
        meant[row], cells[row] = None, source.choice(strays)
    return "category" if form == "words" else "number", meant, cells


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from([40, 150]).flatmap(lambda count: st.lists(columns(count), min_size=1, max_size=3)),
    st.sampled_from(",;\t"),
)
def test_each_column_is_read_as_it_was_generated_or_is_named(generated, separator):
    named = {f"c{position}": column for position, column in enumerate(generated)}
    try:
        table, features, _ = read({name: cells for name, (_, _, cells) in named.items()}, separator)
    except rb.InputError as error:
        assert any(repr(name) in error.cause for name in named)
        return
    about_types = [warning for warning in table.warnings if "predicts the target" not in warning]
    for name, (kind, meant, cells) in named.items():
        assert is_read_as(kind, meant, table, features) or any(repr(name) in w for w in about_types), cells


AMOUNTS = [float(20 + i * 7 % 83) for i in range(90)]


def with_gaps(marker):
    return [marker if i % 5 == 0 else amount for i, amount in enumerate(AMOUNTS)]


@pytest.mark.parametrize(
    ("cells", "kind", "meant", "said"),
    [
        (with_gaps("not known"), "number", with_gaps(None), "as missing: 'not known' on line 2"),
        (with_gaps("\\N"), "number", with_gaps(None), "taken as missing"),
        ([f"{amount} kWh" for amount in AMOUNTS], "number", AMOUNTS, "numbers in the unit 'kWh'"),
        (
            ["5 kg", "700 g", "2 kg"] * 30,
            "category",
            list("abc") * 30,
            "several units, as in '5 kg' on line 2",
        ),
        (["5%", "7", "9%"] * 30, "number", [0.05, 7, 0.09] * 30, "mixes units"),
        (["1", "2", "3+"] * 30, "category", list("abc") * 30, "and also '3+' on line 4"),
        (["Bb", "BB", "bb"] * 30, "category", list("abc") * 30, "keeps apart 'Bb' on line 2"),
        (
            ["Oslo", "OSLO", "Rome"] * 30,
            "category",
            list("aab") * 30,
            "one value for 'Oslo' on line 2, 'OSLO'",
        ),
        (["N", "F", "T"] * 30, "category", list("abc") * 30, None),
        (["yes", "y", "no"] * 30, "number", [1, 1, 0] * 30, "true and false, from 'yes' on line 2, 'y'"),
        (
            ["tbd", "tbd", "tbd", "2 kg", "3 kg"] * 18,
            "category",
            list("aaabc") * 18,
            "a unit among other text",
        ),
        (["4WD", "FWD", "RWD"] * 30, "category", list("abc") * 30, None),
        (["Y", "N", ""] * 30, "number", [1, 0, None] * 30, None),
        (["01234", "20095", "80331"] * 30, "number", [1234, 20095, 80331] * 30, "leading zeros"),
    ],
    ids=lambda value: str(value[0]) if isinstance(value, list) else "",
)
def test_a_doubtful_column_gets_its_likeliest_reading_and_a_message(cells, kind, meant, said):
    table, features, _ = read({"c": cells})
    assert is_read_as(kind, meant, table, features)
    assert [said in warning for warning in table.warnings] == [True] * bool(said)


def test_categorical_settles_the_doubt():
    for cells in (
        ["1", "2", "3+"] * 30,
        ["01234", "20095", "80331"] * 30,
        [str(10**17 + i % 3) for i in range(90)],
    ):
        table, features, _ = read({"c": cells}, categorical="c")
        assert is_read_as("category", cells, table, features) and table.warnings == []


def test_categories_that_get_no_input_are_counted():
    [warning] = read({"c": [f"shop {chr(97 + i % 8)}{chr(97 + i % 5)}" for i in range(120)]})[0].warnings
    assert "40 categories, and only the 32 commonest get an input, so 24 rows have none" in warning


@pytest.mark.parametrize(
    "cells",
    [with_gaps("not known"), ["1", "2", "x"] * 30, ["5 kg", "7 g", "2 kg"] * 30],
    ids=["gaps", "few", "units"],
)
def test_a_target_of_numbers_never_becomes_classes_unasked(cells):
    with pytest.raises(rb.InputError, match=r"Column 'c' .* on line [24]"):
        read({"c": cells}, target="c")


@pytest.mark.parametrize("first", [10**16, 2**63, 10**40])
def test_each_long_id_is_its_own_group(first):
    ids = [first + i % 30 for i in range(90)]
    table, _, groups = read({"user": ids}, group="user")
    assert same_groups(groups, ids) and table.warnings == []


def test_groups_that_are_equal_numbers_are_named():
    [warning] = read({"v": [f"1.{i % 15}" for i in range(90)]}, group="v")[0].warnings
    assert "'1.1' on line 3, '1.10' on line 12" in warning


DAYS = [date(2019, 11, 20) + timedelta(i) for i in range(90)]


@pytest.mark.parametrize(
    "cells",
    [
        [f"{day:%m%d%Y}" for day in DAYS],
        [int(f"{day:%d%m%Y}") for day in DAYS],
        [f"{day:%Y%m%d}" for day in DAYS],
        [1_700_000_000_000_000_000 + i for i in range(90)],
    ],
    ids=["month first", "day first", "year first", "nanoseconds"],
)
def test_times_written_as_numbers_are_put_in_order(cells):
    assert list(read({"t": cells}, time="t")[2]) == list(range(90))


def test_times_whose_order_is_in_doubt_are_refused_or_named():
    with pytest.raises(rb.InputError, match="--dates day-first"):
        read({"t": [f"{1 + i % 12:02}{1 + i % 7:02}2020" for i in range(90)]}, time="t")
    assert (
        "ordered as plain numbers" in read({"t": [f"{day:%d%m%y}" for day in DAYS]}, time="t")[0].warnings[0]
    )


def test_too_many_inputs_are_refused_at_the_column_that_passes_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "TABLE_INPUTS", limits.Limit(300, "inputs", "Drop some."))
    with pytest.raises(rb.InputError, match="up to its column 'c', has 360 inputs"):
        read({"c": list("abc") * 30, "d": AMOUNTS})


def test_a_table_is_parsed_once_until_it_or_a_flag_changes(tmp_path, monkeypatch):
    parsed = []
    monkeypatch.setattr(
        making, "parse_table", lambda *given, **flags: parsed.append(1) or parse_table(*given, **flags)
    )

    def made(marker, **flags):
        (tmp_path / "t.csv").write_bytes(saved({"c": with_gaps(marker), "y": AMOUNTS[::-1]}))
        return making.saved_track(Options.read({"data": tmp_path / "t.csv", "target": "y", **flags}))

    assert made("x") == made("x") and len(parsed) == 1
    assert "'z'" in made("z")[1][0] and made("z", categorical="c") != made("z")
    assert len(parsed) == 3
