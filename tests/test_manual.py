"""The manual's examples print the verdicts shown, its links work, and its reference leaves nothing out."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import raybench as rb
from raybench import limits
from raybench.cli.main import COMMANDS, main
from raybench.cli.options import given_flags
from raybench.report import terminal

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE = re.compile(r"# file: (\S+)\n")
EXAMPLE = re.compile(r"^\$ raybench (.*)\n((?:[^$].*\n)*)", re.MULTILINE)
VERDICT = re.compile(r"^\S+ on .*?: (?:helps|harms|no worse|no effect|inconclusive)", re.MULTILINE)
SHOES = "A,B\n13.2,14.0\n8.2,8.8\n10.9,11.2\n14.3,14.2\n10.7,11.8\n"
"""The start of the table that the page on `compare` reads (Box, Hunter and Hunter)."""
SHELL_WORDS = {"|", ">", "&&", "<", "&"}


def text_of(name):
    return (ROOT / "docs" / name).read_text()


def command_lines(page):
    for language, body in BLOCK.findall(page.read_text()):
        for line in body.replace("\\\n", " ").splitlines() if language != "python" else ():
            if found := re.match(r"(?:\$ )?(?:\.venv/bin/)?raybench (.*)", line):
                words = shlex.split(found[1], comments=True)
                yield words[: next((i for i, word in enumerate(words) if word in SHELL_WORDS), None)]


def parsed(words):
    command = main.get_command(None, words[0])
    assert command, words
    return command.make_context(words[0], words[1:]).params


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_line_is_one_that_raybench_takes(page):
    for words in command_lines(page):
        if "--help" not in words:
            assert parsed(words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], anchor


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []


def test_the_reference_has_every_command_flag_name_and_limit():
    commands = text_of("commands.md")
    flags = [
        flag for option in main.get_command(None, "sweep").params for flag in option.opts if "--" in flag
    ]
    stated = [f"{limit.most:,} |" for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
    assert [
        word for word in (*(f"raybench {c}" for c in COMMANDS), *flags, *stated) if word not in commands
    ] == []
    assert [name for name in rb.__all__ if name[0] != "_" and f"rb.{name}" not in text_of("api.md")] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_an_example(name):
    assert re.search(rf"Examples?:\n\s+raybench {name}", CliRunner().invoke(main, [name, "--help"]).output)


def test_help_imports_nothing_heavy():
    script = "import sys, raybench.cli.main as cli\n"
    script += "cli.main(['--help'], standalone_mode=False)\nprint(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "ray", "numpy", "polars", "pyarrow", "pydantic", "rich", "matplotlib"} & set(
        loaded.split()
    )


def run_line(words, printed, trains):
    """Sweeps go through the function, which keeps Ray warm from one example to the next."""
    if words[0] == "sweep":
        flags = given_flags(parsed(words))
        printed_as_json = [flags.pop(flag, None) for flag in ("as_json", "brief")]
        result = rb.sweep(*flags.pop("ideas"), **flags, dry_run=not trains)
        if trains:
            assert [document["failure"] for document in result] == [None] * len(result), words
            lines = terminal.as_text(terminal.verdicts(list(result)))
            assert any(printed_as_json) or VERDICT.findall(lines) == VERDICT.findall(printed), words
        else:
            assert result.document["runs"]["least"] > 0, words
    else:
        done = CliRunner().invoke(main, words)
        assert done.exit_code == 0, done.output


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return tmp_path_factory.mktemp("lake")


WITH_EXAMPLES = [
    page for page in PAGES if re.search(r"^(# file:|\$ raybench)", page.read_text(), re.MULTILINE)
]


LONG = ("studies.md", "own-data.md")
EXAMPLES = [pytest.param(page, page.name not in LONG, id=page.name) for page in WITH_EXAMPLES]
EXAMPLES += [
    pytest.param(ROOT / "docs" / name, True, id=f"{name} whole", marks=pytest.mark.slow) for name in LONG
]


@pytest.mark.parametrize(("page", "trains"), EXAMPLES)
def test_the_examples_run(page, trains, lake, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAYBENCH_LAKE", str(lake))
    Path("shoes.csv").write_text(SHOES)
    for language, body in BLOCK.findall(page.read_text()):
        if named := FILE.match(body):
            Path(named[1]).write_text(body)
            if "rb.sweep(" in body:
                runpy.run_path(named[1], run_name="__main__")
        for line, printed in EXAMPLE.findall(body) if language == "console" else ():
            run_line(shlex.split(line, comments=True), printed, trains)
