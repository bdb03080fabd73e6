"""The `raybench schema` command."""

import click

from raybench.cli.options import json_option, print_json


@click.command("schema")
@click.argument("kind", default="verdict")
@json_option
def command(kind: str, as_json: bool) -> None:
    """Print the JSON Schema of a kind of document.

    KIND is verdict, which is the default, brief, check, gate or error.

    \b
    Example:
      raybench schema brief > brief.schema.json
    """
    from raybench.api.schema import schema

    print_json(schema(kind))
