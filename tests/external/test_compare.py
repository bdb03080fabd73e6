import json
import random

import polars as pl
import pytest

import raybench as rb

# Darwin (1876), as analysed by Fisher (1935): self- and cross-fertilised maize, in eighths of an inch.
SELF = [139, 163, 160, 160, 147, 149, 149, 122, 132, 144, 130, 144, 102, 124, 144]
CROSS = [188, 96, 168, 176, 153, 172, 177, 163, 146, 173, 186, 168, 177, 184, 96]
# Cushny and Peebles (1905), as given by Student (1908): hours of sleep gained on two drugs.
SLEEP = {
    1: [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0, 2],
    2: [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4],
}
# Box, Hunter and Hunter: the wear of two materials for soles.
SOLES = [(13.2, 14), (8.2, 8.8), (10.9, 11.2), (14.3, 14.2), (10.7, 11.8)]
SOLES += [(6.6, 6.4), (9.5, 9.8), (10.8, 11.3), (8.8, 9.3), (13.3, 13.6)]

PUBLISHED = {
    "maize": (
        [
            ("pair", "cross", "self"),
            *((i, c / 8, s / 8) for i, (c, s) in enumerate(zip(CROSS, SELF, strict=True))),
        ],
        {"baseline": "self"},
        (2.61667, 1726 / 32768, -0.02083, 5.125),
    ),
    "sleep": (
        [
            ("extra", "group", "ID"),
            *((hours, drug, i) for drug in SLEEP for i, hours in enumerate(SLEEP[drug])),
        ],
        {"baseline": "1"},
        (1.58, 4 / 1024, 0.83333, 2.46667),
    ),
    "soles": ([("A", "B"), *SOLES], {"baseline": "A"}, (0.41, 14 / 1024, 0.125, 0.7)),
}


def csv(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def shuffled(rows):
    return [rows[0], *random.Random(0).sample(rows[1:], len(rows) - 1)]


SAVED = {
    "plain": lambda rows: csv(rows).encode(),
    "decimal commas": lambda rows: csv(rows, ";").replace(".", ",").encode("cp1252"),
    "BOM": lambda rows: csv(rows).encode("utf-8-sig"),
    "UTF-16": lambda rows: csv(rows, "\t").replace("\n", "\r\n").encode("utf-16"),
    "other case": lambda rows: csv(rows).swapcase().encode(),
    "title": lambda rows: f"Results, as of 2024\n{csv(rows)}".encode(),
    "blank rows": lambda rows: csv(rows).replace("\n", "\n\n").encode(),
    "shuffled": lambda rows: csv(shuffled(rows)).encode(),
    "everything": lambda rows: (
        "Résultats;;\n\n" + csv(shuffled(rows), ";").upper().replace(".", ",")
    ).encode("utf-16"),
    "JSON": lambda rows: json.dumps([dict(zip(rows[0], row, strict=True)) for row in rows[1:]]).encode(),
}


@pytest.fixture
def compare(tmp_path):
    def run(content, **options):
        path = tmp_path / "results.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return rb.compare(path, **{"higher_is_better": True, **options})

    return run


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.parametrize("way", SAVED)
def test_published_data_gives_its_known_answer_however_it_is_saved(compare, name, way):
    rows, options, (mean, p, low, high) = PUBLISHED[name]
    found = compare(SAVED[way](rows), **options)
    assert found["p_value"] == p
    assert [found["delta_mean"], *found["ci95"]] == pytest.approx([mean, low, high], abs=1e-5)


def long_rows(seeds=range(8), **gains):
    arms = {"baseline": 0, **gains}
    return [(seed, arm, 10 * seed + gain * (1 + seed / 16)) for arm, gain in arms.items() for seed in seeds]


def test_pairs_are_made_by_seed_and_never_by_position(compare):
    rows = long_rows(seeds=[2**63 + i for i in range(2)] + list(range(6)), idea=0)
    rows = [(seed, arm, seed % 97 + (arm == "idea")) for seed, arm, _ in rows]
    retyped = [(f"{seed}.0", arm.upper(), score) for seed, arm, score in reversed(rows[8:])]
    found = compare(csv([("Random seed", "method", "accuracy"), *rows[:8], *retyped]))
    assert found["per_seed_diffs"] == [1] * 8
    assert found["seeds"] == [*range(6), 2**63, 2**63 + 1]


def test_a_long_table_with_no_seeds_is_paired_by_position_and_says_so(compare):
    found = compare(csv([("arm", "score"), *(row[1:] for row in long_rows(idea=1))]))
    assert found["idea_wins"] == 8
    assert "position" in found["notes"][0]


def test_wide_long_parquet_and_frames_agree(compare, tmp_path):
    long = pl.DataFrame(long_rows(a=1, b=-1), schema=["seed", "arm", "value"], orient="row")
    wide = long.pivot("arm", index="seed", values="value")
    wide.write_parquet(tmp_path / "wide.parquet")
    answers = [rb.compare(table, higher_is_better=True) for table in (long, wide, tmp_path / "wide.parquet")]
    answers += [compare(wide.write_csv()), compare(json.dumps(wide.to_dict(as_series=False)))]
    for answer in answers:
        assert [(c["idea"], c["practical_verdict"], c["p_adjusted"]) for c in answer] == [
            ("a", "helps", 4 / 256),
            ("b", "harms", 4 / 256),
        ]


def test_many_ideas_share_one_error_budget(compare):
    table = csv([("seed", "arm", "value"), *long_rows(**{f"idea{i}": 1 for i in range(7)})])
    assert {(c["p_value"], c["practical_verdict"]) for c in compare(table)} == {(2 / 256, "inconclusive")}
    assert compare(table, idea="idea3")["practical_verdict"] == "helps"


def test_the_direction_decides_the_verdict_and_must_be_given(compare):
    table = csv([("seed", "arm", "value"), *long_rows(idea=1)])
    assert compare(table, higher_is_better=None, lower_is_better=True)["practical_verdict"] == "harms"
    for options in ({"higher_is_better": None}, {"lower_is_better": True}):
        with pytest.raises(rb.InputError, match="--lower-is-better"):
            compare(table, **options)


def test_margins(compare):
    table = csv([("seed", "arm", "value"), *long_rows(idea=-0.01)])
    assert compare(table)["practical_verdict"] == "harms"
    assert compare(table, margin="1%")["practical_verdict"] == "no effect"
    assert compare(table, margin=0.1, claim="no-worse")["practical_verdict"] == "no worse"
    assert compare(table, margin=0.001, claim="no-worse")["practical_verdict"] == "inconclusive"


WIDE = csv([("seed", "baseline", "idea"), *((seed, seed, seed + 1.5) for seed in range(20))])


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (WIDE.replace(",4.5", ","), r"'idea' has no score for seed 3 \(line 5\)"),
        (WIDE.replace(",4.5", ",about 4"), "'about 4' on line 5"),
        (WIDE.replace("0,0,1.5", "0,0,#DIV/0!"), "'#DIV/0!' on line 2"),
        (WIDE.replace("\n3,", "\n2,"), r"repeats seed 2 \(line 4 and line 5\)"),
        (WIDE.replace("\n3,", "\n,"), "no seed on line 5"),
        (WIDE.replace("idea", "idea,idea").replace(".5", ".5,7"), "two columns called 'idea'"),
        (
            WIDE.replace("baseline,idea", "adam,sgd"),
            "two readings: the baseline's column may be 'adam' or 'sgd'",
        ),
        ("seed;baseline;idea\n1;1,234;2,345\n", r"two readings: '1,234' .* is 1234 .* and 1\.234"),
        (csv([("seed", "arm", "value"), *long_rows(idea=1)[1:]]), "'baseline' has no score for seed 0"),
        (csv([("seed", "arm", "value"), *long_rows(idea=1), (7, "idea", 3)]), "repeats seed 7 of 'idea'"),
        (csv([("ID", "arm", "value"), *long_rows(idea=1), (7, "idea", 3)]), "repeats seed 7 of 'idea'"),
        (
            csv([("seed", "arm", "loss", "time"), *((*row, 1) for row in long_rows(idea=1))]),
            "'loss' or 'time'",
        ),
        ("seed,baseline\n1,2\n", "for no idea"),
    ],
    ids=lambda value: value[:30],
)
def test_nothing_is_dropped_or_guessed_in_silence(compare, table, cause):
    with pytest.raises(rb.InputError, match=cause):
        compare(table)


@pytest.mark.parametrize("slip", [",about 4", ",4.5,6", ',"4.5'])
def test_an_error_has_its_file_and_line(compare, tmp_path, slip):
    with pytest.raises(rb.InputError) as caught:
        compare(WIDE.replace(",4.5", slip))
    assert (caught.value.file, caught.value.line) == (str(tmp_path / "results.csv"), 5)


def test_a_missing_score_is_dropped_or_counted_only_when_asked(compare):
    table = WIDE.replace(",4.5", ",")
    dropped, counted = compare(table, missing="drop"), compare(table, missing="diverged")
    assert (dropped["n_pairs"], dropped["practical_verdict"]) == (19, "helps")
    assert (counted["n_pairs"], counted["practical_verdict"]) == (20, "inconclusive")
    assert "seed 3" in dropped["notes"][0] and "seed 3" in counted["notes"][0]
    for diverged in ("nan", "inf", "diverged"):
        assert compare(WIDE.replace(",4.5", f",{diverged}")) == {**counted, "notes": []}


def test_a_row_of_means_is_not_a_seed(compare):
    found = compare(WIDE + "Mean,9.5,11\n")
    assert found["n_pairs"] == 20
    assert "line 22" in found["notes"][0]


def test_an_arm_called_max_is_not_a_summary(compare):
    gains = {"baseline": 0, "max": 1, "attention": 2}
    rows = [(arm, seed, seed + gain) for arm, gain in gains.items() for seed in range(8)]
    found = compare(csv([("arm", "seed", "value"), *rows, ("Mean", 3.5, 4.5)]))
    assert [(each["idea"], each["n_pairs"]) for each in found] == [("attention", 8), ("max", 8)]
    assert found[0]["notes"] == ["Left out line 26, which is a summary ('Mean')."]


def test_the_command(raybench):
    table = WIDE.replace("idea", "idea [bold]\x1b[31m")
    text = raybench("compare", "-", "--higher-is-better", input=table, color=True)
    assert "idea [bold]\\x1b[31m against baseline" in text.stdout and "helps" in text.stdout
    printed = raybench("compare", "-", "--lower-is-better", "--json", input=WIDE)
    assert json.loads(printed.stdout)["verdict"] == "idea worse (significant)"
    refused = raybench("compare", "-", "--lower-is-better", "--idea", "idae", "--json", input=WIDE)
    assert refused.exit_code == json.loads(refused.stdout)["error"]["exit_code"] == 2
    assert "Did you mean idea" in refused.stderr
