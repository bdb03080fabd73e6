"""The `raybench query` command."""

import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from raybench.cli.options import json_option, lake_option, print_json
from raybench.errors import InputError

if TYPE_CHECKING:
    import polars as pl

FORMATS = ("table", "csv", "json", "parquet")
ROWS_SHOWN = 200


@click.command("query")
@click.argument("what", metavar="[NAME|FILE|SQL]", required=False)
@lake_option
@click.option("--idea", metavar="NAME", help="Keep the rows of this idea.")
@click.option("--track", metavar="NAME", help="Keep the rows of this track.")
@click.option("--format", "form", type=click.Choice(FORMATS, case_sensitive=False), help="[default: table]")
@click.option("-o", "--output", type=Path, metavar="FILE", help="Write a .csv, .json, .parquet or .txt file.")
@click.option("--all", "everything", is_flag=True, help="Show every row and column of a table.")
@click.option("--source", is_flag=True, help="Print a ready-made query's file, to copy and edit.")
@json_option
def command(
    what: str | None,
    lake: str | None,
    idea: str | None,
    track: str | None,
    form: str | None,
    output: Path | None,
    everything: bool,
    source: bool,
    as_json: bool,
) -> None:
    """Ask a lake a question.

    Give a ready-made query's or a table's name, SQL, a .sql file, or a .py file whose
    `query(lake)` returns a polars frame. With nothing, it lists the ready-made queries.

    \b
    Examples:
      raybench query leaderboard
      raybench query history --idea clip -o clip.csv
      raybench query "SELECT arm, hp_lr, avg(val_metric) FROM runs GROUP BY arm, hp_lr"
      raybench query power --source > mine.py && raybench query mine.py
    """
    from raybench.lake import queries
    from raybench.report.escaping import one_line

    if what is None:
        _list(queries.ready_made(), as_json)
    elif source:
        click.echo(queries.source_of(what), nl=False)
    else:
        form = _choose_format(form, output, as_json)
        answer = queries.answer(what, lake, idea=idea, track=track)
        _show(answer.table, form, output, everything)
        if answer.note:
            click.echo(f"\n{one_line(str(answer.note))}", err=form != "table" or output is not None)


def _list(queries: dict[str, str], as_json: bool) -> None:
    if as_json:
        print_json([{"name": name, "description": text} for name, text in queries.items()])
    else:
        click.echo("\n".join(f"{name:<15}{text}" for name, text in queries.items()))


def _choose_format(form: str | None, output: Path | None, as_json: bool) -> str:
    if as_json and (output or form not in (None, "json")):
        raise InputError("--json prints JSON, so it cannot go with --output or --format.", "Leave one out.")
    if as_json:
        return "json"
    if form is None and output:
        form = output.suffix.lower().lstrip(".").replace("txt", "table")
        if form not in FORMATS:
            raise InputError(
                f"The name {output} does not say which format to write.",
                "End it in .csv, .json, .parquet or .txt, or give --format.",
            )
    if form == "parquet" and not output and sys.stdout.isatty():
        raise InputError("Parquet cannot be shown in a terminal.", "Add --output FILE.parquet.")
    return form or "table"


def _show(table: "pl.DataFrame", form: str, output: Path | None, everything: bool) -> None:
    from raybench.analysis.sentences import counted
    from raybench.report import frames
    from raybench.report.saving import save

    if form == "table":
        whole = everything or output is not None
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() and not whole else None
        lines = list(frames.as_lines(table if whole else table.head(ROWS_SHOWN), width))
        if table.is_empty():
            lines.append("(no rows)")
        elif not whole and table.height > ROWS_SHOWN:
            lines.append(f"\nThe first {ROWS_SHOWN} of {table.height:,} rows. --all shows the rest.")
        content = "".join(f"{line}\n" for line in lines).encode()
    else:
        content = {"csv": frames.as_csv, "json": frames.as_json, "parquet": frames.as_parquet}[form](table)
    if output:
        save(output, content)
        click.echo(f"Wrote {counted(table.height, 'row')} to {output}.", err=True)
    else:
        click.echo(content, nl=False)
