import csv
import io
import json
from pathlib import Path

import polars as pl
import pytest

import raybench as rb
from raybench.lake.queries import ready_made
from raybench.lake.schemas import TABLES
from raybench.lake.standings import best_first


def documents(lake):
    rows = lake.standings.select("idea", "track", "document").collect().iter_rows()
    return {(idea, track): json.loads(document) for idea, track, document in rows}


def add_verdict(lake, sweep, idea, verdict="helps", **columns):
    row = {"idea": idea, "track": "t", "baseline": "baseline", "protocol": "default", "imported": False}
    row |= {
        "verdict": verdict,
        "comparison_id": idea,
        "idea_id": idea,
        "comparisons": 1,
        "findings": [],
        "blocked": False,
    }
    row |= {
        "lower_is_better": True,
        "baseline_mean": 2.0,
        "delta_mean": -0.1,
        "n_seeds": 8,
        "replicated": False,
    }
    lake.append("verdicts", [{**row, **columns}], sweep)


def board(lake, *columns):
    return rb.query("leaderboard", lake).select(columns).rows()


NEED_A_FLAG = {"tags", "gate", "parts", "further_metrics", "ladders", "speedups"}
"""These have no rows in a lake of plain sweeps, and are tested with their flags."""


@pytest.mark.parametrize("name", ready_made())
def test_each_query_gives_the_same_rows_in_every_format(cli, swept, lake, name):
    table = rb.query(name, swept)
    if name in NEED_A_FLAG:
        assert table.is_empty() and table.width
        return
    assert table.height
    cli("query", name, "-o", "out/result.parquet")
    assert pl.read_parquet("out/result.parquet").equals(table)
    rows = json.loads(cli("query", name, "--json").stdout, parse_constant=pytest.fail)
    assert len(rows) == table.height and list(rows[0]) == table.columns
    assert pl.read_csv(cli("query", name, "--format", "csv").stdout_bytes).shape == table.shape
    assert cli("query", name).stdout.split()[: table.width] == table.columns

    lake.append("sweeps", [{"command": "just begun"}], "one")
    assert "(no rows)" in cli("query", name, lake=lake).stdout


@pytest.fixture(scope="module")
def shuffled(swept, tmp_path_factory):
    """The same rows in other orders and files, as other writers and compactions would leave them."""
    lakes = [rb.Lake(tmp_path_factory.mktemp("shuffled")) for _ in range(3)]
    for seed, lake in enumerate(lakes):
        for name in TABLES:
            rows = swept.scan(name).collect().sort(TABLES[name].key)
            rows = rows.sample(fraction=1, shuffle=True, seed=seed).to_dicts()
            for part in range(3):
                lake.append(name, rows[part::3], f"part{part}")
    return lakes


@pytest.mark.parametrize("name", ready_made())
def test_no_query_depends_on_the_order_of_the_rows(swept, shuffled, name):
    expected = rb.query(name, swept)
    assert all(rb.query(name, lake).equals(expected) for lake in shuffled)


def test_no_report_depends_on_the_order_of_the_rows(swept, shuffled, tmp_path):
    def texts(lake):
        files = rb.report(lake, output=[tmp_path / "report.html", tmp_path / "report.md"])
        return [file.read_text(encoding="utf-8").replace(lake.location, "").splitlines() for file in files]

    expected = texts(swept)
    for lake in shuffled:
        assert texts(lake) == expected


def test_no_gain_has_no_sign(lake):
    add_verdict(lake, "s1", "a", "no effect", delta_mean=0.0)
    assert str(board(lake, "gain_pct")) == "[(0.0,)]"


@pytest.mark.parametrize("sign", [-1, 1])
def test_a_noisy_gain_that_barely_stopped_ranks_below_a_smaller_sure_one(lake, sign):
    for idea, gain, reach in (("noisy", 0.5, 0.45), ("sure", 0.2, 0.02), ("large", 0.9, 0.3)):
        change = {"delta_mean": sign * gain, "ci_low": sign * gain - reach, "ci_high": sign * gain + reach}
        add_verdict(lake, "s1", idea, lower_is_better=sign < 0, **change)
    assert board(lake, "idea") == [("large",), ("sure",), ("noisy",)]
    assert best_first(lake.standings).collect()["idea"].to_list() == ["large", "sure", "noisy"]


def test_a_stored_replication_on_a_fixed_test_set_does_not_count(lake, cli):
    add_verdict(lake, "s1", "a", sampling="fixed", replication=1, replicated=True)
    add_verdict(lake, "s2", "b", sampling="fresh", replication=2, replicated=True)
    assert board(lake, "replicated", "needs_replicate") == [(False, True), (True, False)]
    text = " ".join(cli("query", "leaderboard", lake=lake).stdout.split())
    assert "1 win is on a fixed test set" in text and "--replicate" not in text


def test_a_win_needs_replication_once_the_lake_holds_more_than_its_sweep(lake, cli):
    add_verdict(lake, "s1", "a")
    add_verdict(lake, "s2-the-same-again", "a")
    assert board(lake, "idea", "needs_replicate", "comparisons_covered") == [("a", False, 1)]
    add_verdict(lake, "s3", "b", "inconclusive")
    add_verdict(lake, "s3", "c", "not judged")
    assert board(lake, "idea", "needs_replicate", "comparisons_covered") == [
        ("a", True, 2),
        ("b", False, 2),
        ("c", False, 2),
    ]
    text = cli("query", "leaderboard", "--idea", "a", lake=lake).stdout
    assert "covers 2 comparisons" in text and "1 win needs `raybench sweep --replicate`" in text


@pytest.mark.parametrize(("verdict", "replicated"), [("helps", True), ("inconclusive", False)])
def test_a_replication_stands_until_the_code_changes(lake, verdict, replicated):
    add_verdict(lake, "s1", "a")
    add_verdict(lake, "s2", "a", verdict, replication=1, replicated=replicated)
    add_verdict(lake, "s3", "a")
    assert board(lake, "sweep_id", "verdict", "needs_replicate") == [("s2", verdict, False)]
    add_verdict(lake, "s5", "a", comparison_id="edited")
    assert board(lake, "sweep_id", "replicated", "needs_replicate") == [("s5", False, True)]


def test_a_failure_stands_until_the_next_verdict_and_ends_an_older_versions_win(lake):
    unjudged = {"verdict": "not judged", "comparison_id": None, "baseline": None}
    add_verdict(lake, "s1", "a")
    add_verdict(lake, "s2-timed-out", "a", **unjudged)
    assert board(lake, "sweep_id") == [("s1",), ("s2-timed-out",)]
    add_verdict(lake, "s3-edited", "a", idea_id="edited", **unjudged)
    assert board(lake, "sweep_id") == [("s3-edited",)]
    add_verdict(lake, "s4-fixed", "a", idea_id="fixed", comparison_id="fixed")
    assert board(lake, "sweep_id") == [("s4-fixed",)]


def test_other_baselines_and_imports_stand_side_by_side(lake):
    add_verdict(lake, "s1", "a")
    add_verdict(lake, "s2", "a", "harms", baseline="adamw", comparison_id="rival")
    add_verdict(lake, "s3", "a", imported=True, protocol="v1", comparison_id=None, delta_mean=-1.0)
    assert board(lake, "sweep_id") == [("s3",), ("s1",), ("s2",)]


def test_a_gain_is_positive_when_the_idea_is_better(lake):
    add_verdict(lake, "s", "loss", ci_low=-0.3, ci_high=-0.05)
    add_verdict(lake, "s", "reward", lower_is_better=False, baseline_mean=-4.0, delta_mean=1.0, ci_low=0.5)
    add_verdict(lake, "s", "zero", baseline_mean=0.0)
    add_verdict(lake, "s", "cheat", delta_mean=-1.9, blocked=True)
    assert board(lake, "idea", "gain_pct", "gain_low_pct", "gain_high_pct") == [
        ("reward", 25.0, 12.5, None),
        ("loss", 5.0, 2.5, 15.0),
        ("zero", None, None, None),
        ("cheat", 95.0, None, None),
    ]


def test_deltas_and_recomputed_statistics_agree_with_the_documents(swept):
    reports = documents(swept)
    for key, pairs in rb.query("paired_deltas", swept).group_by("idea", "track"):
        comparison = reports[key]["bench_report"]["comparison"]
        assert pairs["delta"].to_list() == pytest.approx(comparison["per_seed_diffs"])
        assert pairs["idea_wins"].sum() == comparison["idea_wins"]
    recomputed = rb.query("recompute", swept)
    assert recomputed["p_value"].to_list() == pytest.approx(recomputed["stored_p_value"].to_list())


def test_sensitivity_tunes_the_other_knobs_and_follows_the_direction(lake):
    scores = {(0.1, "a"): 0.5, (0.1, "b"): 0.8, (1.0, "a"): 0.6, (1.0, "b"): 0.4, (9.0, "a"): None}
    arm = {
        "arm": "x",
        "arm_id": "x",
        "track": "t",
        "track_id": "t",
        "phase": "tune",
        "lower_is_better": False,
    }
    rows = [
        {**arm, "run_id": f"{lr}{kind}{seed}", "config": json.dumps({"lr": lr, "kind": kind, "fixed": 1})}
        | {"status": "ok" if score or seed else "diverged", "val_metric": score or seed or None}
        for (lr, kind), score in scores.items()
        for seed in (0, 1)
    ]
    lake.append("runs", rows, "one")
    table = rb.query("sensitivity", lake).sort("knob")
    assert table.select(
        "knob", "best_value", "worst_value", "best_score", "worst_score", "diverged_at"
    ).rows() == [
        ("kind", "b", "a", 0.8, 0.6, []),
        ("lr", "0.1", "1.0", 0.8, 0.6, ["9.0"]),
    ]
    assert table["spread_pct"].to_list() == pytest.approx([25, 25])


def test_the_frontier_holds_the_wins_that_nothing_faster_matches(lake):
    for idea, time, delta in [("quick", 1, -0.1), ("poor", 2, -0.05), ("strong", 3, -0.3), ("tied", 4, -0.3)]:
        add_verdict(lake, "s", idea, time_ratio=time, delta_mean=delta)
    add_verdict(lake, "s", "lucky", "inconclusive", time_ratio=0.5, delta_mean=-1.0)
    assert rb.query("cost", lake).filter("frontier")["idea"].to_list() == ["quick", "strong"]


def test_history_signatures_power_and_failures_of_a_real_lake(swept):
    history = rb.query("history", swept, idea="wider", track="wave")
    assert history.select("version", "replicated").rows() == [(1, False), (2, False), (2, True)]
    signatures = rb.query("signatures", swept).filter(pl.col("idea").is_in(["wider", "frozen"]))
    assert signatures.select("idea", "tracks", "confirmed", "refuted_on").rows() == [
        ("frozen", 1, 0, ["wave"]),
        ("wider", 2, 2, []),
    ]
    needed = documents(swept)["brittle", "wave"]["bench_report"]["comparison"]["seeds_needed"]["seeds"]
    assert rb.query("power", swept, idea="brittle")["seeds_needed"].to_list() == [needed]
    failures = rb.query("failures", swept).select("arm", "stage", "kind", "count").rows()
    assert {("broken", "check", "error", 1), ("brittle", "confirm", "diverged", 1)} <= set(failures)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_copied_query_and_a_sql_file_run_however_they_are_saved(cli, encoding):
    source = cli("query", "power", "--source").stdout
    Path("mine.py").write_text(f"# é\nprint('noise')\n{source}", encoding, newline="\r\n")
    assert cli("query", "mine.py", "--json").stdout == cli("query", "power", "--json").stdout
    Path("MINE.SQL").write_text("-- é\nSELECT count(*) AS n\nFROM Sweeps;\n", encoding, newline="\r\n")
    assert json.loads(cli("query", "MINE.SQL", "--json").stdout) == [{"n": 3}]


def test_sql_sees_knobs_and_ready_made_queries(swept):
    sql = "select distinct hp_shrink from runs where hp_shrink > 0.6"
    assert rb.query(sql, swept).rows() == [(0.9,)]
    assert rb.query("SELECT idea FROM leaderboard WHERE replicated", swept).rows() == [("wider",)]
    assert rb.query(lambda lake: lake.sweeps, swept).equals(rb.query("sweeps", swept))
    assert rb.query("leaderboard", swept, idea="' OR 1=1 --").is_empty()


@pytest.mark.parametrize(
    ("words", "source", "message"),
    [
        (["leaderbord"], "", "Did you mean leaderboard"),
        (["SELECT nothing FROM sweeps"], "", "The SQL failed"),
        (["SELECT * FROM nowhere"], "", "It can select from runs"),
        (["SELEKT * FROM runs"], "", "The SQL failed"),
        (["missing.py"], "", "There is no file missing.py"),
        (["mine.py"], "def query(:", "at line 1: SyntaxError"),
        (["mine.py"], "x = 1", "defines no function `query`"),
        (["mine.py"], "def query(lake):\n    1 / 0", "at line 2: ZeroDivisionError"),
        (["mine.py"], "def query(lake):\n    pass", "returned NoneType"),
        (["mine.py"], "def query(lake):\n    return lake.runs.select('nope')", "nope"),
        (["sweeps", "--idea", "x"], "", "has no column 'idea'"),
        (["sweeps", "-o", "out.xlsx"], "", "End it in .csv"),
        (["sweeps", "-o", "mine.py/out.csv"], "", "Could not write"),
        (["sweeps", "--json", "--format", "csv"], "", "Leave one out"),
    ],
)
def test_a_mistake_gets_its_cause_and_fix(cli, words, source, message):
    Path("mine.py").write_text(source)
    result = cli("query", *words, exit_code=2)
    assert message in result.stderr and bool(result.stdout) == ("--json" in words)


def test_text_stays_text_in_csv_and_the_terminal(lake, cli):
    names = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t1", "-0.5", 'a,"b"\nc', "[bold]\x1b[2J\u202e"]
    lake.append("runs", [{"run_id": str(i), "arm": name, "seed": -1} for i, name in enumerate(names)], "one")
    sql = 'SELECT arm AS "=arm", seed FROM runs ORDER BY run_id'
    rows = list(csv.reader(io.StringIO(cli("query", sql, "--format", "csv", lake=lake).stdout)))
    assert rows == [
        ["'=arm", "seed"],
        *([f"'{name}", "-1"] for name in names[:6]),
        *([n, "-1"] for n in names[6:]),
    ]
    assert [row["=arm"] for row in json.loads(cli("query", sql, "--json", lake=lake).stdout)] == names
    lines = cli("query", sql, lake=lake).stdout.splitlines()
    assert len(lines) == 2 + len(names) and lines[-1].startswith(r"[bold]\x1b[2J\u202e")


def test_json_is_strict(lake, cli):
    lake.append(
        "curves", [{"run_id": "a", "name": "loss", "value": [float("nan"), float("inf"), 0.1]}], "one"
    )
    assert json.loads(cli("query", "curves", "--json", lake=lake).stdout)[0]["value"] == [None, None, 0.1]


def test_a_long_table_is_cut_and_says_so(cli, swept):
    runs = swept.scan("runs").collect().height
    assert f"The first 200 of {runs:,} rows" in cli("query", "SELECT seed FROM runs").stdout
    assert len(cli("query", "SELECT seed FROM runs", "--all").stdout.splitlines()) == 2 + runs
