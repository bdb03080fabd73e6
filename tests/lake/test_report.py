import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import raybench as rb
from raybench.analysis.document import Document, verdict_row
from raybench.report import charts, escaping, scales, tables, tuning
from raybench.report.drawing import Label, Marker
from raybench.report.entries import add_curves, gather

HOSTILE = "=<img src=x>'\"[red]$\\bad_{%|*../"


def entry_of(lake, idea, track="wave"):
    [entry], _ = gather(lake, sweep=None, ideas=[idea], tracks=[track])
    return entry


def markers(chart, ink, *shapes):
    return [
        mark for mark in chart.marks if isinstance(mark, Marker) and mark.ink == ink and mark.shape in shapes
    ]


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_report_is_a_function_whatever_was_imported_first():
    code = "import raybench.report.svg, raybench as rb; print(callable(rb.report))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "True\n"


def test_markdown_renders_as_a_table_of_plain_text(swept, tmp_path):
    [path] = rb.report(swept, output=tmp_path / "table.md")
    page = Parsed(MarkdownIt("commonmark").enable("table").render(path.read_text()))
    assert HOSTILE in page.texts and "img" not in page.tags
    board = rb.query("leaderboard", swept)
    assert page.tags[: page.tags.index("p")].count("td") == board.height * len(tables.HEADINGS)
    cells = [text for text in page.texts if text.strip()][len(tables.HEADINGS) :]
    assert cells[:: len(tables.HEADINGS)][: board.height] == board["idea"].to_list()
    assert "helps (replicated)" in cells and "helps (needs --replicate)" in cells


@given(st.text("ab_*`[]()<>|&~\\!#$:;", min_size=1, max_size=12))
def test_any_name_survives_markdown(name):
    source = f"| x |\n| --- |\n| {escaping.markdown(name)} |\n"
    page = Parsed(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(source))
    assert page.tags[-1] == "td" and [text for text in page.texts if text.strip()] == ["x", name]


def test_latex_escapes_names(swept, tmp_path):
    [path] = rb.report(swept, output=tmp_path / "table.tex")
    escaped = r"""=\textless{}img src=x\textgreater{}'"{[}red{]}\$\textbackslash{}bad\_\{\%\textbar{}{*}../"""
    assert escaped in path.read_text() and path.read_text().isascii()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
@pytest.mark.parametrize("long_from", [3, 35])
def test_latex_compiles(swept, tmp_path, monkeypatch, long_from):
    monkeypatch.setattr(tables, "LONG_TABLE_ROWS", long_from)
    rb.report(swept, output=tmp_path / "table.tex")
    paper = (
        r"\documentclass{article}\usepackage{booktabs,longtable}\begin{document}\input{table}\end{document}"
    )
    (tmp_path / "paper.tex").write_text(paper)
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


def test_figures_of_a_hostile_name_stay_in_their_folder(cli, tmp_path):
    words = ("report", "--figures", "out", "--figure-format", "svg", "--idea", HOSTILE, "--json")
    written = [Path(path) for path in json.loads(cli(*words).stdout)]
    assert sorted(tmp_path / path for path in written) == sorted(
        p for p in tmp_path.rglob("*") if p.is_file()
    )
    assert all(path.parts[0] == "out" and len(path.parts) <= 3 for path in written)
    kinds = {path.stem.split("-")[0] for path in written}
    assert kinds == {"forest", "pairs", "differences", "tuning", "curve", "signature"}
    for path in written:
        assert not [node for node in ElementTree.parse(path).iter() if node.tag.endswith("img")]


def test_one_sweeps_report_shows_its_own_verdicts(cli, swept):
    first = swept.sweeps.sort("written_at").collect()["sweep_id"][0]
    cli("report", "--sweep", first, "-o", "first.md"), cli("report", "--sweep", "last", "-o", "last.md")
    assert "replicated" not in Path("first.md").read_text() and "| frozen |" in Path("first.md").read_text()
    assert "replicated" in Path("last.md").read_text() and "| frozen |" not in Path("last.md").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--idea", "widr"], "Did you mean wider"),
        (["--track", "signs", "--idea", "same"], "no verdict on the idea 'same'"),
        (["--sweep", "zzz"], "has no sweep 'zzz'"),
        (["-o", "a.md", "-o", "report.pdf"], "End it in .html"),
    ],
)
def test_a_mistake_writes_nothing(cli, tmp_path, words, message):
    assert message in cli("report", *words, exit_code=2).stderr
    assert not list(tmp_path.iterdir())


def test_a_lake_with_no_verdict_yet_says_so(cli, lake):
    lake.append("sweeps", [{"command": "just begun"}], "one")
    assert "has no verdicts yet" in cli("report", lake=lake, exit_code=2).stderr


def test_the_tuning_chart_rings_the_best_config_and_marks_edges_and_divergence(swept):
    entry = entry_of(swept, "brittle")
    entry.report.idea.edges = ["lr"]
    chart = next(tuning.tuning_charts(entry))
    idea = entry.report.idea
    best = min(trial.mean for trial in idea.sweep if not trial.failures)
    assert [ring.at for ring in markers(chart, "warn", "ring")] == [chart.point(idea.best_cfg["lr"], best)]
    assert [mark.text.strip() for mark in chart.marks if isinstance(mark, Label)] == [
        "idea's best is at its edge"
    ]
    assert (chart.x.position(0.3), 1.0) in [cross.at for cross in markers(chart, "idea", "cross")]
    assert len(markers(chart, "baseline", "ring")) == 1


@pytest.mark.parametrize(("idea", "track"), [("wider", "signs"), ("wider", "wave"), ("brittle", "wave")])
def test_green_pairs_are_the_ideas_wins_and_the_forest_agrees_with_the_leaderboard(swept, idea, track):
    entry = entry_of(swept, idea, track)
    _, differences = charts.pair_charts(entry)
    assert len(markers(differences, "good", "dot")) == entry.comparison.idea_wins
    assert len(markers(differences, "bad", "cross")) == entry.comparison.failures.idea
    assert entry.gain_interval("ci95") == pytest.approx(
        (entry.row["gain_low_pct"], entry.row["gain_high_pct"])
    )
    ends = charts.forest_positions(entry, scale := charts.gain_scale([entry]))
    assert (ends["ci_adjusted"][0] > scale.position(0)) == (entry.row["verdict"] == "helps")


def test_learning_curves_are_each_arms_own(swept):
    entry = entry_of(swept, "frozen")
    add_curves(swept, [entry])
    assert list(entry.curves["weight norm"]) == ["idea"]
    for role, curve in entry.curves["val_metric"].items():
        final = sorted(entry.report.arm(role).val_per_seed)
        assert curve.middle[-1] == pytest.approx((final[4] + final[5]) / 2, rel=1e-5)


def test_the_forest_leaves_blank_the_row_of_a_verdict_with_no_gain(swept):
    entries = [entry_of(swept, "frozen") for _ in range(2)]
    entries[0].row["gain_pct"], entries[1].row["gain_pct"] = None, 1.0
    chart = charts.forest(entries, "forest")
    assert (len(chart.y.ticks), sum(isinstance(mark, Marker) for mark in chart.marks)) == (2, 1)


@pytest.mark.parametrize("value", [None, 0.0, -1e-320, 1e308])
def test_a_report_survives_degenerate_figures(swept, lake, tmp_path, value):
    def replaced(item):
        if isinstance(item, dict):
            return {key: part if key.endswith("cfg") else replaced(part) for key, part in item.items()}
        return (
            [replaced(part) for part in item]
            if isinstance(item, list)
            else value
            if type(item) is float
            else item
        )

    document = Document(**replaced(entry_of(swept, "frozen").document.as_json()))
    lake.append("verdicts", [verdict_row(document)], "one")
    for path in rb.report(lake, output=[tmp_path / "a.html", tmp_path / "a.md"]):
        assert "frozen" in path.read_text() and "nan" not in Parsed(path.read_text()).texts


@settings(max_examples=150)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5))
@example([1.0, 5e-324])
def test_axes_keep_order_and_have_distinct_ticks(values):
    for scale in (scales.linear("", values), scales.fitting("", values), scales.gains(values)):
        positions = [scale.clamped(value) for value in sorted(values)]
        assert positions == sorted(positions)
        assert 1 <= len({text for _, text in scale.ticks}) == len(scale.ticks) <= 12


def test_rounding_keeps_a_p_value_on_its_side_of_the_line():
    assert [tables.p_value(p) for p in (0.0496, 0.05, 0.05004, 0.123)] == [
        "0.0496",
        "0.05",
        "0.05004",
        "0.12",
    ]
