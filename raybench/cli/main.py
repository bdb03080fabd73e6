"""The `raybench` command: finds a subcommand, and turns errors into messages and exit codes."""

from importlib import import_module
from itertools import takewhile
from typing import Any

import click

from raybench.cli.options import print_json
from raybench.cli.unexpected import as_error
from raybench.errors import InputError, RaybenchError
from raybench.version import __version__

COMMANDS = {
    "sweep": "sweep",
    "gate": "gate",
    "incumbent": "incumbent",
    "list": "list_",
    "new": "new",
    "check": "check",
    "replay": "replay",
    "doctor": "doctor",
    "compare": "compare",
    "audit": "audit",
    "import": "import_",
    "query": "query",
    "status": "status",
    "logs": "logs",
    "report": "report",
    "compact": "compact",
    "schema": "schema",
}
"""Each command's module in this package, which defines `command` and keeps heavy imports inside it."""
JSON_FLAGS = {"--json", "--brief"}


class Commands(click.Group):
    """The group of all commands, which imports each when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"raybench.cli.{COMMANDS[cmd_name]}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        # The words are read here, since the error may be that they cannot be parsed.
        as_json = not JSON_FLAGS.isdisjoint(takewhile("--".__ne__, ctx.args))
        try:
            return super().invoke(ctx)
        except (click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except click.UsageError as usage:
            usage.show()
            fix = f"See `{(usage.ctx or ctx).command_path} --help`."
            error: RaybenchError = InputError(usage.format_message(), fix, code="usage")
        except KeyboardInterrupt as interrupt:
            notes = getattr(interrupt, "__notes__", [])
            click.echo("\n".join(["Interrupted.", *notes]), err=True)
            error = RaybenchError("Interrupted.", "\n".join(notes), code="interrupted")
            error.exit_code = 130
        except Exception as raised:
            error = as_error(raised)
            click.echo(f"Error: {error}", err=True)
        if as_json:
            print_json(error.as_json())
        raise click.exceptions.Exit(error.exit_code)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="raybench")
def main() -> None:
    """Does this training idea beat a properly tuned baseline, and for the reason claimed?"""
