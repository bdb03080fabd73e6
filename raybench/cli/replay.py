"""The `raybench replay` command."""

import sys

import click

from raybench.cli.options import json_option, lake_option, print_json
from raybench.errors import RaybenchError


@click.command("replay")
@click.argument("run_id")
@lake_option
@click.option("--pdb", is_flag=True, help="Stop in the idea's first line, and at an exception.")
@click.option("--edited", is_flag=True, help="Use the source files as they are now, not the lake's copy.")
@click.option("--trust", is_flag=True, help="Run the code of a lake from elsewhere without a warning.")
@json_option
def command(run_id: str, lake: str | None, pdb: bool, edited: bool, trust: bool, as_json: bool) -> None:
    """Train one of a lake's runs again, in this process.

    It runs from the source that the lake kept, so that a debugger works, and its scores are compared with
    the stored ones. The start of RUN_ID is enough. Nothing is written. If the code came from
    elsewhere, it warns first, and on a terminal it asks.

    \b
    Examples:
      raybench replay 3f9a1c --pdb
      raybench query "select run_id, arm, seed from runs where status = 'diverged'"
    """
    from raybench.authoring.lines import replay_lines
    from raybench.authoring.replaying import foreign_code_warning, replay
    from raybench.lake import Lake
    from raybench.report import terminal
    from raybench.report.escaping import one_line

    opened = Lake(lake)
    if not trust and (warning := foreign_code_warning(opened, run_id)):
        click.echo(f"Warning: {one_line(warning)}", err=True)
        if sys.stdin.isatty() and not click.confirm("Run it?", err=True):
            raise RaybenchError("Nothing was run.", "Add --trust to run it.", code="declined")
    replayed = replay(run_id, lake=opened, edited=edited, pdb=pdb, trust=True)
    print_json(replayed) if as_json else terminal.show(replay_lines(replayed))
