"""The `raybench import` command."""

import click

from raybench.cli.options import allow_option, json_option, lake_option, print_json, reports_argument


@click.command("import")
@reports_argument
@lake_option
@allow_option
@json_option
def command(reports: tuple[str, ...], lake: str | None, allow: tuple[str, ...], as_json: bool) -> None:
    """Audit reports, and add them to a lake.

    They are marked as imported, and queries then cover them beside the lake's own sweeps. Importing a
    report twice is the same as once.

    \b
    Example:
      raybench import old-reports/ --lake raybench-lake
    """
    from raybench.external.importing import ImportResult, import_reports
    from raybench.external.terminal import import_lines
    from raybench.lake import Lake

    destination = Lake(lake)
    results = import_reports(*reports, lake=destination, allow=allow)
    if as_json:
        print_json(results)
    else:
        typed = [ImportResult.model_validate(result) for result in results]
        click.echo("\n".join(import_lines(typed, destination.location)))
