"""The `raybench report` command."""

from pathlib import Path
from typing import Any

import click

from raybench.cli.options import json_option, lake_option, print_json


@click.command("report")
@lake_option
@click.option(
    "-o",
    "--output",
    multiple=True,
    metavar="FILE",
    help="A page (.html) or a table (.md, .tex). Repeatable. [default: raybench-report.html]",
)
@click.option("--figures", metavar="FOLDER", help="Write the charts as files there.")
@click.option("--figure-format", type=click.Choice(["pdf", "png", "svg"]), default="pdf", show_default=True)
@click.option("--sweep", metavar="ID", help="One sweep's verdicts: the start of its id, or `last`.")
@click.option("--idea", multiple=True, metavar="NAME", help="Only this idea. Repeatable.")
@click.option("--track", multiple=True, metavar="NAME", help="Only this track. Repeatable.")
@click.option("--title", help="The page's heading.")
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Write a lake's verdicts as a page, tables or figures.

    The page is one HTML file that works offline: a leaderboard with a forest plot, and the
    evidence for each verdict.

    \b
    Examples:
      raybench report
      raybench report --sweep last -o results.md -o results.tex --figures figures/
    """
    from raybench.analysis.sentences import counted
    from raybench.report.writing import report

    written = report(**options)
    if as_json:
        print_json([str(path) for path in written])
        return
    documents = len(options["output"]) if options["figures"] else len(written)
    for path in written[:documents]:
        click.echo(f"Wrote {path}")
    if options["figures"]:
        click.echo(f"Wrote {counted(len(written) - documents, 'figure')} to {Path(options['figures'])}")
