"""Options and output that several commands share."""

import json
from collections.abc import Callable
from typing import Any

import click

lake_option = click.option(
    "--lake",
    metavar="PATH_OR_URI",
    help="Where results are kept. [default: RAYBENCH_LAKE, or ./raybench-lake]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value and nothing else.")
allow_option = click.option(
    "--allow", metavar="CODE", multiple=True, help="Lower a blocking finding to a warning; repeatable."
)
keep_going_option = click.option(
    "--keep-going", is_flag=True, help="Report an idea whose file has a mistake, and go on with the rest."
)
reports_argument = click.argument("reports", metavar="REPORT...", nargs=-1, required=True)


def _together(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return one decorator that adds all of these options, in this order."""

    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


table_options = _together(
    click.option("--data", metavar="FILE", help="Make a track of this CSV or Parquet table."),
    click.option("--target", metavar="COLUMN", help="The table's column to predict."),
    click.option(
        "--task",
        type=click.Choice(["regression", "classification"]),
        help="[default: by the target's values]",
    ),
    click.option("--drop", metavar="COLUMN", multiple=True, help="Leave out a column; repeatable."),
    click.option("--categorical", metavar="COLUMN", multiple=True, help="Its numbers are codes; repeatable."),
    click.option("--group", metavar="COLUMN", help="Keep the rows that share this value in one split."),
    click.option("--time", metavar="COLUMN", help="Train on the earliest rows, and test on the latest."),
    click.option(
        "--decimal", type=click.Choice(["point", "comma"]), help="For a table that reads both ways."
    ),
    click.option(
        "--dates", type=click.Choice(["day-first", "month-first"]), help="For dates such as 01/02/2024."
    ),
)


script_options = _together(
    click.option("--script", metavar="COMMAND", help="Judge versions of this command, which prints a score."),
    click.option("--metric", metavar="NAME", help="The score's name, as the script prints it."),
    click.option("--lower-is-better/--higher-is-better", default=None, help="The score's direction."),
    click.option("--test-metric", metavar="NAME", help="A second score, which alone decides the verdict."),
    click.option("--metric-regex", metavar="REGEX", help="Read the score with this pattern's one group."),
    click.option("--metric-file", metavar="FILE", help="Read the scores from this JSON file of the run's."),
    click.option("--env", metavar="NAME=VALUE", multiple=True, help="Set a variable for it; repeatable."),
    click.option("--file", metavar="PATH", multiple=True, help="Data to hash and ship; repeatable."),
    click.option(
        "--protect", metavar="PATH", multiple=True, help="Block an arm that changes this; repeatable."
    ),
    click.option("--keep-seed", metavar="FILE:LINE", multiple=True, help="Never vary this seed; repeatable."),
    click.option("--folder", metavar="FOLDER", help="Where the script runs. [default: here]"),
)


placement_options = _together(
    click.option("--cluster", is_flag=True, help="Use a running Ray cluster."),
    click.option(
        "--address", metavar="HOST:PORT|URL", help="The cluster. [default: RAY_ADDRESS, or this machine's]"
    ),
    click.option("--workers", metavar="N", type=int, help="The most packs to train at once."),
    click.option(
        "--gpus-per-trial", metavar="X", type=float, help="GPUs, or a fraction of one, for each trial."
    ),
    click.option("--cpus-per-trial", metavar="N", type=int, help="Cores and threads for each run."),
    click.option("--timeout", metavar="SECONDS", type=float, help="The longest that one run may take."),
)


def given_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that were typed, and not left at their defaults."""
    typed = {flag: value for flag, value in flags.items() if value not in (None, ())}
    return {flag: value for flag, value in typed.items() if value is not False or flag == "lower_is_better"}


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))
