"""Options and output that several commands share."""

import json
from typing import Any

import click

lake_option = click.option(
    "--lake",
    metavar="PATH_OR_URI",
    help="Where results are kept. [default: RAYBENCH_LAKE, or ./raybench-lake]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value and nothing else.")


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))
