"""The `raybench logs` command."""

import click

from raybench.cli.options import lake_option


@click.command("logs")
@click.argument("identifier", metavar="ID")
@lake_option
def command(identifier: str, lake: str | None) -> None:
    """Show what a script's run printed, or a sweep's log.

    ID is the start of a run's id or of a sweep's, or `last` for the latest sweep.

    \b
    Examples:
      raybench logs 3f9a1c
      raybench logs last
    """
    from raybench.lake.logs import logs
    from raybench.report.escaping import one_line
    from raybench.scripts.scores import ESCAPES

    for line in logs(identifier, lake=lake).splitlines():
        click.echo(one_line(ESCAPES.sub("", line).expandtabs()))
