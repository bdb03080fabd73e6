from pathlib import Path

import pytest

import raybench as rb
from raybench.inputs.study import with_study

STUDY = """
ideas = ["clip", "mine.py:Mine", "gelu+mine.py", "more"]
tracks = ["tabular", "../tracks/own.py"]
against = "adamw"
tune-seeds = 2
seeds = 8
lake = "résultats"

[grid]
clip = [0.1, 1]
idea.lr = [0.5]
"""


@pytest.fixture
def study(save):
    for name in ("studies/mine.py", "studies/more/one.py", "tracks/own.py"):
        save(name, "")
    return save("studies/first.toml", STUDY)


def test_paths_start_at_the_study(study):
    ideas, options = with_study([study, "lion"], {})
    assert ideas == ["clip", "studies/mine.py:Mine", "gelu+studies/mine.py", "studies/more", "lion"]
    assert options.track == ["tabular", "studies/../tracks/own.py"]
    assert (options.lake, options.tune_seeds, options.against) == ("studies/résultats", 2, "adamw")
    assert options.grids().both["clip"].values == (0.1, 1) and options.grids().idea["lr"].values == (0.5,)


def test_flags_win(study):
    flags = {"seeds": 16, "grid": ["lr=0.1"], "baseline": "gelu", "track": "vision", "lake": "here"}
    _, options = with_study([study], flags)
    assert (options.seeds, options.tune_seeds, options.track, options.lake) == (16, 2, ["vision"], "here")
    assert (options.baseline, options.against) == ("gelu", None)
    assert options.grid == ["clip=0.1,1", "lr=0.1"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_as_windows_saves_it(study, encoding):
    expected = with_study([study], {})
    text = (
        STUDY.replace("\n", "\r\n")
        .replace("seeds = 8", "Seeds = 8")
        .replace('"../tracks/own.py"', r"'..\tracks\own.py'")
    )
    Path(study).write_bytes(text.encode(encoding))
    assert with_study([study], {}) == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("# one\nseeds =\xa08", r"line 2.*'seeds =.xa08'"),
        ("seed = 8", "`seed` in s.toml is not an option.*\n.*seeds"),
        ("seeds = 'many'", "`seeds` in s.toml is 'many'"),
        ("seeds = 1000000", "`seeds` in s.toml: .*limit"),
        ("margin = 'small'", "`margin` in s.toml"),
        ("allow = ['everything']", "`allow` in s.toml"),
        ("ideas = ['clipp']", "`ideas` in s.toml: .*\n.*clip"),
        ("ideas = 3", "`ideas` in s.toml is 3"),
        ("tracks = ['gone.py']", "`track` in s.toml: There is no file"),
        ("[grid]\nlr = [-1]", "`grid` in s.toml: .*lr"),
        ("[grid]\nlr = [2024-01-01]", "`grid` in s.toml"),
        ("[grid]\nlr = [0.1]\nseeds = 8", r"`seeds` in s.toml stands below \[grid\]"),
        ("track = 'vision'\ntracks = ['tabular']", "given twice"),
        ("ideas = [clip]", "not valid TOML.*line 1"),
        ("seeds = 8", "No idea was given"),
    ],
)
def test_a_mistake_names_its_key(save, text, said):
    with pytest.raises(rb.InputError, match=said):
        rb.sweep(save("s.toml", text))
    assert not Path("raybench-lake").exists()
