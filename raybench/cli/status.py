"""The `raybench status` command."""

import click

from raybench.cli.options import json_option, lake_option, print_json


@click.command("status")
@click.argument("sweep", required=False)
@lake_option
@click.option("--all", "everything", is_flag=True, help="Show every sweep, not just the last five.")
@json_option
def command(sweep: str | None, lake: str | None, everything: bool, as_json: bool) -> None:
    """Show a lake's sweeps, and how to resume one.

    A sweep is running, finished, interrupted, failed, or dead: silent for a minute. SWEEP is the
    start of one's id, or `last`. Damaged and foreign files are named too.

    \b
    Example:
      raybench status --lake s3://bucket/lake
    """
    from raybench.lake.status import status
    from raybench.report.status import status_lines

    found = status(lake, sweep=sweep, last=None if everything else 5)
    if as_json:
        print_json(found)
    else:
        click.echo("\n".join(status_lines(found)))
