"""The page in real Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import raybench as rb
from raybench.analysis.document import read_documents, verdict_row
from raybench.report import page as report_page

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")

NAMES = ".board tbody tr:visible .name a"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def visit(browser):
    """Opens a file. At the end, the page must have asked for nothing else, and raised nothing."""
    opened, requests, errors = set(), set(), []

    def open_page(path, **options):
        page = browser.new_page(offline=True, **options)
        page.on("request", lambda request: requests.add(request.url.partition("#")[0]))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        opened.add(path.as_uri())
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert requests == opened and not errors


@pytest.fixture(scope="module")
def short(swept, tmp_path_factory):
    return rb.report(swept, output=tmp_path_factory.mktemp("short") / "report.html")[0]


@pytest.fixture(scope="module")
def long(swept, tmp_path_factory):
    """200 ideas: the real verdicts, over and over under new names."""
    folder = tmp_path_factory.mktemp("long")
    lake, real = rb.Lake(folder / "lake"), swept.standings.sort("idea", "track").collect()["document"]
    documents = ({**json.loads(real[number % len(real)]), "idea": f"idea_{number}"} for number in range(200))
    lake.append("verdicts", map(verdict_row, read_documents(documents)), "one")
    return rb.report(lake, output=folder / "report.html")[0]


def test_sorting(visit, short, swept):
    page, board = visit(short), rb.query("leaderboard", swept)
    expect(page.locator(NAMES)).to_have_text(board["idea"].to_list())
    for descending in (True, False):
        page.get_by_role("button", name="Gain").click()
        by_gain = board.sort("gain_pct", descending=descending, nulls_last=True)
        expect(page.locator(NAMES)).to_have_text(by_gain["idea"].to_list())
    page.get_by_role("button", name="Verdict").press("Enter")
    expect(page.locator(NAMES)).to_have_text(board["idea"].to_list())


def test_filtering(visit, short):
    page = visit(short)
    page.get_by_role("searchbox").fill("DIVERGED wave")
    expect(page.locator(NAMES)).to_have_text(["brittle"])
    page.locator(".choices .helps").click()
    expect(page.get_by_text("No verdict matches.")).to_be_visible()
    page.get_by_role("searchbox").clear()
    expect(page.locator(NAMES)).to_have_text(["wider", "wider"])
    page.get_by_label("Track", exact=True).select_option(label="signs")
    expect(page.locator(".board tbody tr:visible")).to_contain_text(["needs --replicate"])


def test_a_link_leads_to_all_the_evidence(visit, short):
    page = visit(short)
    page.locator(NAMES).get_by_text("frozen").click()
    section = page.locator("section:target")
    expect(section.locator("h2")).to_be_in_viewport()
    headings = [
        "Paired seeds",
        "Tuning",
        "Learning curves",
        "Signature refuted",
        "Cost",
        "Source",
        "Run it again",
    ]
    expect(section.locator("h3")).to_contain_text(headings)
    expect(section.locator("pre")).to_contain_text(
        ["class Frozen(rb.Intervention)", "raybench sweep ideas.py"]
    )
    section.get_by_text("whole file").click()
    expect(page.locator("section:target")).to_contain_text("def active_share")


@pytest.mark.parametrize("on_one_scroll", [0, 100])
def test_hostile_names_and_docstrings_stay_text(visit, swept, tmp_path, monkeypatch, on_one_scroll):
    monkeypatch.setattr(report_page, "ALL_ON_ONE_SCROLL", on_one_scroll)
    page = visit(rb.report(swept, output=tmp_path / "report.html", title="<b>Ours</b>")[0])
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    expect(page.locator("h1")).to_have_text("<b>Ours</b>")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert page.evaluate("window.hacked") is None
    page.locator(NAMES).get_by_text("=<img src=x>").click()
    expect(page.locator("section:target .description")).to_contain_text("</script><script>window.hacked = 1")
    expect(page.locator("section:target svg").filter(has_text="</svg><img")).not_to_have_count(0)


def test_two_hundred_ideas_show_one_at_a_time_and_keep_the_filter(visit, long):
    page = visit(long)
    expect(page.locator(NAMES)).to_have_count(200)
    page.get_by_role("button", name="Idea").click()
    page.get_by_role("searchbox").fill("idea_19")
    expect(page.locator(NAMES)).to_have_text(["idea_19", *(f"idea_{number}" for number in range(190, 200))])
    page.locator(NAMES).last.click()
    expect(page.locator("section:visible h2")).to_contain_text(["idea_199"])
    expect(page.locator(".board")).to_be_hidden()
    page.locator("section:target").get_by_text("← Leaderboard").click()
    expect(page.locator(NAMES)).to_have_count(11)
    page.go_back()
    page.reload()
    expect(page.locator("section:visible h2")).to_contain_text(["idea_199"])


def test_it_reads_on_a_phone_with_no_script(visit, long):
    page = visit(long, java_script_enabled=False, viewport={"width": 390, "height": 800})
    page.locator(NAMES).first.click()
    expect(page.locator("section:target h2")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
