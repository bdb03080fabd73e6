"""The `raybench incumbent` command."""

from typing import Any

import click

from raybench.cli.options import json_option, lake_option, print_json


@click.command("incumbent")
@lake_option
@click.option("--line", metavar="NAME", help="Which of the gate's lines. [default: the only one, or main]")
@click.option(
    "--measure", metavar="N", type=int, help="Find the total gain, from N new runs of it and of the start."
)
@click.option("--chart", metavar="FILE", help="Draw the incumbent over time, as .png, .svg or .pdf.")
@click.option("--export", metavar="FOLDER", help="Write the incumbent's files into a new folder.")
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Show what the gate has kept, and the total gain.

    \b
    Example:
      raybench incumbent --measure 8 --chart progress.png
    """
    from raybench.api.gating import incumbent
    from raybench.report.gate import summary_lines

    summary = incumbent(**options)
    if as_json:
        print_json(summary)
        return
    click.echo("\n".join(summary_lines(summary)))
    for path in filter(None, (options["chart"], options["export"])):
        click.echo(f"Wrote {path}")
