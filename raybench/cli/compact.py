"""The `raybench compact` command."""

from dataclasses import asdict

import click

from raybench.cli.options import json_option, lake_option, print_json


@click.command("compact")
@lake_option
@json_option
def command(lake: str | None, as_json: bool) -> None:
    """Merge a lake's files, so that it opens faster.

    Each table becomes one file with one row for each key. This is safe to kill, and to run beside
    sweeps and queries. Damaged and foreign files are left where they are.

    \b
    Example:
      raybench compact --lake results/lake
    """
    from raybench.analysis.sentences import counted
    from raybench.lake.lake import compact

    tables = compact(lake)
    if as_json:
        print_json([asdict(table) for table in tables])
        return
    merged = [table for table in tables if table.files_before > table.files_after]
    for table in merged:
        click.echo(f"{table.table}: merged {table.files_before:,} files, {counted(table.rows, 'row')}")
    if not merged:
        click.echo("Nothing to merge: no table has more than one file.")
