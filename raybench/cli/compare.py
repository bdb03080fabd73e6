"""The `raybench compare` command."""

from typing import Any

import click

from raybench.cli.options import json_option, print_json


def _conditions(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    conditions = {
        column.strip(): value.strip() for column, _, value in (text.partition("=") for text in given)
    }
    if len(conditions) < len(given) or not all("=" in text for text in given):
        raise click.BadParameter("Write COLUMN=VALUE, as in epoch=99, once for each column.")
    return conditions


@click.command("compare")
@click.argument("file")
@click.option("--lower-is-better", is_flag=True, help="The scores are losses or errors.")
@click.option("--higher-is-better", is_flag=True, help="The scores are accuracies or rewards.")
@click.option(
    "--seed",
    metavar="COLUMN",
    help="What a replicate is, and so what pairs the scores. `row` pairs by position. [default: seed]",
)
@click.option("--average", is_flag=True, help="Average the runs of an arm that share a value of --seed.")
@click.option(
    "--where",
    metavar="COLUMN=VALUE",
    multiple=True,
    callback=_conditions,
    help="Use only such rows. Repeatable.",
)
@click.option(
    "--baseline", metavar="NAME", help="Its column, or its label in a long table. [default: baseline]"
)
@click.option(
    "--idea", metavar="NAME", multiple=True, help="The same for an idea. Repeatable. [default: all]"
)
@click.option("--arm", metavar="COLUMN", help="In a long table, the column of labels.")
@click.option("--value", metavar="COLUMN", help="In a long table, the column of scores.")
@click.option("--margin", metavar="SIZE", help="The largest change that does not matter, such as 1% or 0.02.")
@click.option(
    "--claim",
    type=click.Choice(["better", "no-worse"]),
    default="better",
    help="no-worse tests only that an idea is not worse by the margin.",
)
@click.option(
    "--missing",
    type=click.Choice(["refuse", "drop", "diverged"]),
    default="refuse",
    show_default=True,
    help="What to do with a seed that lacks a score. nan is always a diverged run.",
)
@click.option(
    "--decimal", type=click.Choice(["point", "comma"]), help="For a file in which 1,234 could be either."
)
@click.option(
    "--protocol",
    type=click.Choice(["default", "exact", "lean"]),
    default="default",
    help="lean: a t-test, for few, unpaired or unequal numbers of runs.",
)
@json_option
def command(file: str, lower_is_better: bool, higher_is_better: bool, as_json: bool, **options: Any) -> None:
    """Statistics for results made elsewhere.

    FILE is a CSV, spreadsheet, Parquet or JSON table, or - for standard input. It is wide (seed, baseline,
    idea) or long (seed, arm, value), with one idea or many. Exports of W&B, MLflow, Optuna and Tune are long.

    \b
    Examples:
      raybench compare results.csv --lower-is-better
      raybench compare runs.parquet --higher-is-better --arm method --value accuracy --baseline sgd
    """
    from raybench.external.compare import TableComparison, compare
    from raybench.external.terminal import comparison_lines

    result = compare(
        file, lower_is_better=lower_is_better or None, higher_is_better=higher_is_better or None, **options
    )
    if as_json:
        print_json(result)
    else:
        comparisons = map(TableComparison.model_validate, result if isinstance(result, list) else [result])
        click.echo("\n".join(comparison_lines(list(comparisons))))
