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
    from raybench.analysis.importing import import_reports
    from raybench.lake import Lake
    from raybench.report.elsewhere import import_lines

    destination = Lake(lake)
    results = import_reports(*reports, lake=destination, allow=allow)
    if as_json:
        print_json(results)
    else:
        click.echo("\n".join(import_lines(results, destination.location)))
