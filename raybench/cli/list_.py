"""The `raybench list` command."""

import click

from raybench.cli.options import json_option, print_json


@click.command("list")
@click.argument("paths", metavar="[PATH]...", nargs=-1)
@json_option
def command(paths: tuple[str, ...], as_json: bool) -> None:
    """Show the built-in ideas and tracks, or those in your files.

    \b
    Examples:
      raybench list
      raybench list ideas/ trainers.py --json
    """
    from raybench.authoring.lines import listing_lines
    from raybench.authoring.listing import available
    from raybench.report import terminal

    entries = available(*paths)
    print_json(entries) if as_json else terminal.show(listing_lines(entries))
